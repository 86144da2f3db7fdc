"""Our optimizers, each at its best learning rate, training a small language model from scratch on one thread."""

import functools
import pathlib
import statistics
import sysconfig

import torch

import surestep
from benchmarks.timing import duration, print_table, race
from benchmarks.tuning import best_rate
from surestep.cli.byte_model import as_tokens, byte_transformer, next_byte_loss, sample

STEPS, ROWS, TUNING_SEED, SEEDS = 1500, 16, 0, (1, 2, 3)
FIRST_RATE = 1e-2
EIGHT_BITS = "AdamW, 8 bits, bfloat16"
OPTIMIZERS = {
    "AdamW": lambda model, lr: surestep.AdamW(model.parameters(), lr, (0.9, 0.99), weight_decay=0.1),
    "Adan": lambda model, lr: surestep.Adan(model.parameters(), lr, weight_decay=0.02),
    "Muon": surestep.Muon,
    "SOAP": lambda model, lr: surestep.SOAP(model.parameters(), lr, weight_decay=0.1),
    EIGHT_BITS: lambda model, lr: surestep.AdamW(
        model.bfloat16().parameters(), lr, (0.9, 0.99), weight_decay=0.1, state_bits=8
    ),
}


@functools.cache
def texts():
    """Return the source of Python's top-level modules, with every 20th piece of 4 KiB held out."""
    files = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    pieces = as_tokens(b"".join(path.read_bytes() for path in files)).unfold(0, 4096, 4096)
    is_held_out = torch.arange(len(pieces)) % 20 == 0
    return pieces[~is_held_out].flatten(), pieces[is_held_out].flatten()


def loss_of(model, x, y):
    """Arithmetic is float32 for bfloat16 weights too, since few CPUs have instructions for them."""
    if next(model.parameters()).dtype == torch.float32:
        return next_byte_loss(model(x), y)
    widened = {name: param.float() for name, param in model.named_parameters()}
    return next_byte_loss(torch.func.functional_call(model, widened, x), y)


def trainer(name, lr, seed, steps):
    torch.manual_seed(seed)
    model, order = byte_transformer(), torch.Generator().manual_seed(seed)
    optimizer = OPTIMIZERS[name](model, lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / 100, 1 - done / steps))
    step = surestep.TrainStep(model, optimizer, loss_of, max_grad_norm=1.0, scheduler=schedule)
    return step, lambda: step(*sample(texts()[0], ROWS, order))


@functools.cache
def held_out_loss(name, lr, seed, steps):
    step, train = trainer(name, lr, seed, steps)
    for _ in range(steps):
        train()
    order = torch.Generator().manual_seed(0)
    return step.evaluate(sample(texts()[1], 256, order) for _ in range(16))["loss"]


def tuned_rate(name):
    return best_rate(lambda lr: held_out_loss(name, lr, TUNING_SEED, STEPS), FIRST_RATE)


def over_seeds(name, lr, steps):
    losses = [held_out_loss(name, lr, seed, steps) for seed in SEEDS]
    return f"{statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"


def rows():
    tuned = [name for name in OPTIMIZERS if name != EIGHT_BITS]
    seconds = race({name: trainer(name, FIRST_RATE, TUNING_SEED, 10**6)[1] for name in tuned}, seconds=20, cycle=10)
    best = {name: tuned_rate(name) for name in tuned}
    for name, lr in best.items():
        steps = round(STEPS * seconds["AdamW"] / seconds[name])
        yield name, lr, duration(seconds[name]), over_seeds(name, lr, STEPS), f"{over_seeds(name, lr, steps)}, {steps}"
    yield EIGHT_BITS, best["AdamW"], "", over_seeds(EIGHT_BITS, best["AdamW"], STEPS), ""


def main() -> None:
    torch.set_num_threads(1)
    header = ["Optimizer", "Best lr", "Step", f"After {STEPS} steps", "After equal time, and its steps"]
    print_table("Held-out loss in nats per byte: mean (range) over three seeds", header, rows())
