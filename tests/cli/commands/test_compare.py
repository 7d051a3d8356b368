import pytest

from steadystep.contract.output import COMPLETED, RUN, Completion, RunInfo
from steadystep.contract.settings import Experiment
from steadystep.contract.steplog import STEP_LOG, StepRecord
from support.command_line import steadystep

pytestmark = pytest.mark.unit

STEP = {"epoch": 1, "lr": 0.1, "loss": 2.0, "samples": 8, "data_digest": "aa", "world_size": 1, "time": 0}


@pytest.fixture
def run(tmp_path_factory):
    def run(steps=3, mode=None, weights=None, **second_step):
        folder = tmp_path_factory.mktemp("run")
        records = [StepRecord(**{**STEP, "step": n, **(second_step if n == 2 else {})}) for n in range(1, steps + 1)]
        (folder / STEP_LOG).write_text("".join(record.to_line() for record in records))
        if mode:
            experiment = Experiment(global_batch_size=8, max_micro_batch_size=2, steps=3, reproducibility=mode)
            (folder / RUN).write_text(RunInfo(experiment=experiment).model_dump_json())
        if weights:
            (folder / COMPLETED).write_text(Completion(step=steps, weights_sha256=weights).model_dump_json())
        return folder

    return run


def test_size_time_and_rounding_make_no_difference(run):
    outcome = steadystep("compare", run(), run(world_size=4, time=99, loss=2.00005))
    assert outcome.code == 0
    assert "match in all 3 steps" in outcome.out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0.1000001}, "lr: 0.1 against 0.1000001"),
        ({"samples": 7}, "samples: 8 against 7"),
        ({"data_digest": "bb"}, "dataDigest: aa against bb"),
        ({"loss": 2.001}, "loss: 2.0 against 2.001"),
        ({"loss": None}, "loss: 2.0 against not finite"),
        ({"step": 1}, "step: 2 against 1"),
        ({"steps": 1}, "length: 3 steps against 1"),
    ],
)
def test_the_first_difference_is_named(run, change, words):
    outcome = steadystep("compare", run(), run(**change))
    assert outcome.code == 1
    assert "differ at step 2" in outcome.out
    assert words in outcome.out


def test_a_step_is_named_by_its_number_in_logs_with_a_gap(run):
    folders = run(), run(lr=0.2)
    for log in (folder / STEP_LOG for folder in folders):
        log.write_text(log.read_text().partition("\n")[2])
    assert "differ at step 2" in steadystep("compare", *folders).out


def test_two_losses_that_are_not_finite_agree(run):
    assert steadystep("compare", run(loss=None), run(loss=None)).code == 0


def test_only_two_bitwise_runs_must_have_equal_losses(run):
    near = run(mode="Bitwise", loss=2.0000001)
    assert steadystep("compare", run(mode="Bitwise"), near).code == 1
    assert steadystep("compare", run(mode="Bitwise"), near, "--tolerance", "1e-6").code == 0
    assert steadystep("compare", run(mode="Rounding"), near).code == 0


@pytest.mark.parametrize(("mode", "code"), [("Rounding", 0), ("Bitwise", 1)])
def test_the_weights_are_shown_and_count_under_bitwise(run, mode, code):
    outcome = steadystep("compare", run(mode=mode, weights="1111aaaa"), run(mode=mode, weights="2222bbbb"))
    assert outcome.code == code
    assert "1111aaaa" in outcome.out
    assert "2222bbbb" in outcome.out


def test_what_cannot_be_compared_exits_2(run, tmp_path):
    damaged = run()
    with (damaged / STEP_LOG).open("a") as log:
        log.write('{"step": 4, "ep')
    for arguments, words in [
        ((run(), tmp_path), "has no steps.jsonl"),
        ((run(), damaged), "line 4"),
        ((run(steps=0), run(steps=0)), "nothing to compare"),
        ((run(), run(), "--tolerance", "nan"), "--tolerance"),
    ]:
        outcome = steadystep("compare", *arguments)
        assert (outcome.code, outcome.out) == (2, "")
        assert words in outcome.err
