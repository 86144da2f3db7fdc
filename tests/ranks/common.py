"""What the scenarios share."""

import collections
import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from surestep import Adan
from tests.support.cuda import seeded


@functools.cache
def mesh(*dimensions):
    """`mesh()` is all ranks in a line, and `mesh("pp", "dp")` has 2 along the first dimension."""
    shape = (2, dist.get_world_size() // 2) if dimensions else (dist.get_world_size(),)
    return init_device_mesh(torch.get_default_device().type, shape, mesh_dim_names=dimensions or ("all",))


def wrapped(model, how, line=None):
    line = line or mesh()
    if how == "ddp":
        return DistributedDataParallel(model, process_group=line.get_group())
    if how == "fsdp":
        for module in (*(m for m in list(model.children())[1:2] if list(m.parameters())), model):
            fully_shard(module, mesh=line)
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def language_model(tied=False, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Embedding(7, 5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 7)]
    if tied:
        layers[-1].weight = layers[0].weight
    return nn.Sequential(*layers).to(dtype)


def text(rows, length=4, seed=0):
    generator = seeded(seed)
    tokens, labels = torch.randint(7, (2, rows, length), generator=generator)
    return tokens, labels.masked_fill(torch.rand(rows, length, generator=generator) < 0.4, -100)


def token_loss(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"), (labels >= 0).sum()


def divided_loss(logits, labels):
    """Its gradient is NaN where nothing counts."""
    total, count = token_loss(logits, labels)
    return (total + (logits.square() * (labels >= 0)[..., None]).sum()) / count * count, count


def row_loss(logits, labels):
    return (logits - labels.clamp(min=0)[..., None]).square().mean()


def on_model(loss):
    return lambda model, x, y: loss(model(x), y)


def adan(modules):
    """A large eps keeps the update sensitive to the gradient's size."""
    return Adan(nn.ModuleList(modules).parameters(), lr=0.05, eps=0.1, weight_decay=0.01)


def assert_same_weights(modules, reference, tolerance=1e-5):
    expected = reference.state_dict()
    for module in modules:
        for name, tensor in getattr(module, "module", module).state_dict().items():
            torch.testing.assert_close(
                whole(tensor), expected[name], rtol=tolerance, atol=tolerance, msg=lambda m, name=name: f"{name}: {m}"
            )


def gathered(item):
    items = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def assert_same_report(report, expected):
    values = {key: value for key, value in report.as_dict().items() if "/" not in key}
    assert len(set(gathered(repr(values)))) == 1
    torch.testing.assert_close(
        values, {key: expected.as_dict()[key] for key in values}, rtol=1e-5, atol=1e-6, equal_nan=True
    )


def on_gpu():
    """Whether this is a launch on simulated GPUs, whose hosts read the verdict one step late."""
    return torch.get_default_device().type == "cuda"


@contextlib.contextmanager
def collectives():
    """Yield a counter, filled on exit, of the collectives that ran."""
    counts = collections.Counter()
    with torch.profiler.profile() as profile:
        yield counts
    counts.update(
        e.name for e in profile.events() if e.name.startswith("c10d::") and e.name[6:10] not in ("send", "recv")
    )
