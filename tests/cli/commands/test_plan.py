import json

import pytest

from support.command_line import steadystep
from support.documents import job_document, template

pytestmark = pytest.mark.unit


@pytest.fixture
def plan(tmp_path):
    def plan(*arguments, **spec):
        path = tmp_path / "job.json"
        path.write_text(json.dumps(job_document(**spec)))
        return steadystep("plan", path, *arguments)

    return plan


def test_json_has_the_whole_plan(plan):
    rate = {"schedule": "Cosine", "peak": 3e-4, "warmupFraction": 0.07}
    figures = json.loads(plan("--replicas", 3, "-o", "json", learningRate=rate).out)
    assert [rank["microBatches"] for rank in figures.pop("ranks")] == [[12, 11, 11], [11, 11, 11], [11, 11, 11]]
    assert figures.pop("env")["STEADYSTEP_NODE_BATCH_SIZE"] == "34"
    assert figures == {
        "replicas": 3,
        "worldSize": 3,
        "globalBatchSize": 100,
        "totalSteps": 100,
        "warmupSteps": 7,
        "accumulationSteps": 3,
        "verification": None,
        "stepTimeoutSeconds": None,
    }


def test_the_settings_of_the_checks_are_shown(plan):
    assert "Verification   Enforce, unless the script sets it\nStep timeout   follows the times" in plan().out
    assert "Verification   Warn\nStep timeout   90 s\n" in plan(verification="Warn", stepTimeoutSeconds=90).out


@pytest.mark.parametrize(("nodes", "accumulation"), [(1, 8), (2, 4), (8, 1)])
def test_accumulation_follows_the_number_of_nodes(plan, nodes, accumulation):
    outcome = plan("-o", "json", replicas=nodes, gpusPerReplica=8, batch={"globalSize": 1024, "maxMicroSize": 16})
    assert json.loads(outcome.out)["accumulationSteps"] == accumulation


def test_text_tells_of_the_short_step_and_of_idle_workers(plan):
    text = plan(replicas=6, batch={"globalSize": 4}, data={"samples": 9}, duration={"epochs": 2}).out
    assert "6 steps, 3 to an epoch; an epoch ends with a step of 1 sample" in text
    assert "4-5 0 none: idle" in " ".join(text.split())


def test_a_length_that_is_not_known_is_not_guessed(plan):
    figures = json.loads(plan("-o", "json", duration={"epochs": 2}).out)
    assert figures["totalSteps"] is None
    assert "STEADYSTEP_TOTAL_STEPS" not in figures["env"]
    assert "set spec.data.samples" in plan(duration={"epochs": 2}).out


def test_a_paused_job_is_planned_at_its_minimum(plan):
    assert json.loads(plan("-o", "json", replicas=0, minReplicas=2).out)["replicas"] == 2


@pytest.mark.parametrize(
    ("replicas", "words"), [(1, "minReplicas must not be above"), (0, "paused"), (-1, "between"), (10**9, "between")]
)
def test_a_size_that_cannot_train_is_refused(plan, replicas, words):
    outcome = plan("--replicas", replicas, replicas=4, minReplicas=2)
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err


def test_a_launcher_is_warned_of(plan):
    outcome = plan(template=template(command=["torchrun", "train.py"]))
    assert outcome.code == 0
    assert "torchrun is a launcher" in outcome.err


def test_a_mistake_exits_2_and_cannot_act_on_the_terminal(plan):
    outcome = plan(**{"\x1b[2J[bold]": 1})
    assert outcome.code == 2
    assert outcome.err.endswith("spec.\\x1b[2J[bold]: unknown field\n")


def test_the_memory_for_a_models_state_at_each_size(plan):
    sizes = json.loads(steadystep("plan", "--parameters", "7e9", "-o", "json").out)["memory"]
    assert sizes[0] == {"workers": 1, "bytesBySharding": dict.fromkeys(("None", "Optimizer", "Full"), 112 * 10**9)}
    assert sizes[4] == {"workers": 16, "bytesBySharding": {"None": 112e9, "Optimizer": 63e9, "Full": 7e9}}

    outcome = plan("--parameters", "7e9", "--replicas", 3, sharding="Optimizer")
    text = outcome.out
    assert "saves no checkpoint without checkpoint.claimName" in outcome.err
    assert "Sharding       Optimizer\n" in text
    assert "\n3              104.3 GiB      86.9 GiB       34.8 GiB\n" in text


@pytest.mark.parametrize("arguments", [("--parameters", "0"), ("--parameters", "nan"), ("--parameters", "inf"), ()])
def test_a_plan_needs_a_file_or_a_sound_number_of_parameters(arguments):
    result = steadystep("plan", *arguments)
    assert (result.code, "--parameters" in result.err) == (2, True)
