"""Each framework on the kind of data that the env variable SCRIPT names. A sample is its own number."""

import json
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

script = json.loads(os.environ["SCRIPT"])
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
points, layer = torch.randn(24, 3), nn.Linear(3, 1)
optimizer = torch.optim.SGD(layer.parameters(), 0.05)
rows = [{"input_ids": [number] * (1 + number % 5)} for number in range(24)]


def dataset():
    if script["data"].startswith("hugging face"):
        import datasets

        return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=3)
    if script["data"] == "stream":
        from steadystep.data import Stream

        return Stream([rows[:8], rows[8:16], rows[16:]], iter, shuffle_buffer=12)
    return rows


def sampler():
    return WeightedRandomSampler([1, 0] * 12, 16) if script["data"] == "weighted" else None


def collate(samples):
    return {"input_ids": torch.tensor([sample["input_ids"][0] for sample in samples])}


def with_accelerate():
    from accelerate import Accelerator

    from steadystep.integrations.accelerate import Run

    accelerator = Accelerator(cpu=True)
    model, prepared = accelerator.prepare(layer, optimizer)
    run = Run(accelerator, model, prepared, dataset(), collate_fn=collate)
    for batch in run.batches():
        with accelerator.accumulate(model):
            run.backward(model(points[batch["input_ids"]]).square().mean())
            prepared.step()
            prepared.zero_grad()


def with_transformers():
    import transformers

    from steadystep.integrations.transformers import Trainer

    class Model(nn.Sequential):
        def forward(self, input_ids):
            return {"loss": layer(points[input_ids]).square().mean()}

    class Own(Trainer):
        def _get_train_sampler(self, *arguments):
            return sampler() or super()._get_train_sampler(*arguments)

    arguments = transformers.TrainingArguments(
        f"{script['notes']}/trainer",
        use_cpu=True,
        save_strategy="no",
        max_grad_norm=0,
        max_steps=99,
        disable_tqdm=True,
        accelerator_config={"dispatch_batches": False if "not dispatched" in script["data"] else None},
        train_sampling_strategy="group_by_length" if script["data"] == "by length" else "random",
    )
    Own(Model(layer), arguments, collate, dataset(), optimizers=(optimizer, None)).train()


def with_lightning():
    import lightning

    from steadystep.integrations.lightning import Trainer

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.layer(points[batch["input_ids"]]).square().mean()

        def configure_optimizers(self):
            return optimizer

    (module := Module()).layer = layer
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(default_root_dir=script["notes"], enable_checkpointing=False, precision="64-true", **quiet)
    trainer.fit(module, DataLoader(dataset(), 2, sampler=sampler(), collate_fn=collate))


globals()[f"with_{script['framework']}"]()
