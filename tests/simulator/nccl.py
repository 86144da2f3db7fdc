"""Stands in for NCCL: gloo, for CUDA tensors only."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map

from tests.simulator import watch
from tests.simulator.native import library

_operators = torch.library.Library("c10d", "IMPL")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_backends = []
_host_groups = {}


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        pass

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)
        _backends.append(self)  # torch holds only the C++ half of it.


def _on_host(boxed):
    """Return a group that sends CPU tensors through this group's CUDA backend."""
    group = dist.ProcessGroup.unbox(boxed)
    backend = group._get_backend(torch.device("cuda"))
    if backend not in _host_groups:
        twin = _host_groups[backend] = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        twin._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    return _host_groups[backend].boxed()


def _collective(operator):
    @torch.compiler.disable
    def run(*args, **kwargs):
        originals = {}

        def to_host(value):
            if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
                return _on_host(value)
            if not isinstance(value, torch.Tensor):
                return value
            if not value.is_cuda or value.layout != torch.strided:
                raise RuntimeError("Tensors must be CUDA and dense")
            watch.note_use(value.device.index, str(operator))
            view = torch.empty(0, dtype=value.dtype, device="cpu")
            library.show_on_host(view._cdata, value._cdata)
            originals[id(view)] = value
            return view

        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            args, kwargs = tree_map(to_host, (args, kwargs))
            results = operator.redispatch(_CPU, *args, **kwargs)  # A new call would count twice in a profile.
            return tree_map(lambda result: originals.get(id(result), result), results)

    return run


def install():
    distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d._NCCL_AVAILABLE = True
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's timer needs CUDA's events.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            if name.startswith("c10d::"):
                operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
                _operators.impl(operator, _collective(operator), "CUDA", allow_override=True)
