"""Fills in the functions of `torch.cuda` that torch's CPU build lacks."""

import contextlib
import importlib.util
import itertools
import os
import sys
import types

import torch

from tests.simulator import watch
from tests.simulator.native import DEVICES, library, settings

_MEMORY = 2**33


def _index(device=None):
    if device is not None and not isinstance(device, int):
        if torch.device(device).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = torch.device(device).index
    return library.get_device() if device is None or device < 0 else device


def _exchange_device(index):
    if index < 0:
        return -1
    if index >= DEVICES:
        raise RuntimeError("CUDA error: invalid device ordinal")
    before = library.get_device()
    library.set_device(index)
    return before


def _synchronize(device=None):
    watch.note_use(_index(device), "synchronize")
    watch.note_wait("synchronize")


class Event:
    """As on a busy GPU, it is not done until the host has waited for it or for a later one."""

    numbers = itertools.count(1)
    latest_done = 0

    def __init__(self, *_, **__):
        self.number = 0

    def record(self, stream=None):
        (stream or Stream()).record_event(self)

    def wait(self, stream=None):
        pass

    def query(self):
        return self.number <= Event.latest_done

    def synchronize(self):
        Event.latest_done = max(Event.latest_done, self.number)
        watch.note_wait("event")


class Stream(contextlib.nullcontext):
    """All streams of a device are the same one."""

    cuda_stream = 0
    stream_id = 0
    device_type = "cuda"

    def __init__(self, device=None, *_, **__):
        super().__init__(self)
        self.device_index = _index(device)
        self.device = torch.device("cuda", self.device_index)

    def __eq__(self, other):
        return isinstance(other, Stream) and other.device == self.device

    def __hash__(self):
        return self.device_index

    def record_event(self, event=None):
        watch.note_use(self.device_index, "an event")
        event = event or Event()
        event.number = next(Event.numbers)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        _synchronize(self.device)


def _set_sync_debug_mode(mode):
    settings.refuses_waits = mode in ("error", 2)


def _default_generators():
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
    for generator in generators:
        library.share_default_stream(generator._cdata)
    return generators


def _properties(device=None):
    return types.SimpleNamespace(name="Simulated", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=8)


def _complete_torch_cuda():
    torch._C._cuda_getDevice = lambda: library.get_device()  # Dynamo hashes it, which ctypes does not allow.
    torch._C._cuda_setDevice = _exchange_device
    torch._C._cuda_isInBadFork = lambda: False
    torch.backends.cuda.is_built = lambda: True
    functions = {
        "_initialized": True,
        "is_available": lambda: True,
        "device_count": lambda: DEVICES,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),  # Dynamo needs two functions.
        "Stream": Stream,
        "Event": Event,
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": contextlib.nullcontext,
        "set_stream": lambda stream: None,
        "synchronize": _synchronize,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "get_sync_debug_mode": lambda: 2 * settings.refuses_waits,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda *_, **__: True,
        "get_device_properties": _properties,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
        "memory_stats_as_nested_dict": lambda device=None: {},
        "reset_peak_memory_stats": lambda device=None: None,
    }
    # These modules have their own references.
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.cuda.graphs):
        vars(module).update({name: value for name, value in functions.items() if name in vars(module)})
    torch.cuda.default_generators = _default_generators()
    # torch.compiler.reset() would load Inductor's CUDA graphs.
    trees = types.ModuleType("torch._inductor.cudagraph_trees")
    trees.reset_cudagraph_trees = lambda: None
    sys.modules[trees.__name__] = trees


def _complete_storages():
    resize = torch.UntypedStorage.resize_
    clone = torch.UntypedStorage.clone

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        library.resize_storage(storage._cdata, size)
        return storage

    def clone_(storage):
        if storage.device.type != "cuda":
            return clone(storage)
        return torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device).untyped_storage().copy_(storage)

    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage.clone = clone_
    torch.Tensor.record_stream = lambda tensor, stream: None


def _interpret_triton():
    """Triton's interpreter follows addresses in host memory, which these devices' are."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    from surestep.kernels import triton_gpu

    triton.knobs.runtime.interpret = True
    del os.environ["TRITON_INTERPRET"]  # The tests take it to mean that they are to interpret CPU tensors.
    refusal = triton_gpu.refusal
    triton_gpu.refusal = lambda device, dtype: refusal(torch.device("cpu"), dtype)


def install():
    if importlib.util.find_spec("triton"):
        _interpret_triton()
    importlib.import_module("torch._dynamo")  # As it loads, it must find no CUDA.
    _complete_torch_cuda()
    _complete_storages()
