from dataclasses import replace

import pytest

from steadystep.contract.messages import Exit, Resize
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.model import timestamp
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.objects.jobs import InternalStatus, Refusals, read_job
from steadystep_operator.kube.policy.decision import decide
from steadystep_operator.kube.policy.status import unreadable_status
from support.observations import NOW, conditions, ended, observe, pod, roster_of, saved, training

pytestmark = pytest.mark.unit


SHORT = Grant(1, shortfall="wants 2 replicas, has 1")
NO_CLAIM_FOUND = Problem(Reason.CLAIM_NOT_FOUND, "there is no claim")
UNPULLED = pod(0, endpoint=None, problem=Problem("ImagePullBackOff", "lm:typo"))
HOLDING = InternalStatus(roster=roster_of(1, hold_after=0))
ON_CLAIM = {"claimName": "runs"}


@pytest.mark.parametrize(
    ("seen", "grant", "phase", "reason"),
    [
        (observe(pod(0)), Grant(1), "Running", None),
        (observe(replicas=0), Grant(0), "Suspended", None),
        (observe(), Grant(0, shortfall="no room"), "Pending", "InsufficientCapacity"),
        (observe(), Grant(1), "Pending", "AwaitingRoom"),
        (observe(obstacle=NO_CLAIM_FOUND), Grant(0, shortfall="no room"), "Pending", "ClaimNotFound"),
        (observe(UNPULLED, reports={"p0": None}, internal=InternalStatus()), Grant(1), "Pending", "ImagePullBackOff"),
        (observe(pod(0), replicas=2), Grant(2, additions=("a",)), "Resizing", None),
        (observe(pod(0), replicas=2), SHORT, "Running", "InsufficientCapacity"),
        (observe(pod(0), internal=HOLDING, replicas=2, minReplicas=2), SHORT, "Pending", "InsufficientCapacity"),
        (observe(pod(0), pod(1), silent={"p1"}), SHORT, "Resizing", "AgentSilent"),
        (observe(pod(0), replicas=0), Grant(1), "Running", "CannotPause"),
        (observe(pod(0), replicas=0, checkpoint=ON_CLAIM), Grant(0, releases=("a",)), "Resizing", None),
        (observe(ended(0, 1)), Grant(1), "Pending", "BackOff"),
        (observe(ended(0, 137, out_of_memory=True)), Grant(1), "Pending", "OOMKilled"),
        (observe(ended(0, 1), backoffLimit=0), Grant(1), "Failed", "BackoffLimitExceeded"),
        (observe(pod(0), reports={"p0": training(exit=Exit(code=2, permanent=True))}), Grant(1), "Failed", "CannotRun"),
    ],
)
def test_the_phase_and_the_reason(seen, grant, phase, reason):
    status = decide(seen, grant).status
    assert (status.phase, status.reason) == (phase, reason)


def test_a_running_job_has_every_standing_condition():
    status = decide(observe(pod(0), pod(1), gpusPerReplica=4, checkpoint=ON_CLAIM), Grant(2)).status
    assert (status.replicas, status.world_size, status.total_steps, status.output_path) == (2, 8, 100, "lm-1234")
    assert conditions(status) == {
        "DurableOutput": ("True", "OnClaim"),
        "Allocated": ("True", "Granted"),
        "Running": ("True", "Running"),
        "Ready": ("True", "Running"),
        **dict.fromkeys(["Suspended", "Succeeded", "Failed", "Reconciling", "Stalled"], ("False", "Running")),
    }


def test_a_restarted_operator_keeps_the_phase_until_it_has_heard_everyone():
    before = decide(observe(pod(0), pod(1)), Grant(2))
    assert decide(observe(pod(0), pod(1), reports={"p1": None}, **saved(before)), Grant(2)).status == before.status


def test_a_job_is_preempted_until_it_has_its_size_again():
    first = decide(observe(pod(0), pod(1)), replace(SHORT, releases=("a",), cause="preemption"))
    assert first.status.reason == "Preempted"
    assert first.status.message.startswith("shrunk from 2 to 1")
    shrunk = observe(pod(0), reports={"p0": training(generation=2)}, replicas=2, **saved(first))
    assert decide(shrunk, SHORT).status.reason == "Preempted"
    assert saved(decide(shrunk, Grant(2, additions=("a",))))["internal"].preempted_from is None


@pytest.mark.parametrize(("internal", "phase"), [({}, "Failed"), ({"nextSerial": 1}, None)])
def test_a_spec_that_cannot_be_read_fails_only_a_job_that_has_not_begun(internal, phase):
    metadata = {"name": "lm", "namespace": "a", "uid": "1", "resourceVersion": "1", "generation": 3}
    stored = read_job({"metadata": {**metadata, "creationTimestamp": timestamp(0)}, "status": {"internal": internal}})
    status = unreadable_status(stored, stored.job, NOW)
    assert (status.phase, status.reason, status.observed_generation) == (phase, "InvalidSpec", 3)


def test_a_job_that_the_scheduler_refuses_shows_its_place_in_the_queue():
    refusals = Refusals(caps={"a": 0}, message="no", time=NOW, tries=1, job_generation=1)
    status = decide(observe(internal=InternalStatus(refusals=refusals)), Grant(0, shortfall="waits", place=1)).status
    assert (status.reason, status.queue_position) == ("Unschedulable", 1)


def test_the_last_output_begins_with_a_whole_line():
    said = training(exit=Exit(code=1, output="a line of pip's\n" * 100))
    (last,) = observe(pod(0), reports={"p0": said}).internal.last_output
    assert set(last.text.splitlines()) == {"a line of pip's"}


def test_a_resize_counts_that_only_a_pod_which_is_leaving_reports():
    growth = Resize(generation=1, cause="move", after_step=3, from_world_size=1, to_world_size=2, pause_seconds=0)
    internal = InternalStatus(roster=roster_of(1, number=2, leavers=("p1",)), next_serial=2)
    seen = observe(pod(0), pod(1), reports={"p1": training(resizes=(growth,))}, internal=internal, replicas=1)
    assert decide(seen, Grant(1)).status.resize_counts == {"move": 1}
