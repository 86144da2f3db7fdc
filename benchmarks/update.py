"""Clipping and the fused updates on the CPU, against the fastest peers."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from unittest import mock

import pytorch_optimizer
import torch

import surestep
from benchmarks.peers import timm_adan
from benchmarks.timing import duration, print_table, race

_BLOCK = [(1536, 512), (1536,), (512, 512), (512,), (2048, 512), (2048,), (512, 2048), (512,), *[(512,)] * 4]
SHAPES = {
    "transformer, 33M in 97 tensors": [(15360, 512), *_BLOCK * 8],
    "600 tensors, 32×32 and 32": [(32, 32), (32,)] * 300,
    "10 tensors, 13k parameters": [(64, 2), (64,), *[(64, 64), (64,)] * 3, (1, 64), (1,)],
}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def parameters(shapes, dtype=torch.float32):
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def ours(params) -> Callable[[], object]:
    return surestep.Adan(params, weight_decay=0.01, max_grad_norm=1.0).step


def after_torch_clip(make_optimizer):
    def build(params):
        optimizer = make_optimizer(params)
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())

    return build


ADANS = {
    "timm, foreach": after_torch_clip(lambda params: timm_adan()(params, weight_decay=0.01, foreach=True)),
    "timm, single": after_torch_clip(lambda params: timm_adan()(params, weight_decay=0.01, foreach=False)),
    "pytorch-optimizer": after_torch_clip(lambda params: pytorch_optimizer.Adan(params, weight_decay=0.01)),
}
ADAMW = after_torch_clip(lambda params: torch.optim.AdamW(params, fused=True))


def adamw(params, bits=32):
    return surestep.AdamW(params, max_grad_norm=1.0, state_bits=bits).step


def adan_rows():
    for dtype, (name, shapes) in itertools.product(DTYPES, SHAPES.items()):
        times = race(
            {label: build(parameters(shapes, DTYPES[dtype])) for label, build in {"ours": ours, **ADANS}.items()}
        )
        peer = min(ADANS, key=times.get)
        yield name, dtype, duration(times["ours"]), f"{times[peer] / times['ours']:.1f}× ({peer})"


def adamw_rows():
    for dtype, (name, shapes) in itertools.product(DTYPES, SHAPES.items()):
        builders = {"torch": ADAMW, "32": adamw, "8": functools.partial(adamw, bits=8)}
        theirs, *times = race(
            {label: build(parameters(shapes, DTYPES[dtype])) for label, build in builders.items()}
        ).values()
        yield name, dtype, duration(theirs), *(f"{theirs / seconds:.2f}×" for seconds in times)


def in_float32(step):
    """torch's Muon always iterates in bfloat16, which a CPU without such instructions emulates slowly."""

    def widened():
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            step()

    return widened


def muon_rows():
    for width, blocks in ((64, 12), (384, 4)):
        shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * blocks
        ours, theirs, widened = (
            kind(parameters(shapes), adjust_lr_fn="original").step for kind in (surestep.Muon, *[torch.optim.Muon] * 2)
        )
        ours, *peers = race({"ours": ours, "theirs": theirs, "widened": in_float32(widened)}, min_rounds=3).values()
        yield f"{len(shapes)} of width {width}", duration(ours), *(f"{seconds / ours:.1f}×" for seconds in peers)


def clip_rows():
    def always_active(clip, params):
        # Each limit is a little below the one before, so every call has to scale.
        limits = (0.9999**call for call in itertools.count())
        return lambda: clip(params, next(limits))

    for name, shapes in SHAPES.items():
        clips = {"ours": surestep.clip_grad_norm_, "torch": torch.nn.utils.clip_grad_norm_}
        times = race({label: always_active(clip, parameters(shapes)) for label, clip in clips.items()}, seconds=2)
        yield name, duration(times["ours"]), f"{times['torch'] / times['ours']:.1f}×"


def scaling_rows():
    counts = (600, 6000, 60_000)
    times = race({str(count): ours(parameters([(32, 32), (32,)] * (count // 2))) for count in counts}, seconds=2)
    for count, seconds in times.items():
        yield count, duration(seconds), f"{seconds / int(count) * 1e6:.2f} µs"


def in_new_process(function: str, *arguments: str, **variables: str) -> str:
    code = f"from benchmarks.update import {function}; {function}(*{arguments!r})"
    run = subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, check=True)
    return run.stdout.decode().strip()


WEIGHED = {
    "Adan": ours,
    "AdamW": adamw,
    "8-bit AdamW": functools.partial(adamw, bits=8),
    **ADANS,
    "torch's AdamW": ADAMW,
}


def print_peak_extra_memory(label: str) -> None:
    def kibibytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field))

    step = WEIGHED[label](parameters(next(iter(SHAPES.values()))))
    step()
    with open("/proc/self/clear_refs", "w") as control:
        control.write("5")  # Resets the peak.
    resting = kibibytes("VmRSS")
    step()
    print(f"{(kibibytes('VmHWM') - resting) / 1024:.1f} MiB")


def print_first_use() -> None:
    import time

    params = parameters([(1024, 1024)])
    step = ours(params)
    start = time.perf_counter()
    surestep.clip_grad_norm_(params, 1.0)
    step()
    print(duration(time.perf_counter() - start))


def main() -> None:
    print_table("Clip + AdamW", ["Parameters", "dtype", "torch, fused", "32 bits", "8 bits"], adamw_rows())
    print_table("Clip + Adan", ["Parameters", "dtype", "surestep", "Against the fastest Adan"], adan_rows())
    print_table("Muon", ["Transformer matrices", "surestep", "Against torch", "Against torch in float32"], muon_rows())
    print_table("Clipping alone, active", ["Parameters", "surestep", "Against torch"], clip_rows())
    print_table("Growth with the tensor count", ["Tensors", "Clip + Adan", "Per tensor"], scaling_rows())
    if sys.platform == "linux":
        # A fixed threshold makes glibc return freed blocks, so that earlier temporaries cannot hide later ones.
        rows = (
            (label, in_new_process("print_peak_extra_memory", label, MALLOC_MMAP_THRESHOLD_="65536"))
            for label in WEIGHED
        )
        print_table("Peak memory beyond weights, gradients and state, 33M parameters", ["Optimizer", "Extra"], rows)
    with tempfile.TemporaryDirectory() as cache:
        rows = ((label, in_new_process("print_first_use", NUMBA_CACHE_DIR=cache)) for label in ("empty", "filled"))
        print_table("First clip and update in a process, with Numba's import", ["Kernel cache", "Time"], rows)
