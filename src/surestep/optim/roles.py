"""Tells a model's hidden matrices and convolution kernels from its embeddings, head, norms and biases."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from surestep.runtime.wrappers import plain_name, unwrapped

# On a pipeline's stage: whether its last layer is the whole model's head.
ENDS_MODEL = "_surestep_ends_model"

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_NO_LAYER = re.compile(r"Norm(\dd)?$|Embedding$")
_NO_MATRIX = re.compile(r"emb|(^|_)pos|token|bias|table|_log$|^w?[pt]e$", re.IGNORECASE)
_HEAD = re.compile(
    r"(\w*_)?(head|classifier|logits)|score|readout|unembed(ding)?|embed_out|seq_relationship", re.IGNORECASE
)


class Roles(NamedTuple):
    names: dict[Tensor, str]
    hidden: set[Tensor]
    # Whether the model says which its head is. If not, and it ends here, these of `hidden` are the head.
    names_its_head: bool
    last_layer: set[Tensor]
    # A matrix for each expert, in one tensor.
    stacks: set[Tensor]

    @property
    def outline(self) -> tuple[bool, bool]:
        return self.names_its_head, bool(self.last_layer)

    def sorted(self, *, ends_model: bool) -> dict[Tensor, bool]:
        """Return for each parameter whether it takes Muon."""
        head = self.last_layer if ends_model and not self.names_its_head else ()
        return {param: param in self.hidden and param not in head for param in self.names}


def merged(parts: Iterable[dict[Tensor, bool]]) -> dict[Tensor, bool]:
    """A tied weight takes Muon only if it does in every part."""
    found: dict[Tensor, bool] = {}
    for part in parts:
        found |= {param: takes_muon and found.get(param, True) for param, takes_muon in part.items()}
    return found


def roles_in(model: nn.Module) -> Roles:
    inner = unwrapped(model)
    layers, others = (
        _layers(inner),
        {param for module in inner.modules() if _is_no_layer(module) for param in _own(module)},
    )
    heads = list(filter(None, (_last_layer(head, layers) for head in _named_heads(inner, layers))))
    vectors = {param for found in layers.values() for param in found if len(param) in (1, param.numel())}
    hidden = set().union(*layers.values()).difference(others, vectors, *heads)
    names: dict[Tensor, str] = {param: plain_name(model, name) for name, param in model.named_parameters()}
    stacks = {
        param
        for module in inner.modules()
        for param, name in _own(module).items()
        if param.dim() == 3 and "expert" in f"{type(module).__name__} {names[param]}".lower()
        if not (isinstance(module, _CONVOLUTIONS) or _NO_MATRIX.search(name))
    }
    has_no_head = getattr(inner, "base_model", None) is inner  # As Hugging Face's backbones say.
    return Roles(names, hidden, bool(heads) or has_no_head, _last_layer(inner, layers), stacks)


def ends_of(stages: Sequence[tuple[bool, bool]]) -> list[bool]:
    """From the `outline` of each stage of a model, return whether its last layer is the head."""
    last = max((index for index, (_, has_layer) in enumerate(stages) if has_layer), default=None)
    return [index == last and not any(named for named, _ in stages) for index in range(len(stages))]


def _own(module: nn.Module) -> dict[Tensor, str]:
    """A parametrized weight, as under weight norm, is kept in a child."""
    inside = module.parametrizations.named_parameters() if nn.utils.parametrize.is_parametrized(module) else ()  # type: ignore[union-attr]
    return {param: name for name, param in (*module.named_parameters(recurse=False), *inside)}


def _is_no_layer(module: nn.Module) -> bool:
    return isinstance(module, _TABLES) or (
        not isinstance(module, (nn.Linear, *_CONVOLUTIONS)) and _NO_LAYER.search(type(module).__name__) is not None
    )


def _layers(model: nn.Module) -> dict[nn.Module, set[Tensor]]:
    found = {}
    for module in model.modules():
        if not (_is_no_layer(module) or isinstance(module, nn.utils.parametrize.ParametrizationList)):
            is_convolution = isinstance(module, _CONVOLUTIONS)
            found[module] = {
                param
                for param, name in _own(module).items()
                if (param.dim() == 2 or (param.dim() > 2 and is_convolution)) and not _NO_MATRIX.search(name)
            }
    return {module: matrices for module, matrices in found.items() if matrices}


def _named_heads(model: nn.Module, layers: dict[nn.Module, set[Tensor]]) -> Iterator[nn.Module]:
    if callable(said := getattr(model, "get_output_embeddings", None)) and isinstance(head := said(), nn.Module):
        yield head
    for name, module in model.named_modules():
        first, *inside = name.split(".")
        # A head of attention lies inside a numbered block. In a Sequential, the head is in the last one.
        if any(map(str.isdigit, inside)) or not (name == "output" or _HEAD.fullmatch(name.rpartition(".")[2])):
            continue
        if not first.isdigit() or _last_layer(model.get_submodule(first), layers) == _last_layer(model, layers):
            yield module


def _last_layer(root: nn.Module, layers: dict[nn.Module, set[Tensor]]) -> set[Tensor]:
    return next((layers[module] for module in reversed(list(root.modules())) if module in layers), set())
