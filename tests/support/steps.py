"""Small models and steps."""

import copy
import functools
import inspect

import torch
from torch import nn

import surestep
from surestep import SOAP, AdamW, Adan, Muon, TrainStep
from tests.support.cuda import seeded


def mean_output(model, x):
    return model(x).mean()


def mse(model, x, y):
    return (model(x) - y).square().mean()


def column(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)[:, None]


def one_weight(loss_fn=mean_output, *, dtype=torch.float32, make=None, schedule=None, **options):
    """Weight 1 and SGD at lr 0.1, unclipped. The optimizer is fused, so that it can skip on the device."""
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    optimizer = (make or (lambda p: torch.optim.SGD(p, lr=0.1, fused=dtype.itemsize > 2)))(model.parameters())
    options = {"scheduler": schedule and schedule(optimizer), **options}
    return model.weight, TrainStep(model, optimizer, loss_fn, **options)


def network(dropout=0.0, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 1)).to(dtype)


def batches(count, dtype=torch.float32, rows=6):
    generator = seeded(1)
    return [tuple(torch.randn(rows, n, generator=generator).to(dtype) for n in (3, 1)) for _ in range(count)]


def lasting_state(step):
    """Weights, buffers, optimizer and scheduler."""
    state = step.state_dict()
    return copy.deepcopy({key: state[key] for key in ("model", "optimizer", "scheduler")})


def optimizers():
    yield from {"Adan": Adan, "Adan unfused": functools.partial(Adan, fused=False)}.items()
    yield from {"our AdamW": AdamW, "our 8 bits": functools.partial(AdamW, state_bits=8), "our Muon": Muon}.items()
    yield "our SOAP", functools.partial(SOAP, precondition_frequency=2)
    for kind in (surestep.LBFGS, surestep.SSBroyden, torch.optim.LBFGS):
        yield f"{kind.__module__}.{kind.__name__}", functools.partial(kind, lr=0.5, max_iter=2)
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam", "LBFGS"):
            options = {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
            yield name, functools.partial(kind, **options)
            if "fused" in inspect.signature(kind).parameters:
                yield f"{name} fused", functools.partial(kind, fused=True, **options)


OPTIMIZERS = dict(optimizers())


def build(name, dtype=torch.float32, dropout=0.0, seed=0, **options):
    model = network(dropout, dtype, seed)
    optimizer = OPTIMIZERS[name]([p for p in model.parameters() if name != "Muon" or p.dim() == 2])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return TrainStep(model, optimizer, mse, scheduler=scheduler, **{"micro_batches": 2, "max_grad_norm": 1.0} | options)
