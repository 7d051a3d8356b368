import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")

torch.manual_seed(0)
points = torch.randn(1000, 8)
dataset = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)


def loss_fn(model, batch):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


model = DistributedDataParallel(model.to(device))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=64 // dist.get_world_size(), sampler=sampler)
scheduler = CosineAnnealingLR(optimizer, 5 * len(loader))
for epoch in range(5):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss = loss_fn(model, [tensor.to(device) for tensor in batch])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if scheduler.last_epoch % 16 == 0 and dist.get_rank() == 0:
            print(f"step {scheduler.last_epoch}: loss {loss.item():.4f}")
if dist.get_rank() == 0:
    torch.save(model.module.state_dict(), "model.pt")
dist.destroy_process_group()
