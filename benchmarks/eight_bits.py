"""8-bit AdamW beside bitsandbytes' and torchao's, each of which is measured if it is installed and runs here."""

import importlib
import math

import torch

import surestep
from benchmarks.timing import duration, print_table, race
from benchmarks.update import SHAPES, after_torch_clip, parameters

PEERS = {"bitsandbytes": "bitsandbytes.optim", "torchao": "torchao.optim"}


def bytes_in(tensor) -> int:
    """torchao keeps its codes inside a tensor subclass."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(bytes_in(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes if torch.is_tensor(tensor) else 0


def share_of_move(kind, size: float) -> str:
    """How far bfloat16 weights of 1 go in 100 steps of lr 1e-3, on a gradient of this size, against exact AdamW."""
    (param,) = parameters([(64, 256)], torch.bfloat16)
    param.data.fill_(1)
    param.grad.fill_(size)
    optimizer = kind([param], lr=1e-3, weight_decay=0.0)
    for _ in range(100):
        optimizer.step()
    return f"{(1 - param.float().mean().item()) / 0.1:.0%}"


def rows():
    shapes = next(iter(SHAPES.values()))
    kinds = {"surestep": lambda params, **options: surestep.AdamW(params, state_bits=8, **options)}
    optimizers = {"surestep": kinds["surestep"](parameters(shapes, torch.bfloat16), max_grad_norm=1.0)}
    steps = {"surestep": optimizers["surestep"].step}
    for name, module in PEERS.items():
        try:
            kind, params = importlib.import_module(module).AdamW8bit, parameters(shapes, torch.bfloat16)
            optimizers[name] = optimizer = kind(params)
            (step := after_torch_clip(lambda _, optimizer=optimizer: optimizer)(params))()
            kinds[name], steps[name] = kind, step
        except Exception as error:
            yield name, f"did not run: {type(error).__name__}", *[""] * 4
    times, size = race(steps), sum(map(math.prod, shapes))
    for name, seconds in times.items():
        held = sum(bytes_in(value) for state in optimizers[name].state.values() for value in state.values())
        moves = (share_of_move(kinds[name], gradient) for gradient in (1.0, 1e25))
        yield name, duration(seconds), f"{seconds / times['surestep']:.1f}×", f"{4 + held / size:.2f}", *moves


def main() -> None:
    header = ["Optimizer", "Time", "Against surestep's", "Bytes per parameter", "Move", "Move at gradients of 1e25"]
    print_table("Clip + 8-bit AdamW, 33M bfloat16 parameters", header, rows())
