"""A large buffer is not copied while it stays the same, and no write to it is missed."""

import ctypes
import functools
import math

import numpy as np
import pytest
import torch
from torch import nn

from surestep import AdamW, Guard, TrainStep
from tests.support.cuda import here
from tests.support.operations import Operations

SIZE = 2**19
GOOD, BAD = torch.ones(2, 1), torch.full((2, 1), math.nan)


class WithTable(nn.Linear):
    def __init__(self, table=None):
        super().__init__(1, 1)
        self.register_buffer("table", torch.ones(SIZE) if table is None else table)
        self.write = lambda: None

    def forward(self, x):
        self.write()
        return (super().forward(x) * self.table[:2].sum()).square().mean()


def settled(model, own_loop=False):
    if own_loop:
        guard = Guard(model, AdamW(model.parameters()))
        step = lambda x: (guard.backward(model(x)), guard.step())[1]  # noqa: E731
    else:
        step = TrainStep(model, AdamW(model.parameters()))
    for _ in range(3):
        step(here(GOOD))
    return step


def ones_but(value):
    return torch.ones(SIZE).index_fill(0, torch.tensor(5), value)


def early(get, write):
    """Take hold of the memory before training, and write through that later."""
    return lambda model: functools.partial(write, get(model.table))


WRITERS = {
    "in place": lambda model: lambda value: model.table[5:6].fill_(value),
    ".data": lambda model: lambda value: model.table.data[5:6].fill_(value),
    "new .data": lambda model: lambda value: setattr(model.table, "data", ones_but(value)),
    "replaced": lambda model: lambda value: setattr(model, "table", ones_but(value)),
    "NumPy": lambda model: lambda value: model.table.numpy()[5:6].fill(value),
    "address": lambda model: lambda v: setattr(ctypes.c_float.from_address(model.table.data_ptr() + 20), "value", v),
    "earlier address": early(torch.Tensor.data_ptr, lambda at, v: ctypes.memmove(at + 20, bytes(ctypes.c_float(v)), 4)),
    "earlier view": early(lambda table: table[5:6], torch.Tensor.fill_),
    "earlier NumPy": early(lambda table: table.numpy()[5:6], np.ndarray.fill),
    "earlier DLPack": early(lambda table: torch.from_dlpack(table)[5:6], torch.Tensor.fill_),
}


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_no_write_is_missed(writer, own_loop, device):
    if device == "cuda" and "NumPy" in writer:
        pytest.skip("NumPy cannot reach a GPU's memory")
    good, bad = here((GOOD, BAD))
    model = WithTable()
    write, step = WRITERS[writer](model), settled(model, own_loop)
    for value, batch, cause, kept in [(2.0, bad, "loss", 1), (math.inf, good, "buffer", 1), (3.0, good, None, 3)]:
        model.write = lambda value=value: write(value)
        assert (step(batch).cause, model.table[5]) == (cause, kept)
        model.write = lambda: None
        step(good)
    write(4.0)  # Between steps, so that no skip may undo it.
    assert (step(bad).cause, model.table[5]) == ("loss", 4)


class LargeOperations(Operations):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = torch.utils._pytree.tree_leaves(args)
        if not func.is_view and any(torch.is_tensor(t) and t.numel() >= SIZE // 2 for t in tensors):
            self.names.append(func.__name__.split(".")[0])
        return result


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.int64])
def test_a_constant_one_is_not_copied_even_beside_a_cache(own_loop, dtype):
    model = WithTable()
    model.register_buffer("other", torch.ones(SIZE, 2, dtype=dtype)[:, 0])
    model.register_buffer("cache", torch.ones(3))
    step = settled(model, own_loop)
    for write in (lambda: None, lambda: setattr(model, "cache", torch.ones(3))):
        model.write = write
        step(GOOD)
        with LargeOperations() as operations:
            assert (step(GOOD).cause, step(BAD).cause) == (None, "loss")
        assert "equal" in operations.names
        assert not {"empty_like", "copy_", "clone", "_foreach_copy_"} & set(operations.names)


def test_it_may_grow():
    model = WithTable()
    step = settled(model)
    model.table.resize_(2 * SIZE).fill_(2)
    assert (step(GOOD).cause, step(BAD).cause, model.table.sum()) == (None, "loss", 4 * SIZE)


@pytest.mark.filterwarnings("ignore:.*not writable")
@pytest.mark.parametrize("kind", ["NumPy", "shared memory", "read-only file"])
def test_memory_that_is_not_torchs_own_stays_where_it_is(kind, tmp_path):
    np.save(tmp_path / "table.npy", np.ones(SIZE, np.float32))
    array = np.load(tmp_path / "table.npy", mmap_mode="r" if kind == "read-only file" else None)
    model = WithTable(torch.ones(SIZE).share_memory_() if kind == "shared memory" else torch.from_numpy(array))
    address, step = model.table.data_ptr(), settled(model)
    with LargeOperations() as operations:
        assert step(BAD).skipped
    assert not {"copy_", "clone", "_foreach_copy_"} & set(operations.names)
    assert model.table.data_ptr() == address


@pytest.mark.parametrize("size", [4, SIZE])
def test_kept_copies_follow_changes_between_steps(size):
    model = WithTable(torch.ones(size))
    step = settled(model)
    model.write = lambda: model.table.mul_(2)
    for change in (torch.Tensor.double, lambda t: t[: size // 2] * 3, lambda t: t + 1, lambda t: t.expand(1, -1)):
        model.table.data = change(model.table)
        before = model.table.clone()
        assert step(BAD).skipped
        torch.testing.assert_close(model.table, before, rtol=0, atol=0)
