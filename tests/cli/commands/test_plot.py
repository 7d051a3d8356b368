import json
import sys
import threading

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from steadystep.contract.output import COMPLETED
from steadystep.contract.steplog import STEP_LOG
from steadystep_operator.cli.runs.curves import read_curves, thinned
from support.apiserver import eventually
from support.command_line import steadystep

pytestmark = pytest.mark.unit


def lines(steps, **changes):
    common = {"epoch": 1, "lr": 0.5, "samples": 8, "dataDigest": "aa", "worldSize": 1}
    return "".join(json.dumps({"step": n, "loss": n, "time": n / 4, **common, **changes}) + "\n" for n in steps)


def write(folder, text):
    """As a new main worker does."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "draft").write_text(text)
    (folder / "draft").replace(folder / STEP_LOG)
    return folder


def board(folder, tag):
    """What TensorBoard's own reader makes of the files."""
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    found = events.Tensors(tag) if tag in events.Tags()["tensors"] else []
    return [(event.step, event.tensor_proto.float_val[0]) for event in found]


def test_it_draws_each_run_by_name_with_its_resizes(tmp_path):
    resized = write(tmp_path / "a/_$x^$語", lines(range(1, 5)) + lines(range(5, 9), worldSize=3, loss=None))
    adaptive = write(tmp_path / "b/run", lines([1], globalBatchSize=8, noiseScale=40))
    outcome = steadystep("plot", resized, adaptive, "-o", tmp_path / "runs.svg")
    assert (outcome.code, outcome.err) == (0, "")
    picture = (tmp_path / "runs.svg").read_text()
    titles = ("Loss", "Learning rate", "Workers", "Samples a second", "Global batch")
    assert not [words for words in (*titles, "a/_$x^$語", "b/run", "1→3") if words not in picture]


def test_metrics_and_evaluations_are_drawn_and_exported(tmp_path):
    run = write(tmp_path / "lm", lines([1, 2], gradNorm=3, metrics={"a $b$": 0.5}) + lines([3], metrics={"late": None}))
    (run / "evaluations.jsonl").write_text('{"step": 0, "metrics": {"loss": 9}}\n{"step": 2, "metrics": {"loss": 4}}\n')
    other = write(tmp_path / "other", lines([1]))
    assert steadystep("plot", run, other, "-o", tmp_path / "a.svg", "--tensorboard", tmp_path / "boards").code == 0

    picture = (tmp_path / "a.svg").read_text()
    assert not [title for title in ("Gradient norm", "Training: a $b$", "Evaluation: loss") if title not in picture]
    assert board(tmp_path / "boards/lm", "grad_norm") == [(1, 3), (2, 3)]
    assert board(tmp_path / "boards/lm", "training/a $b$") == [(1, 0.5), (2, 0.5)]
    assert board(tmp_path / "boards/lm", "evaluation/loss") == [(0, 9), (2, 4)]


def test_without_a_finite_loss_or_a_rate_there_is_still_a_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, lines(range(1, 4), loss=None, lr=0, time=0)))
    assert steadystep("plot", ".").out == "Drew plot.png\n"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_curves_leave_out_a_torn_line_and_what_cannot_be_known(tmp_path):
    text = lines([1, 2]) + lines([3], loss=None, worldSize=2, time=2.5) + lines([4], worldSize=2) + '{"step": 5, "ep'
    curves = read_curves(write(tmp_path, text))
    np.testing.assert_equal(curves.values["loss"], [1, 2, np.nan, 4])
    np.testing.assert_equal(curves.values["samples_per_second"], [np.nan, 32, 4, np.nan])
    assert curves.resizes() == [(2, 1, 2)]


def test_thinning_a_million_steps_keeps_a_spike_and_a_gap():
    steps, loss = np.arange(1.0, 1_000_002), np.ones(1_000_001)
    loss[123_456], loss[500_000:502_000] = 9, np.nan
    points = thinned(steps, loss, 2000)
    assert (len(points.steps), points.steps[-1]) == (501, 1_000_001)
    assert (points.low[61], points.middle[61], points.high[61]) == (1, 1, 9)
    assert np.flatnonzero(np.isnan(points.middle)).tolist() == [250]


def test_mistakes_exit_2_and_say_what_is_wrong(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = write(tmp_path / "run", lines([1]))
    for arguments, words in [
        (["nowhere"], "has no steps.jsonl"),
        ([write(tmp_path / "new", "")], "nothing to draw"),
        ([write(tmp_path / "damaged", lines([1]) + "{\n" + lines([2]))], "line 2"),
        ([write(tmp_path / "huge", lines([1], worldSize=10**400))], "huge"),
        ([run, "-o", "plot.txt"], "--output"),
        ([run, "-o", "missing/plot.png"], "no folder"),
        ([run, "--follow"], "--tensorboard"),
        ([run, "--tensorboard", run / STEP_LOG], "--tensorboard"),
    ]:
        outcome = steadystep("plot", *arguments)
        assert (outcome.code, outcome.out) == (2, "")
        assert words in outcome.err


@pytest.mark.parametrize(("module", "extra"), [("matplotlib", "plot"), ("tensorboard", "tensorboard")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    outcome = steadystep("plot", tmp_path, "-o", tmp_path / "plot.png", "--tensorboard", tmp_path)
    assert outcome.code == 2
    assert f"steadystep[{extra}]" in outcome.err


def test_tensorboard_has_each_step_once_however_often_it_is_exported(tmp_path):
    for last in (3, 2):
        run = write(tmp_path / "lm", lines(range(1, last + 1)))
        assert steadystep("plot", run, "--tensorboard", tmp_path / "boards").code == 0
    assert board(tmp_path / "boards/lm", "loss") == [(1, 1), (2, 2)]
    assert board(tmp_path / "boards/lm", "samples_per_second") == [(2, 32)]


def test_following_goes_through_a_torn_line_and_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("steadystep_operator.cli.runs.tensorboard_export._FOLLOW_SECONDS", 0.02)
    torn, rest = lines([4])[:20], lines([4])[20:]
    run, target, outcomes = write(tmp_path / "lm", lines([1, 2, 3]) + torn), tmp_path / "boards/lm", []
    follower = threading.Thread(
        target=lambda: outcomes.append(steadystep("plot", run, "--tensorboard", target.parent, "-f")), daemon=True
    )
    follower.start()
    try:
        eventually(lambda: target.exists() and len(board(target, "loss")) == 3, "three steps")
        with (run / STEP_LOG).open("a") as log:
            log.write(rest)
        eventually(lambda: len(board(target, "loss")) == 4, "the rest of the fourth")
        write(run, lines([1, 2]) + lines([3], loss=30, time=9, worldSize=2))
    finally:
        (run / COMPLETED).touch()
        follower.join()
    assert outcomes[0].code == 0
    assert board(target, "loss") == [(1, 1), (2, 2), (3, 30)]
    assert board(target, "workers") == [(1, 1), (2, 1), (3, 2)]


@pytest.mark.parametrize("option", ["--output", "--tensorboard"])
def test_it_writes_to_no_bucket(tmp_path, option):
    outcome = steadystep("plot", write(tmp_path, lines([1])), option, "s3://runs/a.png")
    assert (outcome.code, f"{option}: must be a local path" in outcome.err) == (2, True)
