import pytest

from steadystep.contract.messages import Report
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.status import JobStatus
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.policy.decision import decide
from support.observations import conditions, ended, observe, pod, roster_of, saved, training
from support.scripted_agent import progress

pytestmark = pytest.mark.unit


ON_CLAIM = {"checkpoint": {"claimName": "runs"}}


def after_losing_everyone(report, **spec):
    """The job had reached step 30, and saved step 20."""
    before = {"status": JobStatus(step=30, last_checkpoint=20), "internal": InternalStatus(roster=roster_of(1))}
    regrouped = decide(observe(pod(1), reports={"p1": Report(phase="ready")}, **before, **spec), Grant(1))
    assert saved(regrouped)["internal"].lost_after == 30
    return decide(observe(pod(1), reports={"p1": report}, **saved(regrouped), **spec), Grant(1))


@pytest.mark.parametrize(
    ("said", "spec", "reason", "words", "checkpoint"),
    [
        ({"resumed_from": 10}, ON_CLAIM, "ResumedFromCheckpoint", "checkpoint of step 10", 10),
        ({"is_main": True, "progress": progress(25)}, ON_CLAIM, "ResumedFromCheckpoint", "checkpoint of step 20", 20),
        ({"resumed_from": 0}, ON_CLAIM, "RestartedFromZero", "there is no whole checkpoint", None),
        ({"resumed_from": 0}, {}, "RestartedFromZero", "there is no claim", None),
    ],
)
def test_steps_that_are_done_again_are_told_of(said, spec, reason, words, checkpoint):
    decision = after_losing_everyone(training(generation=2, **said), **spec)
    (event,) = decision.events
    assert (event.reason, event.warning, decision.status.last_checkpoint) == (reason, True, checkpoint)
    assert "after step 30" in event.message
    assert words in event.message
    assert conditions(decision.status)["ProgressLost"] == ("True", reason)
    assert saved(decision)["internal"].lost_after is None


@pytest.mark.parametrize(("said", "lost_after"), [({"resumed_from": 30}, None), ({"phase": "forming"}, 30)])
def test_nothing_is_said_if_no_step_was_lost_or_that_is_not_known_yet(said, lost_after):
    decision = after_losing_everyone(training(generation=2, **said), **ON_CLAIM)
    assert (decision.events, saved(decision)["internal"].lost_after) == ((), lost_after)
    assert "ProgressLost" not in conditions(decision.status)


def test_nothing_is_lost_while_one_worker_has_the_state():
    decision = decide(observe(pod(0), ended(1, 137), status=JobStatus(step=30)), Grant(1))
    assert (decision.roster.number, saved(decision)["internal"].lost_after) == (2, None)
