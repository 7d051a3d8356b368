"""A LightningModule with a OneCycle schedule of its own, which learns which of three rings a point lies on."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from steadystep.integrations.lightning import Trainer  # in place of lightning.Trainer


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))

    def training_step(self, batch):
        points, rings = batch
        return nn.functional.cross_entropy(self.layers(points), rings)

    def validation_step(self, batch):
        points, rings = batch
        self.log("accuracy", (self.layers(points).argmax(dim=1) == rings).float().mean(), sync_dist=True)

    def on_validation_end(self):
        accuracy = self.trainer.callback_metrics["accuracy"]
        self.print(f"epoch {self.current_epoch + 1}, step {self.global_step}: accuracy {accuracy:.3f}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def rings(samples):
    labels, angle = torch.randint(3, (samples,)), 6.3 * torch.rand(samples)
    return TensorDataset(labels[:, None] * torch.stack([angle.sin(), angle.cos()], dim=1), labels)


torch.manual_seed(0)
training, held_out = DataLoader(rings(553), batch_size=50), DataLoader(rings(200), batch_size=50)
trainer = Trainer(
    max_epochs=4,
    gradient_clip_val=1.0,
    num_sanity_val_steps=0,
    enable_checkpointing=False,  # the job makes its own checkpoints
    enable_progress_bar=False,
    enable_model_summary=False,
    logger=False,
)
trainer.fit(Classifier(), training, held_out)
