import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.env import plan_env
from steadystep.contract.expansion import escape, expand
from steadystep.contract.settings import Experiment, LearningRate

pytestmark = pytest.mark.unit


def figures(replicas, workers, node=0, **experiment):
    env = plan_env(Experiment(**experiment), replicas, workers, node)
    return {name.removeprefix("STEADYSTEP_"): int(value) for name, value in env.items()}


def test_accelerates_length_counts_processes_and_not_accumulation():
    rate = LearningRate(schedule="Cosine", peak=1, warmup_steps=10)

    assert figures(2, 2, global_batch_size=64, max_micro_batch_size=8, steps=100, seed=5, learning_rate=rate) == {
        "GLOBAL_BATCH_SIZE": 64,
        "NODE_BATCH_SIZE": 32,
        "MICRO_BATCH_SIZE": 8,
        "ACCUMULATION_STEPS": 2,
        "TOTAL_STEPS": 100,
        "WARMUP_STEPS": 10,
        "WORLD_SIZE": 4,
        "NUM_NODES": 2,
        "SEED": 5,
        "ACCELERATE_TOTAL_STEPS": 400,
        "ACCELERATE_WARMUP_STEPS": 40,
    }


@pytest.mark.parametrize("workers", [1, 8])
def test_the_total_is_the_jobs_at_any_size(workers):
    assert figures(1, workers, global_batch_size=64, steps=1000)["TOTAL_STEPS"] == 1000


@pytest.mark.parametrize(("nodes", "accumulation"), [(1, 8), (2, 4), (8, 1)])
def test_the_global_batch_holds_across_nodes(nodes, accumulation):
    env = figures(nodes, 8, global_batch_size=1024, max_micro_batch_size=16, steps=1)

    assert (env["ACCUMULATION_STEPS"], env["NODE_BATCH_SIZE"] * nodes) == (accumulation, 1024)


def test_each_node_is_told_its_own_share():
    assert [figures(3, 1, node, global_batch_size=100, steps=1)["NODE_BATCH_SIZE"] for node in range(3)] == [34, 33, 33]


def test_a_length_that_is_not_known_yet_is_unset():
    job = {
        "global_batch_size": 64,
        "epochs": 3,
        "learning_rate": LearningRate(schedule="Linear", peak=1, warmup_fraction=0.1),
    }

    assert not any("TOTAL" in name or "WARMUP" in name for name in figures(1, 1, **job))
    assert figures(1, 1, samples=1001, **job).items() >= {"TOTAL_STEPS": 48, "WARMUP_STEPS": 5}.items()


def test_references_expand_as_in_a_pod():
    assert expand("$(A) $$(A) $(B) $A $$ $(A", {"A": "$(A)1"}) == "$(A)1 $(A) $(B) $A $ $(A"


@settings(derandomize=True)
@given(st.text("$()A "))
def test_escaped_text_comes_back_unchanged(text):
    assert expand(escape(text), {"A": "x"}) == text


@pytest.mark.timeout(10)
def test_references_that_are_never_closed_take_no_time():
    assert expand("$(" * 60_000 + "$$", {}) == "$(" * 60_000 + "$"
