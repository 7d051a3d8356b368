"""Making a run longer, and starting one from another's checkpoint."""

import json

import pytest
import torch

from support.training import FRAMEWORK_WORKER, Lab, assert_same_experiment, batches_of, cosine, plain_loop, script

BITWISE = {"reproducibility": "Bitwise", "checkpoint": {"everySteps": 4, "keep": 9}}
DECAYING = {"schedule": "WarmupStableDecay", "peak": 0.1, "warmupSteps": 2, "decaySteps": 5}
NOISY = script("Noisy", 48)


def steps(count, **more):
    return {"duration": {"steps": count}, **more}


def assert_identical(run, other):
    assert run.weight_bytes == other.weight_bytes
    for column in ("step", "lr", "loss", "dataDigest"):
        assert run.column(column) == other.column(column)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("trained", "rate", "resize"),
    [
        (NOISY, {"schedule": "Constant", "peak": 0.1, "warmupSteps": 3}, None),
        (NOISY, DECAYING, "7:0"),
        ({**NOISY, "scheduler": "halving"}, None, None),
    ],
    ids=["finished", "paused before its decay", "the script's own scheduler"],
)
def test_an_extended_run_equals_one_that_was_long_from_the_start(new_lab, trained, rate, resize):
    lab = new_lab()
    lab.run(trained, 12, 3, resize=resize, **steps(12, learningRate=rate), **BITWISE)
    extended = lab.run(trained, 12, 3, replicas=2, **steps(22, learningRate=rate), **BITWISE)

    assert_identical(extended, new_lab().run(trained, 12, 3, **steps(22, learningRate=rate), **BITWISE))
    assert json.loads((lab.output / "completed.json").read_text())["step"] == 22


@pytest.mark.parametrize(("trained", "rate"), [(script(), DECAYING), (script(scheduler="cosine"), None)])
def test_a_run_whose_rates_would_have_been_others_is_left_as_it_is(lab, trained, rate):
    lab.run(trained, 8, **steps(12, learningRate=rate))
    before = {path: data for path, data in contents(lab.output).items() if ".writers" not in path.parts}

    refused = lab.run(trained, 8, expect=2, **steps(20, learningRate=rate))

    assert "spec.duration" in refused.text
    assert "startFrom" in refused.text
    assert before.items() <= contents(lab.output).items()
    assert "nothing to train" in lab.run(trained, 8, **steps(12, learningRate=rate)).text


def test_a_branch_that_changes_nothing_equals_its_source_and_only_reads_it(new_lab):
    trained, job = {**NOISY, "scheduler": "one_cycle"}, steps(12, **BITWISE)
    source = new_lab().run(trained, 12, 3, **job)
    before = contents(source.output)

    branch = new_lab().run(trained, 12, 3, replicas=2, startFrom={"path": str(source.output), "step": 4}, **job)

    assert_identical(branch, source)
    assert (branch.log[:4], branch.column("worldSize")[4]) == (source.log[:4], 2)
    origin = json.loads((branch.output / "run.json").read_text())["origin"]
    assert origin == {"path": str(source.output), "step": 4, "skipSteps": []}
    assert contents(source.output) == before


@pytest.mark.parametrize("own_scheduler", [False, True])
def test_a_branch_has_its_own_length_and_rates_and_leaves_steps_out(new_lab, own_scheduler):
    source = new_lab().run(script(), 8, checkpoint={"everySteps": 4}, **steps(8, learningRate=DECAYING))
    trained = script(scheduler="cosine") if own_scheduler else script()
    job = steps(14, learningRate=None if own_scheduler else {"schedule": "Cosine", "peak": 0.1})
    job["startFrom"], lab = {"path": str(source.output), "step": 4, "skipSteps": [6, 11]}, new_lab()

    lab.run(trained, 8, resize="7:2,9:0", **job)
    for path in source.output.glob("checkpoints/*/state.pt"):
        path.unlink()  # it has its own by now
    branch = lab.run(trained, 8, **job)

    def rate_after(made):
        return source.log[made]["lr"] if made < 4 else cosine(0.1, 14)(made)

    assert_same_experiment(branch, plain_loop(script(), batches_of(50, 8, steps=14), rate_after, skip={6, 11}))
    assert {line["step"]: line["skipped"] for line in branch.log if "skipped" in line} == {
        6: "requested",
        11: "requested",
    }
    del job["startFrom"]
    assert "spec.startFrom: the output folder holds a run with" in lab.run(trained, 8, expect=2, **job).text


