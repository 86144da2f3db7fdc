"""The CPU backend: Numba loops over a table of raw addresses, cut into chunks that threads share."""

import platform
from collections.abc import Sequence

import numba
import numpy as np
import torch
from numba.core.registry import cpu_target
from torch import Tensor

from surestep.kernels import reference
from surestep.kernels.interface import Operands, address_array
from surestep.kernels.numba_cpu import loops
from surestep.kernels.numba_cpu.memory import TAGS
from surestep.kernels.numba_cpu.threads import run
from surestep.kernels.numba_cpu.update import loops_for
from surestep.kernels.rules import Options, Rule

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

# The chunks, and not the threads, fix the order of summation.
_CHUNK = 2**15

_CPU = torch.device("cpu")
# Allocating like a pattern is twice as fast as naming shape, dtype and device.
_VERDICT = torch.empty(4, dtype=torch.float64, device=_CPU)
_ONE_ROW = torch.empty(1, 3, dtype=torch.float64, device=_CPU)


def _converts_float16() -> bool:
    """Without these instructions LLVM calls a library function that Numba lacks, and aborts."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return platform.machine().lower() in ("arm64", "aarch64") or "+f16c" in features.split(",")


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float16 and not _converts_float16():
        return "this CPU has no instructions that convert float16"
    return None if dtype in TAGS else f"it has no kernels for {dtype}"


def load(device: torch.device, dtype: torch.dtype) -> None:
    """Leave each loop to compile on first use: Numba needs no tool outside its own wheel."""


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def assess(sums: Tensor, max_norm: float | Tensor, grad_scale: Tensor | None, found_inf: Tensor | None) -> Tensor:
    if isinstance(max_norm, Tensor):
        return reference.assess(sums, max_norm, grad_scale, found_inf)
    if grad_scale is not None:
        grad_scale = reference.moved(grad_scale, _CPU, torch.float64)
    if found_inf is not None:
        found_inf = reference.moved(found_inf, _CPU, torch.float64)
    verdict = torch.empty_like(_VERDICT)
    scale = _address(grad_scale)
    flag = _address(found_inf)
    loops.assess(sums.data_ptr(), sums.numel() // 3, max_norm, scale, flag, verdict.data_ptr())
    return verdict


class _AddressTable:
    """An array of addresses, converted again only when they change."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._filled = sizes > 0
        self._latest: tuple[list[int], np.ndarray] = ([], np.empty(0, np.int64))

    def __call__(self, operands: Operands) -> np.ndarray:
        if operands.table is not None:
            return operands.table
        addresses = operands.addresses
        latest, table = self._latest
        if addresses is not latest and addresses != latest:
            table = address_array(addresses, self._filled)
            self._latest = (addresses, table)
        operands.table = table
        return table


class NumbaKernels:
    """See `Kernels`."""

    def __init__(self, dtype: torch.dtype, sizes: Sequence[int]) -> None:
        self._tag = TAGS[dtype]
        self._dtype = dtype
        self._sums = torch.empty(len(sizes), 3, dtype=torch.float64, device=_CPU)
        self._elements = sum(sizes)
        chunks = [(i, at, min(_CHUNK, size - at)) for i, size in enumerate(sizes) for at in range(0, size, _CHUNK)]
        self._chunks = np.array(chunks, np.int64).reshape(-1, 3)
        self._values, self._params, self._state = (_AddressTable(np.array(sizes)) for _ in range(3))

    def square_sums(self, tensors: Operands, per_tensor: bool) -> Tensor:
        sums = torch.empty_like(self._sums if per_tensor else _ONE_ROW)
        addresses = self._values(tensors)
        run(loops.SQUARE_SUMS, self._elements, self._tag, self._chunks, addresses, sums.data_ptr(), per_tensor)
        return sums

    def scale_(self, tensors: Operands, verdict: Tensor) -> None:
        run(loops.SCALE, self._elements, self._tag, self._chunks, self._values(tensors), verdict.data_ptr())

    def load_rule(self, rule: Rule) -> None:
        self._loops = loops_for(rule, self._dtype)
        self._limits = rule.limits(self._dtype)

    def update_(
        self, params: Operands, grads: Operands, state: Operands, options: Options, verdict: Tensor | None
    ) -> None:
        lr, beta1, beta2, beta3, eps, weight_decay, flag = options
        lr_tensor = None
        least_eps, limit = self._limits
        if isinstance(lr, Tensor):
            lr_tensor = lr.to(_CPU, torch.float64)
            lr = 0.0
        tables = self._params(params), self._values(grads), self._state(state)
        settings = (lr, beta1, beta2, beta3, max(eps, least_eps), weight_decay, float(flag), limit)
        run(self._loops, self._elements * 4, self._chunks, *tables, settings, _address(lr_tensor), _address(verdict))


def prepare(device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> NumbaKernels:
    return NumbaKernels(dtype, sizes)
