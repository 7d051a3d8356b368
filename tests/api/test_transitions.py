"""The edits that a real API server takes or refuses by a job's status."""

import pytest

from steadystep.contract.output import check_resumable
from steadystep.contract.settings import SettingError
from steadystep.contract.timeline import known_total_steps
from steadystep_operator.api.spec import TrainingJobSpec
from support.apiserver import JOBS, Refused
from support.documents import job_document

LM = f"{JOBS}/namespaces/default/trainingjobs/lm"
CLAIM = {"checkpoint": {"claimName": "runs"}}
CONSTANT = {"schedule": "Constant", "peak": 1}
STABLE = {"schedule": "WarmupStableDecay", "peak": 3e-4, "decaySteps": 20}
ADAPTIVE = {"batch": {"globalSize": 100, "adaptive": {"maxGlobalSize": 400}}}
RECREATE = {"resizeStrategy": "Recreate", **CLAIM}


def create(server, **spec):
    server.request("POST", LM.removesuffix("/lm"), job_document(**spec))


def refusal(server, status, change):
    """Empty if the edit would be taken."""
    if status:
        server.request("PATCH", f"{LM}/status", {"status": status})
    try:
        server.request("PATCH", f"{LM}?dryRun=All", {"spec": change})
    except Refused as refused:
        return str(refused)
    return ""


@pytest.mark.parametrize(
    ("rate", "spec"),
    [
        (None, {}),
        (CONSTANT | {"warmupSteps": 10}, {}),
        (CONSTANT | {"warmupFraction": 0.07}, {}),
        (CONSTANT | {"warmupFraction": 0.001}, {}),
        ({"schedule": "Linear", "peak": 1}, {}),
        ({"schedule": "Cosine", "peak": 1, "warmupSteps": 10}, {}),
        ({"schedule": "Cosine", "peak": 1, "final": 1}, {}),
        ({"schedule": "Cosine", "peak": 1, "warmupFraction": 0.095}, {}),
        (STABLE, {}),
        (STABLE, {"duration": {"epochs": 10}, "data": {"samples": 901}}),
        (STABLE, {"duration": {"epochs": 10}}),
        (STABLE, ADAPTIVE),
        (CONSTANT, ADAPTIVE),
    ],
    ids=str,
)
def test_the_server_allows_the_extensions_that_the_workers_allow(server, rate, spec):
    spec = job_document(**CLAIM, **spec, **({"learningRate": rate} if rate else {}))["spec"]
    create(server, **spec)
    ((unit, length),) = spec["duration"].items()
    stored = TrainingJobSpec.model_validate({"data": {"samples": 1000}, **spec}).experiment()
    assert known_total_steps(stored) == 100
    for step in (1, 2, 11, 12, 81, 82, 100):
        for longer in ({unit: length + 1}, {unit: length * 3}):
            try:
                check_resumable(stored, TrainingJobSpec.model_validate(spec | {"duration": longer}).experiment(), step)
                expected = ""
            except SettingError:
                expected = "another learning rate; to go on from a checkpoint, create another job with startFrom"
            status = {"phase": "Running", "step": step, "totalSteps": 100, "acceptedDuration": spec["duration"]}
            answer = refusal(server, status, {"duration": longer})
            assert answer.endswith(expected) if expected else not answer, (step, longer, answer)


def at(phase, step=0, accepted=100):
    return {"phase": phase, "step": step, "totalSteps": 100, "acceptedDuration": accepted and {"steps": accepted}}


LONGER, SHORTER = {"duration": {"steps": 200}}, {"duration": {"steps": 50}}


@pytest.mark.parametrize(
    ("spec", "status", "change", "words"),
    [
        ({"learningRate": STABLE}, None, LONGER, ""),
        ({}, at("Pending"), LONGER, ""),
        ({}, at("Running"), LONGER, "neither checkpoint.claimName nor uri"),
        ({}, at("Failed", 3), LONGER, "neither checkpoint.claimName nor uri"),
        (CLAIM, at("Running", 3, accepted=None), LONGER, "an operator of this release"),
        (CLAIM, None, SHORTER, "can only be raised"),
        (CLAIM, None, {"duration": {"steps": None, "epochs": 200}}, "in the unit that it has"),
        (CLAIM, at("Failed", 3), SHORTER, "can only be raised"),
        (CLAIM, at("Running", 50, accepted=50), SHORTER, "can only be raised"),
        (CLAIM, at("Failed", 50, accepted=50), SHORTER, ""),
        (CLAIM, at("Failed", 50, accepted=51), SHORTER, "set back to status.acceptedDuration"),
        (RECREATE, at("Suspended"), LONGER, "under Recreate no step is reported"),
        (RECREATE | {"learningRate": STABLE}, at("Running"), LONGER, "under Recreate no step is reported"),
        (RECREATE | {"learningRate": CONSTANT}, at("Succeeded"), LONGER, ""),
        ({}, at("Failed"), {"attempt": 2}, ""),
        ({}, None, {"attempt": 1}, ""),
        ({}, at("Running"), {"attempt": 2}, "only on a job that has failed"),
        ({"attempt": 2}, at("Failed"), {"attempt": None}, "can only be raised"),
    ],
)
def test_what_a_job_in_a_phase_allows(server, spec, status, change, words):
    create(server, **spec)
    answer = refusal(server, status, change)
    assert (words in answer and f"spec.{next(iter(change))}: " in answer) if words else not answer, answer
