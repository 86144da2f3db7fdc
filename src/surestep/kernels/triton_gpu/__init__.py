"""The GPU backend: Triton kernels over a table of raw addresses, cut into chunks that programs share.

With `TRITON_INTERPRET=1` the same kernels run on CPU tensors instead.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from surestep._torch.tensors import local_shard
from surestep.kernels import layout
from surestep.kernels.backends import capturing
from surestep.kernels.interface import Operands
from surestep.kernels.rules import ADAN, Options, Rule, compute_dtype
from surestep.kernels.triton_gpu import norm, rules, update
from surestep.kernels.triton_gpu.launch import INTERPRETED
from surestep.kernels.triton_gpu.tables import AddressTable, ChunkTable

# Elements per chunk, and per block of the norm, which an update halves. The interpreter's time goes by blocks.
_GPU_SHAPE = (2**13, 2**11)
_SHAPE = (2**15, 2**14) if INTERPRETED else _GPU_SHAPE
# Enough programs to fill any GPU, and few enough rows for one program to add. It fixes the order of summation.
_NORM_PROGRAMS = 4096

_STORED = {torch.float64: tl.float64, torch.float32: tl.float32, torch.bfloat16: tl.int16, torch.float16: tl.float16}
_ASSESS = {"BLOCK": 1024, "num_warps": 8}
_PER_TENSOR = {"BLOCK": 128, "num_warps": 4}


def _constants(dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return those of the norm and scale kernels, and an update's. Each thread gets 16 bytes or more of each tensor."""
    chunk, block = _SHAPE
    shared = {"STORED": _STORED[dtype], "CHUNK": chunk}
    streaming = {"BLOCK": block, "num_warps": 8 if dtype.itemsize == 8 else 4}
    updating = {"COMPUTED": _STORED[compute_dtype(dtype)], "BLOCK": block // 2}
    return shared | streaming, shared | updating | {"num_warps": 4 if dtype.itemsize == 2 else 8}


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in _STORED:
        return f"it has no kernels for {dtype}"
    if INTERPRETED and device.type != "cpu":
        return "with TRITON_INTERPRET=1 it takes CPU tensors only"
    if not INTERPRETED and device.type != "cuda":
        return "it takes CUDA tensors, or CPU tensors if TRITON_INTERPRET=1 is set before Triton is imported"
    return None


def load(device: torch.device, dtype: torch.dtype) -> None:
    streaming, _ = _constants(dtype)
    norm.square_sums.load(device, **streaming)
    norm.add_chunks.load(device, **_PER_TENSOR)
    norm.assess.load(device, **_ASSESS)
    norm.scale.load(device, **streaming)
    update.start.load(device, **_PER_TENSOR)
    prepare(device, dtype, [1]).load_rule(ADAN)  # One rule shows whether updates compile here.


class _Scalar:
    """A number or one-element tensor as a kernel takes it: a value, or the address and width of a float."""

    def __init__(self, number: float | Tensor | None, device: torch.device, default: float = 0.0) -> None:
        self._alive = None
        value = default
        address = 0
        width = 0
        if isinstance(number, Tensor) and (number.device == device or not number.is_cpu):
            direct = number.device == device and number.dtype in (torch.float32, torch.float64)
            if not (direct and layout.addressable(number)):
                number = torch.empty((), dtype=torch.float64, device=device).copy_(local_shard(number).reshape(()))
            self._alive = number
            address = number.data_ptr()
            width = number.itemsize
        elif isinstance(number, Tensor) and capturing(device):
            raise RuntimeError(f"A CUDA graph cannot follow a learning rate or scale on the CPU. Move it to {device}.")
        elif number is not None:
            value = float(number)
        self.arguments = (value, address, width)


def assess(sums: Tensor, max_norm: float | Tensor, grad_scale: Tensor | None, found_inf: Tensor | None) -> Tensor:
    device = sums.device
    limit = _Scalar(max_norm, device)
    scale = _Scalar(grad_scale, device, 1.0)
    flag = _Scalar(found_inf, device)
    verdict = torch.empty(4, dtype=torch.float64, device=device)
    scalars = (*limit.arguments, *scale.arguments, *flag.arguments)
    norm.assess(device, 1, sums.data_ptr(), sums.numel() // 3, verdict.data_ptr(), *scalars, **_ASSESS)
    return verdict


class TritonKernels:
    """See `Kernels`. Scratch memory is taken per call, so that streams, threads and graphs can share one object."""

    def __init__(self, device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> None:
        self._device = device
        self._count = len(sizes)
        self._dtype = dtype
        self._streaming, self._updating = _constants(dtype)
        self._chunks = ChunkTable(device, sizes, self._streaming["CHUNK"])
        self._values, self._params, self._state = (AddressTable(device, np.array(sizes)) for _ in range(3))

    def _empty(self, rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, dtype=torch.float64, device=self._device)

    def square_sums(self, tensors: Operands, per_tensor: bool) -> Tensor:
        values = self._values(tensors)
        _alive, spans, owners = self._chunks()
        chunks = self._chunks.count
        programs = max(1, chunks if per_tensor else min(chunks, _NORM_PROGRAMS))
        partial = self._empty(programs, 3)
        arguments = (spans, owners, chunks, values.data_ptr(), partial.data_ptr())
        norm.square_sums(self._device, programs, *arguments, **self._streaming)
        if not per_tensor:
            return partial
        sums = self._empty(self._count, 3)
        norm.add_chunks(self._device, self._count, spans, partial.data_ptr(), sums.data_ptr(), **_PER_TENSOR)
        return sums

    def scale_(self, tensors: Operands, verdict: Tensor) -> None:
        values = self._values(tensors)
        _alive, spans, owners = self._chunks()
        arguments = (spans, owners, values.data_ptr(), verdict.data_ptr())
        norm.scale(self._device, self._chunks.count, *arguments, **self._streaming)

    def load_rule(self, rule: Rule) -> None:
        self._rule = rule
        refinement = rule.refinement_for(self._dtype)
        self._updating |= {
            "RULE": getattr(rules, rule.name),
            "MOMENTS": len(rule.moments),
            "CODED": int(rule.is_coded),
            "REFINEMENT": 0 if refinement is None else 8 * refinement.itemsize,
            "MOVES": rule.refinement is not None,
        }
        update.update.load(self._device, **self._updating)

    def update_(
        self, params: Operands, grads: Operands, state: Operands, options: Options, verdict: Tensor | None
    ) -> None:
        tables = self._params(params), self._values(grads), self._state(state)
        params_at, grads_at, state_at = (table.data_ptr() for table in tables)
        _alive, spans, owners = self._chunks()
        lr = _Scalar(options.lr, self._device)
        per_step = self._empty(self._count, update.NUMBERS.value)
        outcome = (0 if verdict is None else verdict.data_ptr(), per_step.data_ptr())
        betas = (options.beta1, options.beta2, options.beta3)
        least_eps, limit = self._rule.limits(self._dtype)

        rows = (state_at, len(state.tensors) // self._count, self._count)
        logs = (math.log(beta) if beta else -math.inf for beta in betas)
        counting = (*lr.arguments, *logs, int(self._rule.counts_steps))
        update.start(self._device, -(-self._count // _PER_TENSOR["BLOCK"]), *rows, *outcome, *counting, **_PER_TENSOR)

        memory = (spans, owners, params_at, grads_at, state_at)
        settings = (*betas, max(options.eps, least_eps), options.weight_decay, float(options.flag), limit)
        update.update(self._device, self._chunks.count, *memory, *outcome, *settings, **self._updating)


def prepare(device: torch.device, dtype: torch.dtype, sizes: Sequence[int]) -> TritonKernels:
    return TritonKernels(device, dtype, sizes)
