"""Tells a model's hidden matrices and convolution kernels from its embeddings, head, norms and biases."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from surestep.optim.call_order import members_in_use
from surestep.runtime.wrappers import plain_name, unwrapped

# On a pipeline's stage: whether its last layer is the whole model's head.
ENDS_MODEL = "_surestep_ends_model"

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_NO_LAYER = re.compile(r"Norm(\dd)?$|Embedding$")
NO_MATRIX = re.compile(r"emb|(^|_)pos|token|bias|table|_log$|^w?[pt]e$", re.IGNORECASE)
_HEAD = re.compile(
    r"(\w*_)?(head|classifier|logits)|score|readout|unembed(ding)?|embed_out|seq_relationship", re.IGNORECASE
)
_EXPERTS = re.compile(r"expert|mixture|(^|[^a-z])moe|MoE|Moe|MOE|Expert|Mixture")
_SHORT_BIAS = re.compile(r"b(\d+|_\w+)?")

Layers = dict[nn.Module, set[Tensor]]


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
    """Join the results of `Roles.sorted`. A tied weight takes Muon only if it does in every part."""
    found: dict[Tensor, bool] = {}
    for part in parts:
        found |= {param: takes_muon and found.get(param, True) for param, takes_muon in part.items()}
    return found


def roles_in(model: nn.Module) -> Roles:
    inner = unwrapped(model)
    names: dict[Tensor, str] = {param: plain_name(model, name) for name, param in model.named_parameters()}
    stacks = {param for module in inner.modules() for param in _stacks_in(module, names)}
    others = {param for module in inner.modules() if is_no_layer(module) for param in own_parameters(module)}
    others |= _adapters_of_tables(inner) | vectors_in(inner)
    layers = layers_in(inner)
    flat = {param for found in layers.values() for param in found if len(param) in (1, param.numel())}
    heads = list(filter(None, (_last_layer(head, layers) for head in named_heads(inner, layers))))
    hidden = set().union(*layers.values()).difference(others, flat, *heads)
    return Roles(names, hidden, bool(heads) or has_no_head(inner), _last_layer(inner, layers), stacks)


def ends_of(stages: Sequence[tuple[bool, bool]]) -> list[bool]:
    """From the `outline` of each stage of a model, return whether its last layer is the head."""
    last = max((index for index, (_, has_layer) in enumerate(stages) if has_layer), default=None)
    return [index == last and not any(named for named, _ in stages) for index in range(len(stages))]


def vectors_in(model: nn.Module) -> set[Tensor]:
    """Return the gains and biases, whatever their shape: a norm's may be (C, H, W), and a layer scale (1, C, 1, 1)."""
    found = set()
    for module in model.modules():
        own = own_parameters(module)
        is_layer = isinstance(module, (nn.Linear, *CONVOLUTIONS, *_TABLES))
        is_norm = not is_layer and re.search(r"Norm(\dd)?$", type(module).__name__) is not None
        has_stacks = any(param.dim() == 3 for param in own)
        for param, name in own.items():
            is_bias = name.endswith("bias") or (has_stacks and _SHORT_BIAS.fullmatch(name) is not None)
            is_flat = param.numel() == max(param.shape, default=1) and not (is_layer and name == "weight")
            if param.dim() < 2 or is_norm or is_bias or is_flat:
                found.add(param)
    return found


def has_no_head(model: nn.Module) -> bool:
    """Whether this is a Hugging Face backbone."""
    return getattr(model, "base_model", None) is model


def own_parameters(module: nn.Module) -> dict[Tensor, str]:
    """Return the module's own parameters and their names, with those that a parametrization keeps in a child."""
    inside = module.parametrizations.named_parameters() if nn.utils.parametrize.is_parametrized(module) else ()  # type: ignore[union-attr]
    return {param: name for name, param in (*module.named_parameters(recurse=False), *inside)}


def is_no_layer(module: nn.Module) -> bool:
    return isinstance(module, _TABLES) or (
        not isinstance(module, (nn.Linear, *CONVOLUTIONS)) and _NO_LAYER.search(type(module).__name__) is not None
    )


def layers_in(model: nn.Module) -> Layers:
    found = {}
    for module in model.modules():
        if not (is_no_layer(module) or isinstance(module, nn.utils.parametrize.ParametrizationList)):
            is_convolution = isinstance(module, CONVOLUTIONS)
            found[module] = {
                param
                for param, name in own_parameters(module).items()
                if (param.dim() == 2 or (param.dim() > 2 and is_convolution)) and not NO_MATRIX.search(name)
            }
    return {module: matrices for module, matrices in found.items() if matrices}


def named_heads(model: nn.Module, layers: Layers) -> Iterator[nn.Module]:
    get_head = getattr(model, "get_output_embeddings", None)
    head = get_head() if callable(get_head) else None
    if isinstance(head, nn.Module):
        yield head
    for name, module in model.named_modules():
        first, *inside = name.split(".")
        # A head of attention lies inside a numbered block. In a Sequential, the head is in the last one.
        if any(map(str.isdigit, inside)) or not (name == "output" or _HEAD.fullmatch(name.rpartition(".")[2])):
            continue
        if not first.isdigit() or last_defined(model.get_submodule(first), layers) == last_defined(model, layers):
            yield module


