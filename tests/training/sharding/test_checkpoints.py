import json

import pytest
import torch
from safetensors.torch import load_file

from steadystep.store import locate
from support.jobs import STEADYSTEP, Finished, finish, start
from support.training import assert_same_experiment, batches_of, plain_loop, script

JOB = {"duration": {"steps": 12}}
OPTIMIZER, FULL = {"sharding": "Optimizer"}, {"sharding": "Full", "resizeStrategy": "Relaunch"}
TIED = script("Tied", scheduler="one_cycle")


def test_a_run_goes_from_each_sharding_to_each_other(lab):
    for number, (replicas, job) in enumerate([(1, {}), (3, OPTIMIZER), (2, FULL), (1, {}), (2, FULL)], start=1):
        lab.run(TIED, 9, 2, replicas=replicas, resize=f"{2 * number}:0", **JOB, **job)
    run = lab.run(TIED, 9, 2, replicas=3, **JOB, **OPTIMIZER)

    assert "resuming after step 10" in run.text
    assert "warning" not in run.text
    assert_same_experiment(run, plain_loop(TIED, batches_of(50, 9, steps=12)))


def test_a_fused_optimizer_gets_its_moments_laid_out_like_their_parameters(lab):
    fused = script("FusedAndChannelsLast")
    lab.run(fused, 9, resize="4:0", **JOB, **OPTIMIZER)

    assert_same_experiment(lab.run(fused, 9, **JOB), plain_loop(fused, batches_of(50, 9, steps=12)))


def test_each_worker_writes_a_part_as_safetensors_by_name(lab):
    run = lab.run(TIED, 9, replicas=3, **JOB, **OPTIMIZER)

    folder, reference = lab.output / "checkpoints/step-00000012", plain_loop(TIED, batches_of(50, 9, steps=12)).problem
    shards = [f"shard-0000{rank}.safetensors" for rank in range(3)]
    assert sorted(path.name for path in folder.iterdir()) == ["manifest.json", *shards, "state.json"]
    assert json.loads((folder / "manifest.json").read_text())["version"] == 3
    parts = [load_file(folder / name) for name in shards]
    assert all(parts)
    stored = {name: tensor for part in parts for name, tensor in part.items()}
    assert len(stored) == sum(map(len, parts))
    for name, parameter in reference.model.named_parameters():
        torch.testing.assert_close(stored[f"model/{name}"], parameter.data)
        for key, value in reference.optimizer.state.get(parameter, {}).items():
            torch.testing.assert_close(stored[f"optimizer/{name}/{key}"], value)
    (lab.output / "completed.json").unlink()
    (lab.output / "model.pt").rename(lab.folder / "model.pt")
    finish(start([STEADYSTEP, "export", lab.output, "-o", lab.folder / "model.safetensors"]), run.output)
    torch.testing.assert_close(load_file(lab.folder / "model.safetensors"), dict(reference.model.state_dict()))


def test_a_damaged_shard_is_passed_over_and_a_full_disk_outlived(lab):
    job = {"replicas": 3, "checkpoint": {"everySteps": 2}, **JOB, **OPTIMIZER}
    full = {"on_rank": {"2": {"no_space": {"in": "fsync", "steps": [4, 6]}}}}
    first = lab.run(TIED | full, 9, resize="8:0", **job)
    assert "The checkpoint of step 4 failed: worker 2 met" in first.text
    assert first.checkpoints == [2, 6, 8]
    with (lab.output / "checkpoints/step-00000008/shard-00001.safetensors").open("ab") as shard:
        shard.write(b"!")
    run = lab.run(TIED, 9, **job)

    assert "shard-00001.safetensors does not match its checksum" in run.text
    assert_same_experiment(run, plain_loop(TIED, batches_of(50, 9, steps=12)))


@pytest.mark.parametrize("job", [OPTIMIZER, FULL], ids=["Optimizer", "Full"])
def test_shards_in_an_object_store(lab, s3, job):
    folder, lab.output = lab.output, locate(s3.new_uri())
    for replicas, resize in ((3, "5:0"), (2, None)):
        finish(lab.start(TIED, 9, replicas=replicas, resize=resize, **JOB, **job), folder)

    run = Finished(s3.download(str(lab.output), folder), 0, "")
    assert_same_experiment(run, plain_loop(TIED, batches_of(50, 9, steps=12)))
