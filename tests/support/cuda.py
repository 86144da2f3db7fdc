"""Helpers for tests on a real GPU."""

import contextlib

import pytest
import torch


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
