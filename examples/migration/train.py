import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import TensorDataset

import steadystep

torch.manual_seed(0)
points = torch.randn(1000, 8)
dataset = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)


def loss_fn(model, batch):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


settings = {"global_batch_size": 64, "epochs": 5, "output_dir": "output"}  # a job's own take their place
run = steadystep.Run(model, optimizer, dataset, scheduler=CosineAnnealingLR, max_grad_norm=1.0, **settings)
for step in run.train(loss_fn):
    if step.number % 16 == 0 and run.is_main:
        print(f"step {step.number}: loss {step.loss:.4f}")
