"""Runs an example as it is, and notes the rate that its optimizer really has at each update."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

script = json.loads(os.environ["SCRIPT"])
updates = 0


def note(optimizer, *_):
    global updates
    updates += 1
    if os.environ["RANK"] == "0":
        with Path(script["notes"], "updates.jsonl").open("a") as file:
            print(json.dumps([int(os.environ["WORLD_SIZE"]), optimizer.param_groups[0]["lr"]]), file=file)
        if updates == script.get("killed_in_update"):
            os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_pre_hook(note)
torch.set_default_dtype(getattr(torch, script.get("dtype", "float32")))
sys.argv = script["command"]
runpy.run_path(sys.argv[0], run_name="__main__")
