"""Scripts with the habits of users of each framework. The env variable SCRIPT says which one to run."""

import json
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

script = json.loads(os.environ["SCRIPT"])
notes = Path(script["notes"])
torch.manual_seed(0)
points = torch.randn(24, 3)


def note(kind, **fields):
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        with (notes / f"{kind}.jsonl").open("a") as file:
            file.write(json.dumps(fields) + "\n")


def stop_in(step):
    if step == script.get("stop_in"):
        os.kill(os.getpid(), signal.SIGTERM)


def lose_a_worker_evaluating(step):
    if step == script.get("lose_a_worker_evaluating") and os.environ["RANK"] == "1" and not (notes / "lost").exists():
        (notes / "lost").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def refusal_of(action):
    try:
        action()
    except ValueError as refusal:
        note("refusals", text=str(refusal))


def accelerate_loop():
    from accelerate import Accelerator

    from steadystep.integrations.accelerate import Run

    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, held_out = accelerator.prepare(model, optimizer, DataLoader(points, 24))
    settings = {"global_batch_size": 4, "max_micro_batch_size": script["micro"], "steps": 9}
    run = Run(accelerator, model, optimizer, points, output_dir=notes.parent / "output", **settings)
    for batch in run.batches():
        if run.step > 3:
            break
        with accelerator.accumulate(model):
            run.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            model(next(iter(held_out)))


def accelerate_with_a_loss_scale():
    from accelerate import Accelerator

    from steadystep.integrations.accelerate import Run

    accelerator, model = Accelerator(cpu=True), nn.Linear(3, 1)
    # What mixed_precision="fp16" sets up on a GPU.
    accelerator.scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=4)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    run = Run(accelerator, model, optimizer, points)
    for batch in run.batches():
        stop_in(run.step)
        with accelerator.accumulate(model):
            run.backward(model(batch).square().mean() * (torch.inf if run.step == 2 else 1))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            note("scales", scale=accelerator.scaler.get_scale())


def classifier():
    import transformers

    from steadystep.integrations.transformers import Trainer

    class Model(nn.Linear):
        def forward(self, point, labels):
            logits = super().forward(point)
            return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            stop_in(state.global_step + 1)

        def on_step_end(self, args, state, control, model, **_):
            note("steps", bias=model.bias.tolist())

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                note("logged", loss=logs["loss"])

        def on_prediction_step(self, args, state, control, **_):
            lose_a_worker_evaluating(state.global_step)

        def on_evaluate(self, args, state, control, **_):
            note("evaluated", step=state.global_step)

    rows = [{"point": point, "label": int(point[0] > 0), "unused": "text"} for point in points]
    arguments = transformers.TrainingArguments(
        notes.parent / "trainer",
        use_cpu=True,
        learning_rate=0.1,
        eval_on_start=True,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,  # so that the first epoch stays the best
        dataloader_num_workers=1,
        logging_steps=4,
        per_device_eval_batch_size=4,
    )
    callbacks = [Steps(), transformers.EarlyStoppingCallback(2)]
    trainer = Trainer(Model(3, 2), arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)
    assert set(next(iter(trainer.get_train_dataloader()))) == {"point", "labels"}
    outcome = trainer.train()
    note("best", bias=trainer.model.bias.tolist(), loss=outcome.training_loss)
    if script.get("train_again"):
        refusal_of(trainer.train)


def lightning_module(by_epoch=False):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            stop_in(self.global_step + 1)
            assert self.layer.training
            overflows = self.global_step + 1 == script.get("overflow_in")
            return self.layer(batch).square().mean() * (torch.inf if overflows else 1)

        def validation_step(self, batch):
            lose_a_worker_evaluating(self.global_step)
            self.log("error", float(self.global_step), sync_dist=True)
            if not self.trainer.sanity_checking:
                note("validated", step=self.global_step)

        def configure_optimizers(self):
            note("configured", epochs=self.trainer.max_epochs, steps=self.trainer.max_steps)
            optimizer = torch.optim.SGD(self.parameters(), 0.1, fused=True)
            if by_epoch:
                decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
                plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
                return [optimizer], [{"scheduler": decay}, {"scheduler": plateau, "monitor": "error"}]
            halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": halving, "interval": "step", "frequency": 4}]

    return Module()


def lightning_with_its_defaults():
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    from steadystep.integrations.lightning import Trainer

    data = lightning.LightningDataModule.from_datasets(Subset(points, range(24)), Subset(points, [0, 1]), batch_size=2)
    best = ModelCheckpoint(monitor="error")
    trainer = Trainer(
        default_root_dir=notes,
        max_epochs=99,
        accumulate_grad_batches=2,
        val_check_interval=6,
        callbacks=[best, EarlyStopping("error", patience=4)],
    )
    trainer.fit(lightning_module(), data)
    note("best", path=best.best_model_path, batches=len(data.train_dataloader()))


def lightning_by_epoch():
    from steadystep.integrations.lightning import Trainer

    trainer = Trainer(default_root_dir=notes, max_epochs=99)
    trainer.fit(lightning_module(by_epoch=True), DataLoader(points, 2), DataLoader(points, 12))


def lightning_that_only_logs_its_validation():
    from steadystep.integrations.lightning import Trainer

    Trainer(default_root_dir=notes, max_epochs=99).fit(
        lightning_module(), DataLoader(points, 2), DataLoader(points, 12)
    )


def lightning_with_an_average():
    import lightning
    from lightning.pytorch.callbacks import EMAWeightAveraging

    from steadystep.integrations.lightning import Trainer

    class Watcher(lightning.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            note("biases", step=trainer.global_step, bias=module.layer.bias.item())

        def on_load_checkpoint(self, trainer, module, checkpoint):
            pass

    module, callbacks = lightning_module(), [Watcher(), EMAWeightAveraging(decay=0.9)]
    Trainer(default_root_dir=notes, max_epochs=99, callbacks=callbacks).fit(module, DataLoader(points, 2))
    note("average", bias=module.layer.bias.item())


def lightning_outside_a_job():
    from lightning.pytorch.callbacks import GradientAccumulationScheduler
    from lightning.pytorch.plugins import MixedPrecision

    from steadystep.integrations.lightning import Trainer

    def fit(loader, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options |= {"default_root_dir": notes.parent / "output", "max_epochs": 1, "max_steps": 50}
        Trainer(accelerator="cpu", **quiet, **options).fit(lightning_module(), loader)

    if "LOCAL_RANK" in os.environ:
        fit(DataLoader(points, 4), devices=2)
        return
    refusal_of(lambda: fit(DataLoader(points, 4, sampler=SubsetRandomSampler(range(12)))))
    refusal_of(lambda: fit(DataLoader(points, None)))
    refusal_of(lambda: fit(DataLoader(points, 4), limit_train_batches=1))
    refusal_of(lambda: fit(DataLoader(points, 4), callbacks=GradientAccumulationScheduler({0: 2})))
    fit(DataLoader(points, 4), plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0)))


if __name__ == "__main__":  # from Python 3.14, a stock DataLoader's processes import this file
    globals()[script["name"]]()
