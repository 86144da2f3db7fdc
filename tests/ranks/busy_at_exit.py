"""Ends while one of gloo's threads waits for the GIL, as it does by chance after a script's last step."""

import atexit
import sys
import time
import weakref

import torch
import torch.distributed as dist

import surestep

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = surestep.Adan(model.parameters())
atexit.register(lambda: print("freed" if sent() is None else "still held"))  # It runs after the later handlers.
surestep.TrainStep(model, optimizer)

tensor = torch.ones(10**6)
sent = weakref.ref(tensor)
sys.setswitchinterval(100)  # From here on, this thread keeps the GIL.
work = dist.all_reduce(tensor, async_op=True)
del tensor, work
end = time.monotonic() + 0.3
while time.monotonic() < end:
    pass
