"""The demo's text, model and loop."""

import argparse
import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn

import surestep.kernels as kernels
from surestep.cli.byte_model import CONTEXT, as_tokens, byte_transformer, language_reference, next_byte_loss, sample
from surestep.cli.errors import CommandError
from surestep.optim.adan import Adan
from surestep.steps.train_step import TrainStep

_ROWS = 16
_HELD_OUT_SHARE = 10
_SHORTEST_TEXT = _HELD_OUT_SHARE * (CONTEXT + 1)
_LONGEST_TEXT = 2**28


def _read(path: Path | None) -> bytes:
    if path is None:
        return language_reference()
    try:
        with path.open("rb") as file:
            text = file.read(_LONGEST_TEXT)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}. Give --text a file, or leave it out.") from error
    if len(text) < _SHORTEST_TEXT:
        problem = f"is too short ({len(text)} bytes)" if text else "is empty"
        raise CommandError(f"{path} {problem}. Give --text a file of at least {_SHORTEST_TEXT} bytes.")
    return text


def _loss(model: nn.Module, inputs: Tensor, targets: Tensor, corrupt: bool = False) -> Tensor:
    logits = model(inputs)
    return next_byte_loss(logits * math.nan if corrupt else logits, targets)


@contextlib.contextmanager
def _opened(log: Path) -> Iterator[IO[str]]:
    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CommandError(f"cannot write {log}: {error.strerror}. Give --log another file.") from error

    with explained():
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("a", encoding="utf-8", newline="\n")
    try:
        yield file
    finally:
        with explained():  # A row that could not be written is still in the buffer, so closing fails as well.
            file.close()


def _build_step(model: nn.Module, steps: int, log: IO[str] | None) -> TrainStep:
    optimizer = Adan(model.parameters(), lr=1e-2, weight_decay=0.02)
    warm_up_then_decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 10, 1, 3 - 3 * n / steps))
    return TrainStep(model, optimizer, _loss, scheduler=warm_up_then_decay, log=log)


def run(options: argparse.Namespace) -> int:
    if options.steps < 1:
        raise CommandError(f"--steps must be 1 or more, not {options.steps}.")
    try:
        kernels.backend_name(torch.device("cpu"), torch.float32)
    except ValueError as error:
        raise CommandError(error) from error
    tokens = as_tokens(_read(options.text))
    if options.text and options.log and options.log.exists() and options.log.samefile(options.text):
        raise CommandError(f"--log would write into the text {options.text}. Give --log another file.")
    with _opened(options.log) if options.log else contextlib.nullcontext() as log:
        _train(tokens, options, log)
    return 0


def _train(tokens: Tensor, options: argparse.Namespace, log: IO[str] | None) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    held_out_size = len(tokens) // _HELD_OUT_SHARE
    generator = torch.manual_seed(0)
    model, held_out = byte_transformer(), sample(tokens[-held_out_size:], 8 * _ROWS, generator)
    step = _build_step(model, options.steps, log)

    def held_out_loss() -> float:
        with torch.no_grad():
            return _loss(model, *held_out).item()

    size, source = sum(p.numel() for p in model.parameters()), options.text or "Python's language reference"
    print(f"Training a transformer of {size:,} parameters on {len(tokens):,} bytes of {source}.")
    first_loss, skips, start = held_out_loss(), 0, time.perf_counter()
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        task = progress.add_task("preparing kernels", total=options.steps)
        for number in range(1, options.steps + 1):
            corrupt = number == options.steps // 2 + 1
            report = step(*sample(tokens[:-held_out_size], _ROWS, generator), corrupt=corrupt)
            skips += bool(report.skipped)
            if corrupt:
                fate = "skipped" if report.skipped else "applied"
                print(f"Step {number} was corrupted with NaN on purpose, and was {fate}.")
            progress.update(task, advance=1, description=f"loss {report.loss:.3f}")
    step.check()
    last_loss = held_out_loss()
    print(f"Held-out loss: {first_loss:.3f} -> {last_loss:.3f} nats per byte ({last_loss / first_loss - 1:+.0%})")
    print(f"Skipped steps: {skips} of {options.steps}")
    print(f"Backend: {kernels.backend_name(torch.device('cpu'), torch.float32)}")
    print(f"Time: {time.perf_counter() - start:.1f} s on {torch.get_num_threads()} threads")
