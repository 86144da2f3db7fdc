"""Kinds of error that are handled alike everywhere."""

import re

import torch

_OUT_OF_MEMORY = re.compile("out of memory|allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


class DamagedFile(ValueError):
    """A checkpoint that is not as it was written, so that an earlier one may take its place."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only a GPU's allocator raises a class of its own. The CPU's, cuBLAS and cuDNN raise a RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
