"""Fine-tune a Hugging Face causal language model on a text file. The file's last tenth is held out.

    python examples/finetune_lm.py book.txt                 # distilgpt2 with AdamW; run it again to resume
    python examples/finetune_lm.py book.txt --model openai-community/gpt2 --precision bf16 --micro-batches 2
    python examples/finetune_lm.py book.txt --search        # Adan against AdamW, each at its best learning rate

The held-out loss is taken as the run goes, and the best checkpoint is kept:

    surestep export finetuned/best finetuned/model/model.safetensors

It needs transformers: pip install transformers.
"""

import argparse
import functools
import math
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from surestep import AdamW, Adan, DivergenceError, Run, TrainStep

OPTIMIZERS = {"adan": Adan, "adamw": AdamW}
DEFAULT_RATES = {"adan": 4e-4, "adamw": 2e-4}
MOST_RATES = 8
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
SETTINGS = ("model", "optimizer", "rows", "context", "held_out_rows")


def read_windows(options: argparse.Namespace, tokenizer: Callable) -> tuple[Tensor, Tensor]:
    """Cut the text into rows of tokens, and return those to train on and those held out."""
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {options.text}: {error}. Give a UTF-8 text file.")
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(tokens) < 10 * options.context:
        sys.exit(f"{options.text} has {len(tokens)} tokens, but needs {10 * options.context}. Lower --context.")
    windows = tokens.unfold(0, options.context, options.context)
    training, held_out = windows.tensor_split([-(len(windows) // 10)])
    return training, held_out[:: math.ceil(len(held_out) / options.held_out_rows)]


class Settings(dict):
    """A run may resume with another rate or length, but not with another model or text."""

    state_dict = dict.copy

    def load_state_dict(self, saved: dict) -> None:
        if changed := [name for name in self if saved[name] != self[name]]:
            raise ValueError(f"It had another {' and '.join(changed)}.")


def held_out_loss(model: nn.Module, windows: Tensor, rows: int) -> float:
    return evaluated(TrainStep(model, torch.optim.SGD(model.parameters())), windows, rows)


def evaluated(step: TrainStep, windows: Tensor, rows: int) -> float:
    return step.evaluate({"input_ids": part, "labels": part} for part in windows.to(DEVICE).split(rows))["loss"]


def load_model(options: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    try:
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(DEVICE).train()
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load --model {options.model} as a causal language model: {str(error).splitlines()[0]}")


def train(model: nn.Module, windows: Tensor, held_out: Tensor, options: argparse.Namespace, folder: Path) -> Run:
    optimizer = OPTIMIZERS[options.optimizer](model.parameters(), lr=options.lr, weight_decay=0.01)
    warm_up = math.ceil(options.steps / 10)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / warm_up, (options.steps - n) / (options.steps - warm_up + 1))
    )
    split = {"precision": options.precision, "micro_batches": options.micro_batches}
    step = TrainStep(model, optimizer, max_grad_norm=1.0, scheduler=scheduler, log=folder / "log.jsonl", **split)
    settings = Settings({name: getattr(options, name) for name in SETTINGS}, text=zlib.crc32(windows.numpy()))
    loader = torch.utils.data.DataLoader(windows.to(DEVICE), options.rows, shuffle=True)
    run = Run(
        step,
        loader,
        folder,
        steps=options.steps,
        save_every=options.save_every,
        stateful={"settings": settings},
        validate=None if options.search else lambda: evaluated(step, held_out, options.rows),
        validate_every=None if options.search else options.validate_every,
        patience=None if options.search else options.patience,
    )
    for rows in run:
        step(input_ids=rows, labels=rows)
    return run


def search(loss_at: Callable[[float], float], start: float) -> dict[float, float]:
    """Halve and double the rate until the best one has a worse one on each side."""
    losses = {rate: loss_at(rate) for rate in (start / 2, start, start * 2)}
    while (best := min(losses, key=losses.get)) in (min(losses), max(losses)) and len(losses) < MOST_RATES:
        rate = best / 2 if best == min(losses) else best * 2
        losses[rate] = loss_at(rate)
    return losses


def compare(training: Tensor, held_out: Tensor, options: argparse.Namespace) -> None:
    def loss_at(name: str, rate: float) -> float:
        model = load_model(options)
        try:
            with tempfile.TemporaryDirectory() as folder:
                trial = argparse.Namespace(**vars(options) | {"optimizer": name, "lr": rate})
                train(model, training, held_out, trial, Path(folder))
            loss = held_out_loss(model, held_out, options.rows)
        except DivergenceError:
            loss = math.inf
        print(f"{name} at lr {rate:g}: {loss:.4f}", flush=True)
        return loss if math.isfinite(loss) else math.inf

    for name, start in DEFAULT_RATES.items():
        losses = search(functools.partial(loss_at, name), options.lr or start)
        best = min(losses, key=losses.get)
        edge = "" if min(losses) < best < max(losses) else ", the end of the searched range"
        print(f"Best for {name}: {losses[best]:.4f} at lr {best:g}{edge}", flush=True)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="folder for the log, checkpoints and model")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--lr", type=float, help="the peak learning rate")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--search", action="store_true", help="find each optimizer's best rate, and save nothing")
    counts = {
        "steps": (40, "training steps"),
        "rows": (2, "rows in a batch"),
        "context": (64, "tokens in a row"),
        "micro-batches": (1, "parts that a batch is split into"),
        "save-every": (20, "steps between checkpoints"),
        "validate-every": (10, "steps between validations"),
        "patience": (5, "validations without a new best that end the run"),
        "held-out-rows": (48, "most rows to evaluate on"),
    }
    for name, (default, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    options = parser.parse_args(arguments)
    for name in counts:
        if getattr(options, name.replace("-", "_")) < (least := 2 if name == "context" else 1):
            parser.error(f"--{name} must be {least} or more")
    if options.lr is not None and not 0 < options.lr < math.inf:
        parser.error("--lr must be a positive number")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    try:
        config, tokenizer = AutoConfig.from_pretrained(options.model), AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load --model {options.model}: {error}")
    if options.context > (longest := getattr(config, "max_position_embeddings", None) or math.inf):
        sys.exit(f"{options.model} takes at most {longest} tokens. Lower --context.")
    training, held_out = read_windows(options, tokenizer)
    model = load_model(options)
    print(f"Held-out loss before: {held_out_loss(model, held_out, options.rows):.4f} nats per token", flush=True)
    if options.search:
        del model
        compare(training, held_out, options)
        return
    options.lr = options.lr or DEFAULT_RATES[options.optimizer]
    try:
        (options.out / "model").mkdir(parents=True, exist_ok=True)  # save_pretrained would only log its refusal.
        run = train(model, training, held_out, options, options.out)
        for part in (model, tokenizer):
            part.save_pretrained(options.out / "model")
    except DivergenceError as error:
        sys.exit(f"{error}\nStart afresh with a lower --lr and another --out.")
    except ValueError as error:
        sys.exit(f"Cannot resume from {options.out}: {error} To start afresh, give another --out.")
    except OSError as error:
        sys.exit(f"Cannot write to {options.out}: {error}. Give another --out.")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from here.")
    print(f"Held-out loss after: {held_out_loss(model, held_out, options.rows):.4f} nats per token")
    if run.best is not None:
        print(f"The best was {run.best[1]:.4f}, at step {run.best[0]}. Its checkpoint is {options.out / 'best'}.")
    print(f"The last model is in {options.out / 'model'}. To see the run: surestep report {options.out / 'log.jsonl'}")


if __name__ == "__main__":
    main()
