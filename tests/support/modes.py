"""Modes that watch what torch is asked to do."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _DispatchReads(TorchDispatchMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero"):
            self.reads.append(str(func))
        return func(*args, **(kwargs or {}))


class _FunctionReads(TorchFunctionMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("tolist", "numpy", "cpu", "__array__"):
            self.reads.append(func.__name__)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def host_reads():
    """Yield a list that collects every read of a tensor's value."""
    reads = []
    with _DispatchReads(reads), _FunctionReads(reads):
        yield reads


class LargestAllocation(TorchDispatchMode):
    """Records the most elements in any new tensor."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        known = {t.untyped_storage().data_ptr() for t in _tensors((args, kwargs))}
        new = [t.numel() for t in _tensors(result) if t.untyped_storage().data_ptr() not in known]
        self.elements = max([self.elements, *new])
        return result