def test_a_source_that_does_not_fit_is_refused_by_name(new_lab):
    path = str(new_lab().run(script(), 8, **steps(4)).output)

    for batch, start, words in [
        (8, {"path": f"{path}-not"}, f"spec.startFrom.path: {path}-not does not exist; did you mean output?"),
        (8, {"path": path, "step": 3}, "has no checkpoint of step 3, but of 4"),
        (8, {"path": path, "skipSteps": [4]}, "spec.startFrom.skipSteps: step 4 is in the checkpoint"),
        (9, {"path": path}, "spec.batch.globalSize: spec.startFrom names a run with global_batch_size 8"),
    ]:
        refused = new_lab().run(script(), batch, expect=2, startFrom=start, **steps(8))
        assert words in refused.text
        assert refused.log == []


def last_settings(run):
    newest = max(run.output.glob("checkpoints/*/state.pt"))
    return torch.load(newest)["parts"]["optimizer"]["param_groups"][0]


@pytest.mark.parametrize(("own", "rate"), [({}, None), ({}, DECAYING), ({"scheduler": "one_cycle"}, None)])
def test_a_branch_takes_the_settings_that_its_script_has_changed_and_keeps_those_of_the_loop(new_lab, own, rate):
    trained, job = script(set_in_loop={"2": {"eps": 0.01}}, **own), steps(8, learningRate=rate, **BITWISE)
    source = new_lab().run(trained, 8, 4, **job)
    job["startFrom"] = {"path": str(source.output), "step": 4}

    branch = new_lab().run(trained | {"optimizer": {"weight_decay": 0.5}}, 8, 4, **job)

    assert last_settings(branch) == last_settings(source) | {"weight_decay": 0.5, "eps": 0.01}
    assert branch.column("lr") == source.column("lr")
    assert branch.column("loss")[:5] == source.column("loss")[:5]
    assert branch.column("loss")[5] != source.column("loss")[5]
    assert "warning" not in branch.text
    assert_identical(new_lab().run(trained, 8, 4, **job), source)


def test_a_branch_takes_a_scheduler_that_differs_only_later(new_lab):
    job = steps(12, checkpoint={"everySteps": 4})
    source = new_lab().run(script(scheduler="halving"), 8, **job)
    origin = {"path": str(source.output), "step": 4}
    branch = new_lab().run(script(scheduler="quartering"), 8, startFrom=origin, **job)

    assert branch.column("lr") == [0.1] * 10 + [0.025] * 2


def test_a_resume_names_a_changed_setting_that_it_does_not_take(lab):
    lab.run(script(), 8, resize="4:0", **steps(8))
    resumed = lab.run(script(optimizer={"weight_decay": 0.5}), 8, **steps(8))

    assert "The script has changed weight_decay, but the run goes on with its checkpoint's" in resumed.text
    assert last_settings(resumed)["weight_decay"] == 0.01


@pytest.mark.parametrize("data", [{}, {"data": "stream"}], ids=["a length", "a stream"])
def test_a_branch_with_no_step_to_make_or_to_skip_says_so(new_lab, data):
    origin = {"path": str(new_lab().run(script(**data), 8, duration={"epochs": 1}).output)}

    idle = new_lab().run(script(**data), 8, expect=2, startFrom=origin, duration={"epochs": 1})
    assert "spec.duration: the run ends at step 7" in idle.text
    assert not (idle.output / "completed.json").exists()

    late = {"startFrom": origin | {"skipSteps": [15]}, "duration": {"epochs": 2}}
    said = new_lab().run(script(**data), 8, expect=0 if data else 2, **late).text
    assert (
        "skipSteps has 15; the run ended at 14" if data else "skipSteps: step 15 comes after the run's last"
    ) in said


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_under_a_framework(tmp_path, python_with_frameworks, framework):
    source, branch, twin = (Lab(tmp_path / name, python_with_frameworks, FRAMEWORK_WORKER) for name in "abc")
    own = {"scheduler": "halving"} if framework == "lightning" else {}
    trained = script("FewTargets", 48, framework=framework, **own)
    job = {"resizeStrategy": "Relaunch", "learningRate": None if own else {"schedule": "Constant", "peak": 0.1}}

    source.run(trained, 12, **steps(6), **job)
    extended = source.run(trained, 12, checkpoint={"everySteps": 9}, **steps(13), **job)
    unchanged = twin.run(trained, 12, startFrom={"path": str(source.output), "step": 9}, **steps(13), **job)
    branched = branch.run(
        trained, 12, startFrom={"path": str(source.output), "step": 6, "skipSteps": [8]}, **steps(15), **job
    )

    assert_same_experiment(extended, plain_loop(trained, batches_of(48, 12, steps=13)))
    assert_identical(unchanged, extended)
    assert_same_experiment(branched, plain_loop(trained, batches_of(48, 12, steps=15), skip={8}))
