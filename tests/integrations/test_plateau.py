"""A plateau scheduler works at any size, and a job's learningRate never overrides it in silence."""

from pathlib import Path

import pytest

from support.training import Lab

SPEC = {"resizeStrategy": "Relaunch", "duration": {"steps": 8}}
CONSTANT = {"learningRate": {"schedule": "Constant", "peak": 0.1}}
HALVED = [0.1, 0.1, 0.1, 0.05, 0.05, 0.025, 0.025, 0.0125]


@pytest.fixture
def lab(tmp_path, python_with_frameworks):
    return Lab(tmp_path, python_with_frameworks, str(Path(__file__).with_name("plateau_scripts.py")))


@pytest.mark.parametrize("framework", ["accelerate", "transformers"])
def test_it_keeps_its_patience_through_resizes_and_a_kill(lab, framework):
    run = lab.run({"framework": framework, "kill_in": 5}, 6, 2, resize="2:3,6:2", **SPEC)

    assert (lab.folder / "notes/killed").exists()
    assert run.column("lr") == HALVED


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ({"framework": "transformers"}, "the lr_scheduler_type reduce_lr_on_plateau"),
        ({"framework": "accelerate", "kept": "in state"}, "the ReduceLROnPlateau in state['plateau']"),
    ],
)
def test_one_that_the_jobs_rate_would_override_is_refused(lab, script, words):
    run = lab.run(script, 6, expect=2, **SPEC, **CONSTANT)
    assert f"spec.learningRate, which would override {words}" in run.text
    assert run.log == []


def test_one_that_the_run_was_not_given_is_found_by_the_guard(lab):
    run = lab.run({"framework": "accelerate", "kept": "nowhere"}, 6, **SPEC, **CONSTANT)
    assert "After step 3 the script set a learning rate of 0.05, as a plateau scheduler does" in run.text


def test_one_that_the_framework_steps_rules_the_rate_and_the_guard_says_so(lab):
    run = lab.run({"framework": "lightning"}, 6, **SPEC, **CONSTANT)
    assert run.column("lr") == HALVED
    assert "where the plan has 0.1: the script's plateau scheduler rules the rate" in run.text
