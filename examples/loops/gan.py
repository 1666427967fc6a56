"""A GAN that learns a ring of points: two models, two optimizers, and a loop of its own.

Usage: python examples/loops/gan.py [RUN]
"""

import math
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import steadyrun as sr

folder = sys.argv[1] if len(sys.argv) > 1 else "runs/gan"
torch.manual_seed(0)
angles = torch.rand(512) * 2 * math.pi
loader = DataLoader(2 * torch.stack([angles.cos(), angles.sin()], 1), batch_size=32, shuffle=True)
G = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
D = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Dropout(0.1), nn.Linear(32, 1))
opt_g = torch.optim.Adam(G.parameters(), lr=3e-3, betas=(0.5, 0.99))
opt_d = torch.optim.Adam(D.parameters(), lr=3e-3, betas=(0.5, 0.99))

loop = sr.Loop(folder, state={"G": G, "D": D, "opt_g": opt_g, "opt_d": opt_d})
for epoch in loop.over(range(6)):
    G.train()
    for i, real in loop.enumerate(loader):
        fake = G(torch.randn(len(real), 4))
        loss_d = F.softplus(-D(real)).mean() + F.softplus(D(fake.detach())).mean()
        opt_d.zero_grad()
        loss_d.backward()
        opt_d.step()
        if i % 2 == 0:
            loss_g = F.softplus(-D(fake)).mean()
            opt_g.zero_grad()
            loss_g.backward()
            opt_g.step()
        loop.log(loss=loss_d)
    G.eval()
    with torch.no_grad():
        print(f"epoch {epoch}: mean radius {G(torch.randn(256, 4)).norm(dim=1).mean():.2f} of 2")
