"""Cuts a model into stages."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeGuard

from torch import Tensor, nn

from surestep._torch.fsdp import is_fsdp
from surestep._torch.module_copies import children_of
from surestep.distributed.ties import TIES
from surestep.loss.labels import pretrained_model
from surestep.optim.roles import ENDS_MODEL, ends_of, roles_in
from surestep.runtime.arguments import whole_number
from surestep.runtime.wrappers import unwrapped
from surestep.steps.pipeline.anatomy import Anatomy, CannotCut, anatomy_of, pieces, sample_batch, weightless
from surestep.steps.pipeline.model_stage import ModelStage, refuse_outputs_of_all_blocks

# On a stage: for each name in the whole model's state, all the names of that tensor.
WHOLE_NAMES = "_surestep_whole_names"
# On a stage: its number, how many there are, and the ids and shapes of the whole model's parameters.
PLACE = "_surestep_place"
# A table is only looked up, but its gradient and its update cost as much as a matrix's.
_COST_OF_A_TABLE = 0.25
_BY_HAND = """Build the stages by hand. Each gets what the one before returned, and the batch's keywords that it names:

    class First(nn.Module):
        def forward(self, input_ids, attention_mask):
            return self.blocks(self.embed(input_ids), attention_mask)  # A tensor, or a tuple of them.

    class Last(nn.Module):
        def forward(self, hidden, attention_mask, labels):
            logits = self.head(self.blocks(hidden, attention_mask))
            return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    stage = [First, Last][rank]()
    step = PipelineStep(stage, optimizer, tied=[("embed.weight", "head.weight")])"""


def split_model(model: nn.Module, stages: int) -> list[nn.Module]:
    """Cut a Hugging Face causal language model or an `nn.Sequential` into stages of balanced cost, for `PipelineStep`.

    The stages share their weights with `model` and keep its parameter names. Tied weights are marked, so that the step
    keeps them tied. Rank r of n takes `[r::n]` of the result. The model may be on the meta device: see `load_weights`.

    Args:
        model: The whole model, not yet wrapped in DDP, FSDP2 or `torch.compile`.
        stages: How many stages to make, over all ranks.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        >>> [list(stage.state_dict()) for stage in split_model(model, 2)]
        [['0.weight', '0.bias'], ['2.weight', '2.bias']]
    """
    stages = whole_number("stages", stages)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {model!r}.")
    if unwrapped(model) is not model or any(map(is_fsdp, model.modules())):
        raise TypeError("Cut the model first, and then wrap its stages in DDP, FSDP2 or torch.compile.")
    if _is_sequential(model):
        return list(split_sequential(model, stages))
    refusal = f"This {type(model).__name__} cannot be cut"
    if pretrained_model(model) is None:
        raise TypeError(f"{refusal}: it is no Hugging Face language model, nor a plain nn.Sequential. {_BY_HAND}")
    try:
        refuse_outputs_of_all_blocks(model, {})
    except ValueError as error:
        raise ValueError(f"{refusal}: {error} Or: {_BY_HAND}") from None
    try:
        return _split_language_model(model, stages)
    except CannotCut as error:
        raise ValueError(f"{refusal}: {error}. {_BY_HAND}") from error.__cause__


def _split_language_model(model: nn.Module, stages: int) -> list[nn.Module]:
    anatomy = anatomy_of(model)
    named = pieces(model, anatomy.path)
    blocks = list(children_of(model.get_submodule(anatomy.path)).values())
    first, last = (sum(_cost(named[path]) for path in end) for end in (anatomy.before, anatomy.after))
    if stages > len(blocks) + 2:
        raise ValueError(
            f"Cannot cut {len(blocks)} blocks, embeddings and a head into {stages} stages. Use fewer stages."
        )
    cuts = [edge - 1 for edge in _balanced_edges([first, *map(_cost, blocks), last], stages)[1:-1]]
    with weightless(model) as (twin, _):
        handed = ()
        for stage in _stages_at(twin.eval(), anatomy, cuts):
            handed = (stage(*handed, **sample_batch()),)  # type: ignore[assignment]
    result = _stages_at(model, anatomy, cuts)
    _mark(result, model)
    return result


def _stages_at(model: nn.Module, anatomy: Anatomy, cuts: list[int]) -> list[nn.Module]:
    return [ModelStage(model, anatomy, start, stop) for start, stop in itertools.pairwise([None, *cuts, None])]


def _cost(piece: nn.Module | Tensor) -> int:
    if isinstance(piece, Tensor):
        return piece.numel()
    tables = {id(module.weight) for module in piece.modules() if isinstance(module, nn.Embedding)}
    return round(sum(param.numel() * (_COST_OF_A_TABLE if id(param) in tables else 1) for param in piece.parameters()))


def _is_sequential(model: object) -> TypeGuard[nn.Sequential]:
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


def split_sequential(model: nn.Sequential, stages: int) -> list[nn.Sequential]:
    """Cut a model into `stages` runs of layers with about equally many parameters, for `PipelineStep`.

    The stages share their layers with `model` and keep its parameter names. Weights that are tied across stages are
    marked, so that the step keeps them tied. Rank r of n takes `[r::n]` of the result.

    Args:
        model: An `nn.Sequential` without a `forward` of its own.
        stages: How many stages to make, over all ranks. At most one for each layer.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        >>> [list(stage.state_dict()) for stage in split_sequential(model, 2)]
        [['0.weight', '0.bias'], ['2.weight', '2.bias']]
    """
    if not _is_sequential(model):
        raise TypeError(f"This cuts only an nn.Sequential, not a {type(model).__name__}. Try split_model.")
    layers = [(name, layer) for name, layer in model.named_modules(remove_duplicate=False) if name and "." not in name]
    if whole_number("stages", stages) > len(layers):
        raise ValueError(f"Cannot cut {len(layers)} layers into {stages} stages. Use fewer stages.")
    edges = _balanced_edges([sum(param.numel() for param in layer.parameters()) for _, layer in layers], stages)
    result = [nn.Sequential(collections.OrderedDict(layers[start:stop])) for start, stop in itertools.pairwise(edges)]
    for stage in result:
        stage.training = model.training
    _mark(result, model)
    return result


def names_of_each(model: nn.Module) -> dict[str, list[str]]:
    """Return for each name in the model's state all the names of that tensor."""
    state = model.state_dict(keep_vars=True)
    by_id = collections.defaultdict(list)
    for name, value in state.items():
        by_id[id(value)].append(name)
    return {name: by_id[id(value)] for name, value in state.items()}


