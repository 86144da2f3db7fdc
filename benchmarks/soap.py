"""SOAP's update on one thread, against pytorch-optimizer's, as a mean over whole refresh cycles."""

import itertools

import pytorch_optimizer
import torch

import surestep
from benchmarks.timing import duration, other_work, print_table, race
from benchmarks.update import SHAPES, after_torch_clip, parameters

FREQUENCY = 10  # The default of both.
WORK = {
    "A 4×64 network": SHAPES["10 tensors, 13k parameters"],
    "4 matrices of 384×384": [(384, 384)] * 4,
    "A transformer block's 4 matrices, width 384": [(1152, 384), (384, 384), (1536, 384), (384, 1536)],
}


def peer(params):
    return pytorch_optimizer.SOAP(params, weight_decay=0.0, precondition_frequency=FREQUENCY)


BUILDERS = {
    "ours": lambda params: surestep.SOAP(params).step,
    "theirs": lambda params: peer(params).step,
    "ours, clipping": lambda params: surestep.SOAP(params, max_grad_norm=1.0).step,
    "theirs, clipping": after_torch_clip(peer),
}


def row(name, shapes, between=other_work):
    params = {label: parameters(shapes) for label in BUILDERS}
    steps = {label: build(params[label]) for label, build in BUILDERS.items()}

    def new_gradients(label):
        for param in params[label]:
            param.grad = torch.randn_like(param)
        between()

    ours, theirs, clipped, their_clipped = race(steps, before=new_gradients, cycle=FREQUENCY, min_rounds=3).values()
    return name, duration(ours), duration(theirs), f"{theirs / ours:.2f}×", f"{their_clipped / clipped:.2f}×"


def rows():
    name, shapes = next(iter(WORK.items()))
    yield row(f"{name}, with no other work between the steps", shapes, lambda: None)
    yield from itertools.starmap(row, WORK.items())


def main() -> None:
    torch.set_num_threads(1)
    header = ["Parameters", "surestep", "pytorch-optimizer", "Ratio", "Ratio with clipping"]
    print_table("SOAP's update", header, rows())
