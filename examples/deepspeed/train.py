"""DeepSpeed's engine, with ZeRO, learns which of three spiral arms a point lies on. It resumes at any size."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

from steadystep.integrations.deepspeed import initialize  # in place of deepspeed.initialize

CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},  # DeepSpeed's own Adam needs a compiler
    "zero_optimization": {"stage": 2},
    "gradient_clipping": 1.0,
}


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))


def global_batch(step, size):
    """It depends on the step alone, so a run sees the same samples however often it resumes."""
    generator = torch.Generator().manual_seed(step)
    radius, arms = torch.rand(size, generator=generator), torch.randint(3, (size,), generator=generator)
    angle = 3 * radius + 2.1 * arms
    return 3 * radius[:, None] * torch.stack([angle.sin(), angle.cos()], dim=1), arms


def make_universal(checkpoints):
    """ZeRO saves one shard for each worker, and loads at another size only what it calls a universal checkpoint."""
    if dist.get_rank() == 0:
        last = checkpoints / (checkpoints / "latest").read_text()
        flags = [f"--input_folder={last}", f"--output_folder={last}_universal", "--inject_missing_state"]
        flags += ["--num_extract_workers=1", "--num_merge_workers=1"]  # a large model wants more
        subprocess.run([sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *flags], check=True)
    dist.barrier()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save-every", type=int, required=True, metavar="STEPS")
    save_every = parser.parse_args().save_every
    output, total_steps = Path(os.environ["STEADYSTEP_OUTPUT_DIR"]), int(os.environ["STEADYSTEP_TOTAL_STEPS"])
    checkpoints = output / "deepspeed"

    # Or on the CPU it would first compile an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    if resuming := (checkpoints / "latest").exists():
        make_universal(checkpoints)
    model = build_model()
    engine, *_ = initialize(model=model, config=CONFIG | {"checkpoint": {"load_universal": resuming}})
    if resuming:
        engine.load_checkpoint(checkpoints)

    for step in range(engine.global_steps + 1, total_steps + 1):
        shape = (dist.get_world_size(), engine.gradient_accumulation_steps(), -1)
        share = (one.unflatten(0, shape)[dist.get_rank()] for one in global_batch(step, engine.train_batch_size()))
        for points, arms in zip(*share, strict=True):
            loss = nn.functional.cross_entropy(engine(points.to(engine.device)), arms.to(engine.device))
            engine.backward(loss)
            engine.step()
        if step % save_every == 0:
            # The tag has the size, or shards of a save that was cut short at another size could stay among these.
            engine.save_checkpoint(checkpoints, tag=f"step{step}-workers{dist.get_world_size()}")
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.4f} on {dist.get_world_size()} workers")

    if dist.get_rank() == 0:
        torch.save(model.state_dict(), output / "model.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
