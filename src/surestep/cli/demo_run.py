"""The demo's text, model and loop."""

import argparse
import contextlib
import math
import os
import shutil
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import surestep.kernels as kernels
from surestep.cli.byte_model import CONTEXT, as_tokens, byte_transformer, language_reference, next_byte_loss, sample
from surestep.cli.errors import CommandError, require_writable_log
from surestep.optim.adamw import AdamW
from surestep.run.run import Run
from surestep.runtime.findings import TrainingWarning
from surestep.steps.train_step import TrainStep

_ROWS = 16
_HELD_OUT_SHARE = 10
_SAVE_EVERY = 10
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


def _build_step(model: nn.Module, steps: int, log: Path | None) -> TrainStep:
    optimizer = AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.99))
    warm_up_then_decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 10, 1, 3 - 3 * n / steps))
    return TrainStep(model, optimizer, _loss, max_grad_norm=1.0, scheduler=warm_up_then_decay, log=log, rollback=True)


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
    if options.log:
        require_writable_log(options.log)
    with _folder(tokens, options) as folder:
        try:
            _train(tokens, options, folder)
        except (RuntimeError, ValueError) as error:  # The folder is in use, or holds another run.
            raise CommandError(error) from error
    return 0


@contextlib.contextmanager
def _folder(tokens: Tensor, options: argparse.Namespace) -> Iterator[Path]:
    """The default one stays only while the demo is unfinished."""
    if options.out is not None:
        yield options.out
        return
    home = Path("." if os.access(".", os.W_OK) else tempfile.gettempdir(), ".surestep-demo")
    folder = home / f"{zlib.crc32(tokens.numpy().data):08x}-{options.steps}"
    yield folder
    shutil.rmtree(folder)
    with contextlib.suppress(OSError):
        home.rmdir()


def _train(tokens: Tensor, options: argparse.Namespace, folder: Path) -> None:
    held_out_size = len(tokens) // _HELD_OUT_SHARE
    generator = torch.manual_seed(0)
    model = byte_transformer()
    held_out = sample(tokens[-held_out_size:], 8 * _ROWS, generator)
    step = _build_step(model, options.steps, options.log)

    def held_out_loss() -> float:
        with torch.no_grad():
            return _loss(model, *held_out).item()

    size = sum(p.numel() for p in model.parameters())
    source = options.text or "Python's language reference"
    print(f"Training a transformer of {size:,} parameters on {len(tokens):,} bytes of {source}.")
    first_loss = held_out_loss()
    start = time.perf_counter()
    batches = iter(lambda: sample(tokens[:-held_out_size], _ROWS, generator), None)
    with warnings.catch_warnings():
        warnings.simplefilter("always", TrainingWarning)
        warnings.showwarning = lambda message, *_, **__: print(message)
        for batch in Run(step, batches, folder, steps=options.steps, save_every=_SAVE_EVERY):
            number = step.steps + 1
            corrupt = number == options.steps // 2 + 1
            report = step(*batch, corrupt=corrupt)
            if corrupt:
                fate = "skipped" if report.skipped else "applied"
                print(f"Step {number} was corrupted with NaN on purpose, and was {fate}.")
            if number == 4 * options.steps // 5 + 1 < options.steps:
                print(f"Step {number} is followed by a wild update on purpose.")
                for param in model.parameters():
                    param.detach().add_(torch.randn_like(param))
    last_loss = held_out_loss()
    print(f"Held-out loss: {first_loss:.3f} -> {last_loss:.3f} nats per byte ({last_loss / first_loss - 1:+.0%})")
    print(f"Skipped steps: {step.state_dict()['counters']['skips']} of {options.steps}")
    print(f"Backend: {kernels.backend_name(torch.device('cpu'), torch.float32)}")
    print(f"Time: {time.perf_counter() - start:.1f} s on {torch.get_num_threads()} threads")
