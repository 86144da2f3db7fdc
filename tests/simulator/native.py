"""Loads the compiled half of the simulated GPU. This must come before the first `import torch`."""

import ctypes
import sys

from tests.simulator import build

DEVICES = 4
OnWait = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
OnTrespass = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)


class Settings(ctypes.Structure):
    """As in `device.h`."""

    _fields_ = (
        ("on_wait", OnWait),
        ("on_trespass", OnTrespass),
        ("own_device", ctypes.c_int),
        ("refuses_waits", ctypes.c_bool),
        ("refuses_float64", ctypes.c_bool),
    )


if "torch" in sys.modules:
    raise ImportError(
        "The simulated GPU must be loaded before torch, which looks for CUDA only once. Mark the test `simulated`, or "
        "call tests.simulator.install() first."
    )

library = ctypes.PyDLL(str(build.library()), ctypes.RTLD_GLOBAL)
library.get_settings.restype = ctypes.POINTER(Settings)
library.share_default_stream.argtypes = [ctypes.c_void_p]
library.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
library.show_on_host.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
settings = library.get_settings().contents
