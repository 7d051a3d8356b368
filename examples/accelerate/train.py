"""An Accelerate loop that learns which of three spiral arms a point lies on."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import TensorDataset

from steadystep.integrations.accelerate import Run

torch.manual_seed(0)
radius, arms = torch.rand(553), torch.randint(3, (553,))
angle = 3 * radius + 2.1 * arms
dataset = TensorDataset(3 * radius[:, None] * torch.stack([angle.sin(), angle.cos()], dim=1), arms)

accelerator = Accelerator()
model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

run = Run(accelerator, model, optimizer, dataset)  # in place of the DataLoader and the scheduler
for points, labels in run.batches():  # in place of the loops over epochs and batches
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(points), labels)
        run.backward(loss)  # in place of accelerator.backward
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

points, labels = (tensor.to(accelerator.device) for tensor in dataset.tensors)
accuracy = (accelerator.unwrap_model(model)(points).argmax(dim=1) == labels).float().mean()
accelerator.print(f"accuracy {accuracy:.3f}")
