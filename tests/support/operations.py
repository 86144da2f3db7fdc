"""Counts the torch operations that would be launches on a GPU."""

from torch.utils._python_dispatch import TorchDispatchMode

_NO_WORK = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")


class Operations(TorchDispatchMode):
    """Collects the names of operations other than views, allocations and the profiler's labels."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func.namespace != "profiler" and func.overloadpacket.__name__ not in _NO_WORK:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))
