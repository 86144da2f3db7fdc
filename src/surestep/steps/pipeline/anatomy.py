"""Finds a language model's blocks and what comes before and after them, and shows that it can be cut between them."""

import contextlib
import copy
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.dry_run import DryRun
from surestep._torch.module_copies import children_of, own_tensors, tree_copy
from surestep.loss.labels import field, pretrained_model
from surestep.steps.pipeline.blocks import intercepted

_ROWS = 2
_TOKENS = 4


class CannotCut(Exception):
    """The message ends the sentence "The model cannot be cut: ..."."""


class Anatomy(NamedTuple):
    """Where a language model's blocks are, and which of its other pieces run before and after them."""

    path: str  # Of the list of blocks.
    # The pieces that the first stage needs, and the last. No piece is in both, and a spare one is in neither.
    before: frozenset[str]
    after: frozenset[str]
    # For each block: the length of the tuple that it returns, or None for a bare tensor.
    lengths: list[int | None]


def ancestor_paths(path: str) -> list[str]:
    """Return the paths of the modules that hold the blocks, from the root down."""
    names = path.split(".")
    return [".".join(names[:depth]) for depth in range(len(names))]


def pieces(model: nn.Module, path: str) -> dict[str, nn.Module | Tensor]:
    """Return all beside the blocks that has saved state, by path. Every stage has the rest, as rotary tables."""
    found: dict[str, nn.Module | Tensor] = {}
    for prefix in ancestor_paths(path):
        module = model.get_submodule(prefix)
        found |= {f"{prefix}.{name}": tensor for name, tensor, is_saved in own_tensors(module) if is_saved}
        found |= {f"{prefix}.{name}": child for name, child in children_of(module).items() if child.state_dict()}
    named = {name.lstrip("."): piece for name, piece in found.items()}
    return {name: piece for name, piece in named.items() if name not in (*ancestor_paths(path), path)}


def tensors_of(piece: nn.Module | Tensor) -> list[Tensor]:
    return [piece] if isinstance(piece, Tensor) else [*piece.parameters(), *piece.buffers()]


def sample_batch() -> dict[str, Tensor]:
    tokens, mask = torch.ones(2, _ROWS, _TOKENS, dtype=torch.int64).unbind()
    mask[-1, -1] = 0
    return {"input_ids": tokens.clone(), "attention_mask": mask, "labels": tokens.clone()}


@contextlib.contextmanager
def weightless(model: nn.Module) -> Iterator[tuple[nn.Module, DryRun]]:
    """Yield a copy of the model that runs on the CPU at next to no cost, wherever the weights are."""
    run = DryRun()
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        twin = tree_copy(model, run.hollow)
        configs = dict[int, Any]()
        for module in twin.modules():
            if "config" in vars(module):
                module.config = copy.deepcopy(module.config, configs)
        inner = pretrained_model(twin)
        for choose in ("set_attn_implementation", "set_experts_implementation"):  # Others may need a GPU.
            with contextlib.suppress(AttributeError, ValueError):
                getattr(inner, choose)("eager")
        try:
            with run:
                yield twin, run
        except CannotCut:
            raise
        except Exception as error:
            raise CannotCut(f"a trial on input_ids, attention_mask and labels raised {error!r}") from error


def anatomy_of(model: nn.Module) -> Anatomy:
    """Find a model's blocks and pieces by a dry run.

    Raise `CannotCut` unless the hidden state is all that passes from one block to the next.
    """
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList) and module}
    if not lists:
        raise CannotCut("it has no nn.ModuleList of blocks")
    path = max(lists, key=lambda name: sum(param.numel() for param in lists[name].parameters()))
    if patched := [name or "the model" for name, module in model.named_modules() if "forward" in vars(module)]:
        raise CannotCut(f"the forward of {patched[0]} has been replaced, as a device_map does")
    if any(getattr(model.get_submodule(name), "layerdrop", 0) for name in ancestor_paths(path)):
        raise CannotCut("it drops blocks at random. Set layerdrop=0 in its config")
    with weightless(model) as (twin, run):
        return _trace(twin.train(), path, run)


def _trace(model: nn.Module, path: str, run: DryRun) -> Anatomy:
    """Run the model, and follow what each value depends on.

    A value's sources are the paths of pieces, and k for block k and the hidden state at boundary k.
    """
    blocks = list(children_of(model.get_submodule(path)).values())
    named = pieces(model, path)
    for source, piece in (*named.items(), *enumerate(blocks)):
        for tensor in tensors_of(piece):
            run.mark(tensor, [source])
    arrived: list[frozenset[Hashable]] = []
    lengths: list[int | None] = []

    def at_boundary(number: int, hidden: Any) -> Tensor:
        if number != len(arrived) or not isinstance(hidden, Tensor):
            raise CannotCut(f"it does not hand one hidden state through {path}, once and in order")
        arrived.append(run.sources(hidden))
        return run.mark(hidden.clone(), [number])

    def call(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run.ambient = frozenset([index])
        result = blocks[index](*args, **kwargs)
        run.ambient = frozenset()
        lengths.append(None if isinstance(result, Tensor) else len(result))
        return result

    with intercepted(model, path, blocks, call, at_boundary):
        output = model(**sample_batch(), use_cache=False)
    if len(arrived) <= len(blocks):
        raise CannotCut(f"it does not run every block of {path}")
    before, *from_blocks = arrived
    after = run.sources([field(output, "loss"), field(output, "logits")] if hasattr(output, "keys") else output)
    needs = [("the first block's input", before - named.keys())]
    needs += [(f"{path}.{index}", sources - {index}) for index, sources in enumerate(from_blocks)]
    needs += [("its output", after - {len(blocks)} - (named.keys() - before))]
    for user, sources in needs:
        if sources:
            source = min(f"{path}.{each}" if isinstance(each, int) else str(each) for each in sources)
            raise CannotCut(f"{user} depends on {source} by another way than the hidden state")
    return Anatomy(path, frozenset(named.keys() & before), frozenset(named.keys() & after), lengths)
