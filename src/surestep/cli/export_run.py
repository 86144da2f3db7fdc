"""From a checkpoint to tensors that `load_state_dict` takes."""

import argparse
import os
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from surestep.checkpoint import location
from surestep.checkpoint.matching import State
from surestep.checkpoint.names import OUTSIDE
from surestep.cli.errors import CommandError
from surestep.distributed.ranks import ALONE
from surestep.runtime.text import listing, printable


def _averaged(weights: dict[str, Tensor], state: State) -> dict[str, Tensor]:
    """A tied weight has one average, under its first name."""
    if "average" not in state:
        raise CommandError("the checkpoint has no average of the weights. Leave out --average, or train with ema=.")
    averages, tied = state["average"], state.get("tied", {})
    return {name: averages.get(tied.get(name, name), weight).to(weight.dtype) for name, weight in weights.items()}


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # safetensors takes no shared memory, and a strict load wants a tied weight under each of its names.
        own = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        partial.touch()
        mode = (path if path.is_file() else partial).stat().st_mode  # safetensors would make it private.
        save_file(own, partial, {"format": "pt"})
        partial.chmod(mode)
        os.replace(partial, path)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise CommandError(f"cannot write {path}: {printable(str(error))}") from error
    finally:
        if partial.is_file():
            partial.unlink()
    print(f"Wrote {len(tensors):,} tensors to {printable(str(path))}.")


def run(options: argparse.Namespace) -> int:
    output = options.output.expanduser()
    if output.suffix != ".safetensors" or location.resolved(output) == location.resolved(options.checkpoint):
        raise CommandError(f"cannot export to {output}. Give a new name that ends in .safetensors.")
    try:
        state = location.load(options.checkpoint, None, ALONE, only_weights=True)
        saved = state["model"]
    except KeyError:
        raise CommandError(f"{options.checkpoint} holds no model. Give what step.save or a Run wrote.") from None
    except ValueError as error:
        raise CommandError(printable(str(error))) from error
    weights = {name: value.detach().to_dense() for name, value in saved.items() if isinstance(value, Tensor)}
    weights = _averaged(weights, state) if options.average else weights
    _write({name: tensor for name, tensor in weights.items() if OUTSIDE not in name}, output)
    if outside := {name: tensor for name, tensor in weights.items() if OUTSIDE in name}:
        print("The optimizer trained tensors beside the model.", end=" ")
        _write(outside, output.with_suffix(".outside.safetensors"))
    if others := sorted(saved.keys() - weights.keys()):
        print(f"These are no tensors, so load with strict=False: {listing(others)}.")
    if state.get("frozen"):
        print(f"The checkpoint left out {len(state['frozen']):,} frozen tensors. Load onto them with strict=False.")
    return 0
