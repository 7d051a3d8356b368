"""Scripts whose scheduler halves the rate when a metric does not improve, and it never does."""

import json
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

script = json.loads(os.environ["SCRIPT"])
notes = Path(script["notes"])
torch.manual_seed(0)
points = torch.randn(12, 3)
HALVING = {"factor": 0.5, "patience": 1}


def kill_in(step):
    if step == script.get("kill_in") and os.environ["RANK"] == "1" and not (notes / "killed").exists():
        (notes / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def with_accelerate():
    from accelerate import Accelerator

    from steadystep.integrations.accelerate import Run

    accelerator, model = Accelerator(cpu=True), nn.Linear(3, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    plateau, kept = ReduceLROnPlateau(optimizer, **HALVING), script.get("kept", "prepared")
    plateau = accelerator.prepare(plateau) if kept == "prepared" else plateau
    run = Run(accelerator, model, optimizer, points, state={"plateau": plateau} if kept == "in state" else None)
    for batch in run.batches():
        kill_in(run.step)
        with accelerator.accumulate(model):
            run.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            plateau.step(1.0)


def with_transformers():
    import transformers

    from steadystep.integrations.transformers import Trainer

    class Model(nn.Linear):
        def forward(self, point, labels):
            if self.training:
                kill_in(trainer.state.global_step + 1)
            return {"loss": super().forward(point).square().mean() * self.training + 1}

    arguments = transformers.TrainingArguments(
        notes / "trainer",
        use_cpu=True,
        learning_rate=0.1,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs=HALVING,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="no",
    )
    rows = [{"point": point, "label": 0} for point in points]
    trainer = Trainer(Model(3, 1), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()


def with_lightning():
    import lightning

    from steadystep.integrations.lightning import Trainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)

        def training_step(self, batch):
            self.log("error", 1.0)
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            plateau = {"scheduler": ReduceLROnPlateau(optimizer, **HALVING), "monitor": "error", "interval": "step"}
            return [optimizer], [plateau]

    Trainer(default_root_dir=notes, max_epochs=99).fit(Module(), DataLoader(points, 2))


globals()[f"with_{script['framework']}"]()
