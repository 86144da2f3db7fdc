"""From a checkpoint to tensors that `load_state_dict` takes."""

import argparse
import os
import sys
import warnings
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from surestep.checkpoint import location
from surestep.checkpoint.matching import State, unless_malformed
from surestep.checkpoint.names import OUTSIDE
from surestep.cli.errors import CommandError
from surestep.distributed.ranks import ALONE
from surestep.runtime.text import listing, printable

_PLAIN = (Tensor, torch.nn.Parameter)
_FREE_BYTES = 2**30
_MOST_COPIES = 64  # A tied weight is written under each of its names.


def _checked_tensors(state: State, key: str) -> State:
    """Sparse, expanded and tied tensors are written out whole, which a small file could make endless."""
    found = state.get(key)
    if not (isinstance(found, dict) and all(isinstance(name, str) for name in found)):
        raise CommandError(f"the checkpoint's {key} is missing or malformed. Give what step.save or a Run wrote.")
    tensors = [value for value in found.values() if isinstance(value, Tensor)]
    if not tensors:
        raise CommandError(f"the checkpoint's {key} is missing or malformed: it holds no tensor.")
    if any(tensor.is_meta or tensor.is_nested for tensor in tensors):
        raise CommandError(f"the checkpoint's {key} has meta or nested tensors, which safetensors cannot hold.")
    storages = [
        tensor.untyped_storage() for tensor in tensors if type(tensor) in _PLAIN and tensor.layout == torch.strided
    ]
    stored = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    stored += sum(tensor.nbytes for tensor in tensors if type(tensor) not in _PLAIN)
    if (size := sum(tensor.numel() * tensor.itemsize for tensor in tensors)) > _FREE_BYTES + _MOST_COPIES * stored:
        raise CommandError(
            f"the checkpoint stores {stored / 1e9:,.1f} GB, but its {key} would take {size / 1e9:,.1f} GB. Load it "
            "with step.load, and write the tensors that you need yourself."
        )
    return found


def _averaged(weights: dict[str, Tensor], state: State) -> dict[str, Tensor]:
    """A tied weight has one average, under its first name."""
    if "average" not in state:
        raise CommandError("the checkpoint has no average of the weights. Leave out --average, or train with ema=.")
    averages = _checked_tensors(state, "average")
    tied = state.get("tied", {})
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
        raise CommandError(f"cannot write {path}: {error}") from error
    finally:
        if partial.is_file():
            partial.unlink()
    print(f"Wrote {len(tensors):,} tensors to {printable(str(path))}.")


def run(options: argparse.Namespace) -> int:
    output = options.output.expanduser()
    if output.suffix != ".safetensors" or location.resolved(output) == location.resolved(options.checkpoint):
        raise CommandError(f"cannot export to {output}. Give a new name that ends in .safetensors.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            state, path, _ = location.load(options.checkpoint, None, ALONE, only_weights=True)
        saved = _checked_tensors(state, "model")
        with unless_malformed():
            is_best = path == location.resolved(options.checkpoint) and state.get("is_validated_as_average") is True
            takes_average = is_best if options.average is None else options.average
            weights = {name: value.detach().to_dense() for name, value in saved.items() if isinstance(value, Tensor)}
            weights = _averaged(weights, state) if takes_average else weights
            step = int(state["counters"]["steps"])
            frozen = len(state.get("frozen", ()))
    except ValueError as error:
        raise CommandError(error) from error
    reason = ", with which it was validated" if is_best and takes_average else ""
    print(f"Exporting the {'average' if takes_average else 'weights'} of step {step}{reason}.")
    _write({name: tensor for name, tensor in weights.items() if OUTSIDE not in name}, output)
    if outside := {name: tensor for name, tensor in weights.items() if OUTSIDE in name}:
        print("The optimizer trained tensors beside the model.", end=" ")
        _write(outside, output.with_suffix(".outside.safetensors"))
    if others := sorted(saved.keys() - weights.keys()):
        print(f"These are no tensors, so load with strict=False: {listing(others)}.")
    if frozen:
        print(f"The checkpoint left out {frozen:,} frozen tensors. Load onto them with strict=False.")
    return 0
