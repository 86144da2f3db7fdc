"""Arithmetic over whole lists of tensors, on the fastest backend that can take each of them."""

from surestep.kernels.backends import available_backends, backend_name, explain_choice, wide_dtype
from surestep.kernels.interface import NORM, SKIP
from surestep.kernels.rules import compute_dtype
from surestep.kernels.tensor_list import TensorList
from surestep.kernels.update import Update

__all__ = [
    "NORM",
    "SKIP",
    "TensorList",
    "Update",
    "available_backends",
    "backend_name",
    "compute_dtype",
    "explain_choice",
    "wide_dtype",
]
