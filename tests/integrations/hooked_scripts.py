"""Scripts that lean on their framework's hooks and options. The env variable SCRIPT says which one to run."""

import copy
import json
import os
import threading
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

script = json.loads(os.environ["SCRIPT"])
notes = Path(script["notes"])
rank = int(os.environ.get("RANK", 0))
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
points = torch.randn(24, 3)


def once(kind, step):
    """On the second worker, at the step that the script names."""
    if rank == 1 and step == script.get(kind) and not (notes / kind).exists():
        (notes / kind).touch()
        return True
    return False


class Scaled(Dataset):
    scale = 1

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"point": points[index] * self.scale}


class ByEpoch(Scaled):
    def set_epoch(self, epoch):
        self.scale = 1 + epoch


def lightning_with_hooks():
    import lightning

    from steadystep.integrations.lightning import Trainer

    dataset = Scaled()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1)
            self.register_buffer("weight", torch.ones(()))

        def on_train_epoch_start(self):
            self.weight /= 2
            dataset.scale = 1 + self.current_epoch

        def training_step(self, batch, batch_idx):
            if once("hang_in", self.global_step + 1):
                threading.Event().wait()
            if script.get("skips") and batch["point"][0, 0] < 0:
                return None
            loss = self.weight * self.layer(batch["point"]).square().mean()
            self.log("loss", loss)
            if once("flip_in", self.global_step + 1):
                self.layer.bias.data += 1e-3
            return loss * (torch.nan if self.global_step + 1 == script.get("nan_in") else 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(default_root_dir=notes, max_epochs=99, enable_checkpointing=False, precision="64-true", **quiet)
    trainer.fit(Module(), DataLoader(dataset, 2, num_workers=script.get("loaders", 0)))


def transformers_with_hooks():
    import transformers

    from steadystep.integrations.transformers import Trainer

    class Model(nn.Linear):
        def forward(self, point):
            return {"loss": super().forward(point).square().mean()}

    class Own(Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            return (loss - reference(**inputs)["loss"].detach() / 2).square() if script.get("reference") else loss

    class SyncReference(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step % 2 == 0:
                reference.load_state_dict(model.state_dict())

    model = Model(3, 1)
    reference = copy.deepcopy(model)
    arguments = transformers.TrainingArguments(
        notes / "trainer",
        use_cpu=True,
        save_strategy="no",
        max_grad_norm=0,
        disable_tqdm=True,
        dataloader_num_workers=script.get("loaders", 0),
        dataloader_persistent_workers=bool(script.get("loaders")),
    )
    optimizers = torch.optim.SGD(model.parameters(), 0.05), None
    Own(model, arguments, train_dataset=ByEpoch(), callbacks=[SyncReference()], optimizers=optimizers).train()


def accelerate_with_two_optimizers():
    from accelerate import Accelerator

    from steadystep.integrations.accelerate import Run

    accelerator, models = Accelerator(cpu=True), [nn.Linear(3, 3), nn.Linear(3, 1)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    generator, critic, for_generator, for_critic = accelerator.prepare(*models, *optimizers)
    run = Run(accelerator, generator, for_generator, points, state={"critic": models[1]})
    for batch in run.batches():
        with accelerator.accumulate(generator, critic):
            accelerator.backward(critic(generator(batch).detach()).mean())
            for_critic.step()
            for_critic.zero_grad()
            run.backward(-critic(generator(batch)).mean())
            for_generator.step()
            for_generator.zero_grad()
        if accelerator.sync_gradients and run.step == 2:
            run.stop()


globals()[script["name"]]()
