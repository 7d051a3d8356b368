"""A user's script, which must run on every release. It notes which library it got, and which env."""

import json
import os
import sys
import time
from pathlib import Path

# A fork of the warm interpreter has today's library loaded, and has not read its PYTHONPATH.
sources = tuple(os.environ["PYTHONPATH"].split(os.pathsep))
if "steadystep" in sys.modules and not sys.modules["steadystep"].__file__.startswith(sources):
    for name in [name for name in sys.modules if name.startswith("steadystep")]:
        del sys.modules[name]
sys.path[:0] = sources

import torch  # noqa: E402
from torch import nn  # noqa: E402

import steadystep  # noqa: E402

output = Path(os.environ["STEADYSTEP_OUTPUT_DIR"])
output.mkdir(exist_ok=True)
(output / f"seen-by-{os.environ['RANK']}.json").write_text(json.dumps([steadystep.__file__, dict(os.environ)]))

torch.manual_seed(0)
# The targets are all noise, so an adaptive batch has every reason to grow.
dataset = torch.utils.data.TensorDataset(torch.randn(203, 4), torch.randn(203, 1) * 10)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(float(os.environ.get("DROPOUT", 0))), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR if "OWN_SCHEDULER" in os.environ else None


def loss_fn(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def with_the_library():
    run = steadystep.Run(model, optimizer, dataset, scheduler=scheduler, max_grad_norm=1.0, loader_workers=0)
    for _ in run.train(loss_fn):
        if not (output / "hurry").exists():
            time.sleep(float(os.environ.get("SECONDS_A_STEP", 0)))


def with_accelerate():
    sys.modules["deepspeed"] = None  # Accelerate would import it, which takes seconds
    from accelerate import Accelerator

    from steadystep.integrations.accelerate import Run

    accelerator = Accelerator()
    prepared, updater = accelerator.prepare(model, optimizer)
    run = Run(accelerator, prepared, updater, dataset, scheduler=scheduler, loader_workers=0)
    for batch in run.batches():
        with accelerator.accumulate(prepared):
            run.backward(loss_fn(prepared, batch))
            updater.step()
            updater.zero_grad()


with_accelerate() if "ACCELERATE" in os.environ else with_the_library()
