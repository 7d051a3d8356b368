"""States that take long to reach on a cluster. The rest are in tests/cli/commands/test_status.py."""

import pytest

from steadystep_operator.cli.cluster.job_summary import describe_job, describe_jobs
from steadystep_operator.kube.objects.jobs import read_job
from support.documents import job_document, template

pytestmark = pytest.mark.unit

CREATED = "1970-01-01T00:00:00Z"


def stored(status, **spec):
    document = job_document(**spec)
    document["metadata"] |= {"namespace": "ml", "uid": "1", "resourceVersion": "1", "generation": 1}
    document["metadata"]["creationTimestamp"] = CREATED
    return read_job({**document, "status": status})


def summary(status, now=90, **spec):
    return " ".join(" ".join(describe_job(stored(status, **spec), [], now)).split())


@pytest.mark.parametrize(("seconds", "words"), [(59, "59s"), (61, "1m1s"), (7380, "2h3m"), (266_400, "3d2h")])
def test_the_time_left_is_shown_only_while_it_trains(seconds, words):
    assert f"about {words} left" in summary({"phase": "Running", "secondsLeft": seconds})
    assert "left" not in summary({"phase": "Suspended", "secondsLeft": seconds})


def test_an_adaptive_job_shows_the_batch_that_it_has_chosen():
    text = summary({"phase": "Running", "globalBatchSize": 400, "noiseScale": 1234.4})
    assert "400 samples in a step; noise scale 1,234" in text


def test_a_job_under_recreate_does_not_seem_to_stand_at_step_0():
    status, spec = {"phase": "Running", "step": 0, "totalSteps": 100}, {"resizeStrategy": "Recreate"}
    assert "Progress not reported under Recreate" in summary(status, template=template(), **spec)
    assert "0/100" not in "".join(describe_jobs([stored(status, template=template(), **spec)], "ml", 0))


def test_a_job_that_no_operator_has_seen_is_given_a_moment():
    assert "Unseen" not in summary({}, now=5)
    assert "whether the operator runs" in summary({})


def test_drift_is_a_warning_and_a_kubelets_own_reason_gets_advice_too():
    drift = {"type": "ScheduleDrift", "status": "True", "reason": "OffPlan", "lastTransitionTime": CREATED}
    text = summary({"phase": "Pending", "reason": "UnexpectedAdmissionError", "conditions": [drift]})
    assert "Problem UnexpectedAdmissionError What to do Kubernetes could not run a pod" in text
    assert "Warning OffPlan What to do The script has changed the batch or the schedule" in text


def holds(kind, reason=None, message=""):
    return {"type": kind, "status": "True", "reason": reason or kind, "message": message, "lastTransitionTime": CREATED}


def test_skipped_steps_have_a_line_if_there_are_any():
    assert "Skipped 2 steps whose loss or gradient was not finite" in summary({"nonFiniteSteps": 2})
    assert "Skipped" not in summary({"nonFiniteSteps": 0})


def test_each_finding_of_the_checks_is_shown_once():
    warnings = [
        {"reason": one, "message": "said", "time": "1970-01-01T00:01:00Z"}
        for one in ("ResumeDiffers", "StepOverdue", "NonFinite")
    ]
    found = [holds("ResumeDiffers", message="the loss"), holds("FaultyNode"), holds("Allocated", "JoinerTurnedAway")]
    text = summary({"phase": "Running", "reason": "StepOverdue", "conditions": found, "warnings": warnings})
    assert "Problem StepOverdue What to do `steadystep logs lm -n ml` has the stack" in text
    assert "Warning ResumeDiffers: the loss What to do Nothing, if you changed" in text
    assert "Warning FaultyNode What to do Have the node's devices checked" in text
    assert "Warning JoinerTurnedAway What to do Undo the change" in text
    assert text.endswith("Warning NonFinite, 30s ago: said")
    assert text.count("said") == 1


SUBMITTED = template() | {"metadata": {"annotations": {"steadystep.dev/code": "abc"}}}


@pytest.mark.parametrize("reason", ["BackOff", "BackoffLimitExceeded", "CannotRun"])
@pytest.mark.parametrize(
    ("own", "message", "words"),
    [
        (SUBMITTED, "AttributeError", "run `steadystep submit` again"),
        (SUBMITTED, "spec.startFrom.path: cr does not exist", "`steadystep submit` with `--restart`"),
        (template(), "spec.startFrom.path: cr does not exist", "`spec.startFrom` cannot be edited"),
    ],
)
def test_no_retry_is_advised_that_could_not_take_up_the_fix(reason, own, message, words):
    text = summary({"phase": "Failed", "reason": reason, "message": message}, template=own)
    assert (words in text, "retry" in text, "scale" in text) == (True, False, False)


def test_lost_steps_are_no_warning_once_the_job_has_succeeded():
    lost = {"conditions": [holds("ProgressLost", "ResumedFromCheckpoint")]}
    assert "Warning ResumedFromCheckpoint" in summary({"phase": "Running", **lost})
    assert "Warning" not in summary({"phase": "Succeeded", **lost})
