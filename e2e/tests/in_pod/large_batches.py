"""Batches of 128 MiB, twice the size of a container's own /dev/shm, from two loader processes."""

import torch

import steadystep

model = torch.nn.Linear(1, 1)
run = steadystep.Run(
    model,
    torch.optim.SGD(model.parameters()),
    range(100),
    collate_fn=lambda _: torch.ones(2**25, 1),
    loader_workers=2,
)
for step in run.train(lambda model, batch: model(batch[:8]).mean()):
    if step.number == 2:
        break
