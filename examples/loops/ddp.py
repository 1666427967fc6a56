"""A script's own DistributedDataParallel. Each rank has its own generators and batch statistics.

Usage: torchrun --nproc-per-node 2 examples/loops/ddp.py [RUN]
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import steadyrun as sr

folder = sys.argv[1] if len(sys.argv) > 1 else "runs/ddp"
dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(256, 2)
data = TensorDataset(points, (points.prod(1) > 0).long())
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=16, sampler=sampler)
torch.manual_seed(1 + dist.get_rank())
layers = nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

loop = sr.Loop(folder, state={"model": model, "optimizer": optimizer})
for epoch in loop.over(range(5)):
    sampler.set_epoch(epoch)
    for x, y in loop.over(loader):
        loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loop.log(loss=loss)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}")
dist.barrier()
dist.destroy_process_group()
