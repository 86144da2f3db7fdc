"""Helpers for tests on a GPU, real or simulated."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests import simulator
from tests.simulator import kernels


@contextlib.contextmanager
def no_waiting():
    """Make torch raise on every operation that makes the host wait for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def keep_busy():
    """Queue about half a second of idling on the current stream, so that later work stays in flight."""
    torch.cuda._sleep(10**9)


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def here(tree):
    """Move tensors that were made on the CPU, as when a test file was imported, to the default device."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(torch.get_default_device()), tree)


def seeded(seed):
    """Return a generator for the default device. A simulated GPU's draws what the CPU's does."""
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def quick_kernels(device="cuda"):
    """On the simulated GPU, let Numba's loops stand in for Triton's interpreter."""
    if device != "cuda" or not simulator.is_installed:
        return contextlib.nullcontext()
    return kernels.in_use()


def host_waits():
    """On the simulated GPU, yield a list that collects each time that the host waits."""
    from tests.simulator import watch

    return watch.host_waits()
