"""A plain PyTorch script that runs without an error, and has two mistakes. Try `surestep watch` on it."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(512, 8)
labels = (x[:, :3].sum(1) > 0).long()
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2), nn.Softmax(1))
optimizer = torch.optim.Adam(model.parameters())

for _ in range(100):
    rows = torch.randint(512, (64,))
    loss = nn.functional.cross_entropy(model(x[rows]), labels[rows])
    loss.backward()
    optimizer.step()
