"""An image classifier with BatchNorm, dropout, augmentation and an EMA of its weights.

It tells drawn shapes apart, so it needs no download.
"""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import steadystep

SIDE = 16
SHAPES = (
    lambda x, y: x**2 + y**2 < 1,  # disc
    lambda x, y: (x**2 + y**2 < 1) & (x**2 + y**2 > 0.4),  # ring
    lambda x, y: (abs(x * y) < 0.1) & (abs(x) < 1) & (abs(y) < 1),  # cross
    lambda x, y: (y < 1) & (y > 2 * abs(x) - 1),  # triangle
)


class Shapes(torch.utils.data.Dataset):
    def __init__(self, count, seed, augment):
        self.places = np.random.default_rng(seed).uniform((5, 5, 3.5), (11, 11, 5.5), (count, 3))
        self.augment = augment

    def __len__(self):
        return len(self.places)

    def __getitem__(self, index):
        label, (left, top, radius) = index % len(SHAPES), self.places[index]
        y, x = np.mgrid[:SIDE, :SIDE]
        image = torch.tensor(SHAPES[label]((x - left) / radius, (y - top) / radius), dtype=torch.float32)[None]
        if self.augment:  # any of the three global generators will do: each is seeded for this sample and epoch
            image = image.flip(-1) if random.random() < 0.5 else image
            image = image * np.random.uniform(0.7, 1.3) + 0.2 * torch.randn_like(image)
        return image, label


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


def loss_fn(model, batch):
    images, labels = batch
    return functional.cross_entropy(model(images), labels)


def metric_fn(model, batch):
    images, labels = batch
    return {
        "accuracy": (model(images).argmax(1) == labels).float().mean(),
        "ema_accuracy": (ema(images).argmax(1) == labels).float().mean(),
    }


torch.manual_seed(0)
model = nn.Sequential(block(1, 8), block(8, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, 4))
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True).eval()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
held_out = Shapes(203, seed=1, augment=False)

run = steadystep.Run(
    model,
    optimizer,
    Shapes(500, seed=0, augment=True),
    scheduler=lambda optimizer, total_steps: OneCycleLR(optimizer, 0.05, total_steps=total_steps),
    state={"ema": ema},
)
for step in run.train(loss_fn):
    ema.update_parameters(model)
    if step.number % 22 == 0:
        metrics = run.evaluate(held_out, metric_fn)
        if run.is_main:
            print(f"step {step.number}: {metrics}")
