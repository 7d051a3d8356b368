"""A user's script that trains one of the problems with a framework. The env variable SCRIPT says which, and how."""

import json
import os
import signal
import time
from pathlib import Path

import problems
import simulated_device
import torch
from torch.utils.data import DataLoader

from steadystep.training.state.training_state import TrainingState

script = json.loads(os.environ["SCRIPT"])
notes = Path(script["notes"])
problem = getattr(problems, script["problem"])(script["samples"])
make_scheduler = problems.SCHEDULERS.get(script.get("scheduler"))
rank, on_gpu = int(os.environ.get("RANK", 0)), script.get("on_gpu", False)
if script.get("simulated"):
    os.environ.pop("ACCELERATE_USE_CPU", None)  # the standby, which found no device, has set it
    simulated_device.install()


def note(kind, **fields):
    device = next(problem.model.parameters()).device.type
    with (notes / f"{kind}.jsonl").open("a") as file:
        file.write(json.dumps({"parent": os.getppid(), "rank": rank, "device": device, **fields}) + "\n")


def mishap(step):
    for number, planned in enumerate(script.get("mishaps", [])):
        marker = notes / f"mishap-{number}-{rank}"
        if planned["step"] == step and rank in planned["ranks"] and not marker.exists():
            marker.touch()
            if planned["do"] == "raise":
                raise ZeroDivisionError("the script's own fault")
            os.kill(os.getpid(), signal.Signals[planned["do"]])


def with_accelerate():
    from accelerate import Accelerator

    from steadystep.integrations.accelerate import Run

    accelerator = Accelerator(cpu=not on_gpu, mixed_precision="no")
    model = problem.model if script.get("sharded") else accelerator.prepare(problem.model)
    optimizer = accelerator.prepare(problem.optimizer)
    stock = None
    if "stock_schedule" in script:  # as the examples of Accelerate have it
        stock = accelerator.prepare(problems.SCHEDULERS["cosine"](problem.optimizer, script["stock_schedule"]))
    run = Run(accelerator, model, optimizer, problem.dataset, scheduler=make_scheduler)
    for batch in run.batches():
        with accelerator.accumulate(model):
            mishap(run.step)
            simulated_device.keep_busy(script.get("device_seconds", 0))
            run.backward(problem.loss(model, batch))
            optimizer.step()
            if run.step == script.get("slow_update", [0])[0] and rank == 0:
                simulated_device.keep_busy(script["slow_update"][1])
            if stock:
                stock.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            note("steps", step=run.step)
            if run.step == script.get("break_at"):
                time.sleep(script.get("seconds_before_the_break", 0) * (rank == 0))  # stands for a long upload
                break
    if "seconds_before_the_break" in script:
        accelerator.wait_for_everyone()


def with_transformers():
    import transformers

    from steadystep.integrations.transformers import Trainer

    class Model(torch.nn.Sequential):
        """With labels to count and keyword arguments, as a language model has."""

        def forward(self, ids, labels, num_items_in_batch=None, **_):
            summed, _ = problem.loss(super().forward, ids)
            return {"loss": summed.nan_to_num() / num_items_in_batch}

    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            mishap(state.global_step + 1)

        def on_step_end(self, args, state, control, **_):
            note("steps", step=state.global_step, epoch=state.epoch)

        def on_train_end(self, args, state, control, **_):
            note("history", losses=[entry["loss"] for entry in state.log_history if "loss" in entry])

    def collate(ids):
        counts = problem.counts(ids := torch.tensor(ids))
        return {"ids": ids, "labels": torch.where(torch.arange(3) < counts[:, None], 0, -100)}

    arguments = transformers.TrainingArguments(
        notes / "trainer", use_cpu=not on_gpu, save_strategy="no", max_grad_norm=0, logging_steps=1, disable_tqdm=True
    )
    model, optimizers = Model(*problem.model), (problem.optimizer, None)
    Trainer(model, arguments, collate, problem.dataset, callbacks=[Steps()], optimizers=optimizers).train()


def with_lightning():
    import lightning

    from steadystep.integrations.lightning import Trainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            for name, layer in problem.model.named_children():
                self.add_module(name, layer)

        def training_step(self, batch):
            mishap(self.global_step + 1)
            return problem.loss(problem.model, batch)

        def on_before_optimizer_step(self, optimizer):
            note("steps", step=self.global_step + 1)

        def validation_step(self, batch):
            note("validated", step=self.global_step, epoch=self.current_epoch)

        def train_dataloader(self):
            return DataLoader(problem.dataset)

        def configure_optimizers(self):
            scheduler = make_scheduler(problem.optimizer, self.trainer.estimated_stepping_batches)
            return [problem.optimizer], [{"scheduler": scheduler, "interval": "step"}]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["accelerator"] = "cuda" if on_gpu else "cpu"
    trainer = Trainer(num_sanity_val_steps=0, default_root_dir=notes, max_epochs=99, **quiet)
    trainer.fit(Module(), val_dataloaders=DataLoader([0]))


def snapshot_with_note(state, *, copy_tensors, snapshot=TrainingState.snapshot, **more):
    if copy_tensors:
        note("copied", step=state.step, busy=simulated_device.is_busy())
    return snapshot(state, copy_tensors=copy_tensors, **more)


if "slow_update" in script:
    TrainingState.snapshot = snapshot_with_note
note("started", world_size=int(os.environ["WORLD_SIZE"]))
globals()[f"with_{script['framework']}"]()
note("after")
