"""Arithmetic over whole lists of tensors, on the fastest backend that can take each of them."""

from surestep.kernels.adan_update import AdanUpdate
from surestep.kernels.backends import available_backends, backend_name, explain_choice, wide_dtype
from surestep.kernels.interface import ADAN_MASTER, ADAN_MOMENTS, NORM, SKIP, AdanOptions, compute_dtype
from surestep.kernels.tensor_list import TensorList

__all__ = [
    "ADAN_MASTER",
    "ADAN_MOMENTS",
    "NORM",
    "SKIP",
    "AdanOptions",
    "AdanUpdate",
    "TensorList",
    "available_backends",
    "backend_name",
    "compute_dtype",
    "explain_choice",
    "wide_dtype",
]
