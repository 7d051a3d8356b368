import json
import shutil

import pytest
import safetensors.torch
import torch

from support.command_line import steadystep
from support.recipes import assert_same, plain_loop

EVERY_STEP = {"everySteps": 1, "keep": 2}


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def exported(folder, tmp_path, *flags):
    outcome = steadystep("export", folder, "-o", tmp_path / "weights.safetensors", *flags)
    assert outcome.code == 0, outcome.err
    return safetensors.torch.load_file(tmp_path / "weights.safetensors")


def test_500_mb_are_stored_once_and_never_sent(recipe_lab, record_property):
    run = recipe_lab.train("LargeAdapters", steps=3, resize="2:2", checkpoint=EVERY_STEP)

    frozen = list(run.output.glob("frozen-*.pt"))
    saved, sent = (
        size_of(run.output.glob("checkpoints/step-00000003/*")),
        sum(n["bytes"] for n in recipe_lab.notes("received")),
    )
    record_property("bytes", {"frozen": size_of(frozen), "checkpoint": saved, "grow": sent})
    assert len(frozen) == 1
    assert size_of(frozen) > 500e6
    assert 0 < saved < 0.02 * 500e6
    assert 0 < sent < 0.02 * 500e6
    assert_same(run, plain_loop("LargeAdapters", steps=3))
    shutil.rmtree(run.output)


def test_layers_that_are_unfrozen_or_changed_later(recipe_lab, tmp_path):
    run = recipe_lab.train_roughly("ChangingAdapters", checkpoint=EVERY_STEP)

    assert_same(run, reference := plain_loop("ChangingAdapters"))
    torch.testing.assert_close(recipe_lab.extra_state()["average"], reference.problem.state["average"].state_dict())
    torch.testing.assert_close(exported(run.output, tmp_path, "--step", 11), reference.weights[11])
    manifests = [json.loads(path.read_text()) for path in run.output.glob("checkpoints/*/manifest.json")]
    assert {path.name for path in run.output.glob("frozen-*")} == {name for one in manifests for name in one["frozen"]}


def test_a_joiner_is_sent_only_what_it_has_otherwise(recipe_lab):
    run = recipe_lab.train("Adapters", script={"other_base": True}, resize="3:2")

    assert_same(run, plain_loop("Adapters"))
    assert 1 < sum(note["bytes"] for note in recipe_lab.notes("received")) / (300 * 300 * 8) < 2


def test_a_resume_takes_the_stored_ones_where_the_scripts_differ(recipe_lab):
    recipe_lab.train("ChangingAdapters", resize="7:0")
    recipe_lab.train("ChangingAdapters", resize="9:0")  # whose checkpoint has the changed layer as frozen

    assert_same(recipe_lab.train("ChangingAdapters", replicas=2), plain_loop("ChangingAdapters"))


def test_a_branch_has_its_own_copy(new_recipe_lab, tmp_path):
    source = new_recipe_lab().train("Adapters", resize="5:0")
    branch = new_recipe_lab().train("Adapters", startFrom={"path": str(source.output)})
    shutil.rmtree(source.output)

    torch.testing.assert_close(exported(branch.output, tmp_path), plain_loop("Adapters").weights[12])


@pytest.mark.parametrize("harm", ["unlink", "truncate"])
def test_export_names_a_lost_file(recipe_lab, tmp_path, harm):
    run = recipe_lab.train("Adapters", resize="2:0")
    (file,) = run.output.glob("frozen-*")
    file.unlink() if harm == "unlink" else file.write_bytes(b"")

    outcome = steadystep("export", run.output, "-o", tmp_path / "weights.safetensors")
    assert (outcome.code, file.name in outcome.err) == (2, True)


def test_in_a_bucket_and_fetched(recipe_lab, s3, tmp_path):
    recipe_lab.output = s3.new_uri()
    script = {"evaluates": True, "run": {"keep_best": ["error", "max"]}}
    recipe_lab.train("Adapters", script=script, resize="3:2", checkpoint=EVERY_STEP)
    assert steadystep("fetch", recipe_lab.output, tmp_path / "copy").code == 0

    best = json.loads(next(tmp_path.glob("copy/checkpoints/*/manifest.json")).read_text())["best"]["step"]
    torch.testing.assert_close(exported(tmp_path / "copy", tmp_path, "--best"), plain_loop("Adapters").weights[best])
    assert '"last"' in (tmp_path / "copy/evaluations.jsonl").read_text()