def last_defined(root: nn.Module, layers: Layers) -> set[Tensor]:
    return next((layers[module] for module in reversed(list(root.modules())) if module in layers), set())


def _stacks_in(module: nn.Module, names: dict[Tensor, str]) -> list[Tensor]:
    """Experts are known by their name, by a router with a row for each, or by an up and a down projection."""
    if isinstance(module, (*CONVOLUTIONS, nn.Bilinear)):
        return []
    own = own_parameters(module)
    found = [param for param, name in own.items() if param.dim() == 3 and not NO_MATRIX.search(name)]
    routers = {len(param) for param in module.parameters() if param.dim() == 2} if found else ()

    def is_stack(param: Tensor) -> bool:
        count, *sides = param.shape
        if min(sides) == 1:
            return False
        if _EXPERTS.search(f"{type(module).__name__} {names[param]}"):
            return True
        has_partner = any(other is not param and other.shape == (count, *sides[::-1]) for other in found)
        return count > 1 and not param.is_complex() and (has_partner or count in routers)

    return list(filter(is_stack, found))


def _factors(root: nn.Module, inputs: int, outputs: int) -> set[Tensor]:
    """Return the pairs of matrices under `root` whose product maps so many inputs to outputs, at a lower rank."""
    maps = []
    for module in root.modules():
        for param in module.parameters(recurse=False):
            if param.dim() == 2:
                rows, columns = param.shape
                maps += [] if isinstance(module, _TABLES) else [(param, columns, rows)]
                maps += [] if isinstance(module, nn.Linear) else [(param, rows, columns)]
    firsts = [(param, rank) for param, size, rank in maps if size == inputs and rank < min(inputs, outputs)]
    seconds = [(param, rank) for param, rank, size in maps if size == outputs]
    return {param for a, b in itertools.product(firsts, seconds) if a[1] == b[1] for param in (a[0], b[0])}


def _adapters_of_tables(model: nn.Module) -> set[Tensor]:
    """Return what lies inside an embedding table, and the low-rank factors beside one."""
    found: set[Tensor] = set()
    for parent in model.modules():
        for table in parent.children():
            if isinstance(table, _TABLES):
                found.update(table.parameters())
                if not isinstance(parent, nn.Sequential):
                    found |= _factors(parent, table.num_embeddings, table.embedding_dim)
    return found


def _with_adapter(module: nn.Module) -> set[Tensor]:
    """Return the module's matrices if they are one layer's weight and its low-rank factors."""
    matrices: set[Tensor] = {param for param in module.parameters() if param.dim() > 1}
    if len(matrices) < 3 or isinstance(module, nn.Sequential | nn.ModuleList):
        return set()
    base = max(matrices, key=Tensor.numel)
    says_so = not base.requires_grad or any("lora" in name.lower() for name, _ in module.named_parameters())
    is_adapted = says_so and base.dim() == 2 and _factors(module, *base.shape[::-1]) == matrices - {base}
    return matrices if is_adapted else set()


def _last_layer(root: nn.Module, layers: Layers) -> set[Tensor]:
    """Return the matrices of the layer that runs last."""
    if adapted := _with_adapter(root):
        return adapted
    children = {name: child for name, child in root.named_children() if not layers.keys().isdisjoint(child.modules())}
    if not children:
        return layers.get(root, set())
    if isinstance(root, nn.Sequential | nn.ModuleList):
        return _last_layer(list(children.values())[-1], layers)
    own = {name: param for name, param in root.named_parameters(recurse=False) if param in layers.get(root, ())}
    tables = {name: child for name, child in root.named_children() if isinstance(child, _TABLES)}
    used = [name for name in members_in_use(root) if name in children or name in own or name in tables]
    if not children.keys() <= set(used):
        return _last_layer(_dead_end(list(children.values()), layers), layers)
    last = used[-1]
    if last in tables and used.count(last) > 1:  # Its weight serves as the head too.
        return set(tables[last].parameters())
    last = next(name for name in reversed(used) if name not in tables)
    return {own[last]} if last in own else _last_layer(children[last], layers)


def _dead_end(children: list[nn.Module], layers: Layers) -> nn.Module:
    """Return the last child whose output no other layer has the width to take, or else the last of all."""
    linears = {module for child in children for module in child.modules() if isinstance(module, nn.Linear)}

    def is_taken(child: nn.Module) -> bool:
        end = [module for module in child.modules() if module in layers][-1]
        return end not in linears or any(end.out_features == each.in_features for each in linears - {end})

    if isinstance(children[-1], CONVOLUTIONS):
        return children[-1]
    return next(itertools.filterfalse(is_taken, reversed(children)), children[-1])