def fingerprints(params: Iterable[Tensor]) -> set[tuple[int, ...]]:
    """Identify parameters without keeping them alive. The shape tells apart a later tensor with the same id."""
    return {(id(param), *param.shape) for param in params}


def _mark(stages: Sequence[nn.Module], model: nn.Module) -> None:
    """Tell the stages what only the whole model shows."""
    first_names = {id(param): name for name, param in model.named_parameters()}
    whole_names = names_of_each(model)
    holders = collections.Counter(id(param) for stage in stages for param in stage.parameters())
    ends = ends_of([roles_in(stage).outline for stage in stages])
    everywhere = fingerprints(model.parameters())
    for number, (stage, is_end) in enumerate(zip(stages, ends, strict=True)):
        setattr(stage, ENDS_MODEL, is_end)
        setattr(stage, PLACE, (number, len(stages), everywhere))
        ties = {name: first_names[id(param)] for name, param in stage.named_parameters() if holders[id(param)] > 1}
        setattr(stage, TIES, ties)
        setattr(stage, WHOLE_NAMES, whole_names)


def _balanced_edges(costs: list[int], stages: int) -> list[int]:
    """Return where to cut so that the sum of the stages' squared costs is least.

    On a tie, a layer without cost stays with the one before it.
    """
    before = [0, *itertools.accumulate(costs)]
    best: dict[int, tuple[float, list[int]]] = {0: (0, [0])}
    for _ in range(stages):
        previous = best
        best = {}
        for (start, (total, edges)), stop in itertools.product(previous.items(), range(1, len(costs) + 1)):
            candidate = total + (before[stop] - before[start]) ** 2
            if start < stop and candidate <= best.get(stop, (math.inf,))[0]:
                best[stop] = candidate, [*edges, stop]
    return best[len(costs)][1]
