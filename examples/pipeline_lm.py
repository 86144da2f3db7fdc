"""Fine-tune a Hugging Face causal language model that is cut into a stage per rank. No rank holds all of it.

    torchrun --nproc-per-node=2 examples/pipeline_lm.py             # distilgpt2 on Python's language reference
    torchrun --nproc-per-node=2 examples/pipeline_lm.py book.txt --model HuggingFaceTB/SmolLM2-135M-Instruct

Each paragraph is a row, and the last tenth of them is held out. The same command resumes an interrupted run.
It needs transformers: pip install transformers.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import surestep
import surestep.cli
from surestep.cli.byte_model import language_reference

HELD_OUT_ROWS = 32


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, nargs="?", help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--out", "--checkpoint", type=Path, default=Path("pipelined"), help="folder for all results")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    counts = {
        "steps": (40, "training steps"),
        "rows": (8, "paragraphs in a batch"),
        "context": (64, "most tokens in a row"),
        "micro-batches": (4, "parts that a batch is split into"),
        "save-every": (20, "steps between checkpoints"),
    }
    for name, (default, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")
    options = parser.parse_args()
    for name in counts:
        if getattr(options, name.replace("-", "_")) < (least := 2 if name == "context" else 1):
            parser.error(f"--{name} must be {least} or more")
    if "RANK" not in os.environ:
        parser.error("start this with: torchrun --nproc-per-node=2 examples/pipeline_lm.py")
    return options


def read_paragraphs(path: Path | None) -> tuple[list[str], list[str]]:
    """Return those to train on, and those held out. A text without blank lines has one on each line."""
    try:
        text = language_reference().decode() if path is None else path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path}: {error}. Give a UTF-8 text file.")
    for separator in ("\n\n", "\n"):
        if len(found := [" ".join(part.split()) for part in text.split(separator) if part.strip()]) >= 10:
            return found[: -(len(found) // 10)], found[-(len(found) // 10) :][:HELD_OUT_ROWS]
    sys.exit(f"{path} has fewer than 10 lines. Give a longer text.")


def join_ranks() -> torch.device:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    return device


def main() -> None:
    options = parse()
    training, held_out = read_paragraphs(options.text)
    device, rank = join_ranks(), dist.get_rank()
    try:
        config, tokenizer = AutoConfig.from_pretrained(options.model), AutoTokenizer.from_pretrained(options.model)
        folder = options.model
        if not Path(folder).is_dir():
            folder = snapshot_download(options.model, allow_patterns="model*.safetensors*")
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        stage = surestep.split_model(model, dist.get_world_size())[rank]
        surestep.load_weights(stage, folder, device=device)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load --model {options.model}: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    longest = min(options.context, getattr(config, "max_position_embeddings", None) or options.context)

    def tokenized(paragraphs: list[str]) -> dict[str, torch.Tensor]:
        batch = tokenizer(paragraphs, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    same_order = torch.Generator().manual_seed(0)  # All ranks must shuffle alike.
    loader = DataLoader(training, options.rows, shuffle=True, generator=same_order, collate_fn=tokenized)
    validation = DataLoader(held_out, options.rows, collate_fn=tokenized)
    step = surestep.PipelineStep(
        stage,
        surestep.AdamW(stage.parameters(), options.lr),
        precision=options.precision,
        max_grad_norm=1.0,
        micro_batches=options.micro_batches,
        log=options.out / "log.jsonl",
    )

    before = step.evaluate(validation)["loss"]
    for batch in surestep.Run(step, loader, options.out, steps=options.steps, save_every=options.save_every):
        step(**batch)
    after = step.evaluate(validation)["loss"]
    dist.destroy_process_group()

    if rank == 0:
        print(f"Loss: {before:.4f} -> {after:.4f} nats per held-out token")
        exported = options.out / "model"
        if failure := surestep.cli.main(["export", str(options.out), str(exported / "model.safetensors")]):
            sys.exit(failure)
        for part in (model.config, tokenizer):
            part.save_pretrained(exported)
        print(f"To load it: AutoModelForCausalLM.from_pretrained({str(exported)!r})")


if __name__ == "__main__":
    main()
