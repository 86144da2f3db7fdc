"""The names under which a step's tensors appear in errors and checkpoints."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.modules import load_state
from surestep.distributed.ranks import Ranks
from surestep.kernels import layout
from surestep.kernels.tensor_list import non_finite
from surestep.runtime.wrappers import plain_name, trained_parameters

# In the name of a tensor that an optimizer trains beside the model.
OUTSIDE = "<optimizer's parameter"


class Names:
    """Names as the unwrapped model has them. `prefixes` tells pipeline stages apart whose names would clash."""

    def __init__(
        self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer], prefixes: list[str] | None
    ) -> None:
        self._modules = modules
        self._optimizers = optimizers
        self.prefixes = prefixes or [""] * len(modules)
        self._outside_prefix = ""
        # A tied parameter goes by its first name in the whole model, which may be another rank's.
        self.aliases: dict[int, str] = {}
        self._first_names: dict[Tensor, str] = {}
        tensors = self.tensors()
        if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
            raise ValueError(f"{lazy[0]} is not initialised yet. Run the model once before building the step.")
        owned = {id(param) for module in modules for param in module.parameters()}
        trained = trained_parameters(self._optimizers)
        if owned and trained and owned.isdisjoint(map(id, trained)):
            raise ValueError(
                "The optimizer holds none of the model's parameters. Build it from this model, after moving or "
                "sharding the model."
            )
        self._note_first_names()
        self._began_infinite = {
            id(tensor): layout.holds_more_than_a_mask(tensor)
            for tensor in tensors.values()
            if tensor.is_floating_point() and not (tensor.requires_grad or tensor.is_nested)
        }

    def _note_first_names(self) -> None:
        trained = set(map(id, trained_parameters(self._optimizers)))
        self._first_names = {tensor: name for name, tensor in self._owned() if id(tensor) in trained}

    def replaced(self) -> dict[int, str]:
        """Return the optimizers' parameters in whose place the model now has another, by their ids, with its name."""
        owned = dict(self._owned())
        ids = set(map(id, owned.values()))
        return {id(param): name for param, name in self._first_names.items() if id(param) not in ids and name in owned}

    def parameters_with_nan(self) -> list[str]:
        """The host waits."""
        params = {name: tensor for name, tensor in self.tensors().items() if isinstance(tensor, nn.Parameter)}
        suspects = itertools.compress(params.items(), non_finite(list(params.values())))
        return [name for name, param in suspects if layout.comparable_values(param).isnan().any()]

    def tell_stages_apart(self, indices: Sequence[int], pipeline: Ranks) -> None:
        """Prefix all names with their stage if two stages use the same one, which would mix them in a checkpoint."""
        own = [plain_name(stage, key) for stage in self._modules for key in stage.state_dict()]
        keys = [key for found in pipeline.gather(own) for key in found]
        if len(set(keys)) < len(keys):
            self.prefixes = [f"stage{index}." for index in indices]
        self._note_first_names()
        self._outside_prefix = f"stage{indices[0]}." if pipeline.size > 1 else ""

    def modules(self) -> dict[nn.Module, str]:
        return {
            module: (prefix + plain_name(root, name)).rstrip(".")
            for prefix, root in zip(self.prefixes, self._modules, strict=True)
            for name, module in root.named_modules()
        }

    def trained(self, optimizer: Optimizer | None = None) -> dict[str, Tensor]:
        params = trained_parameters(self._optimizers if optimizer is None else [optimizer])
        return dict(zip(self.of(params), params, strict=True))

    def trainable(self) -> dict[str, Tensor]:
        """Return what the optimizers train, and the model's other parameters, which may yet be added to them."""
        params = [tensor for tensor in self.tensors().values() if isinstance(tensor, nn.Parameter)]
        return dict(zip(self.of(params), params, strict=True)) | self.trained()

    def began_infinite(self, tensor: Tensor) -> bool:
        """Whether a buffer held +inf from the start, as a running minimum does."""
        return bool(self._began_infinite.get(id(tensor), False))

    def _owned(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, root in zip(self.prefixes, self._modules, strict=True):
            for name, tensor in (*root.named_parameters(), *root.named_buffers()):
                yield prefix + plain_name(root, name), tensor

    def outside(self) -> dict[str, Tensor]:
        """Return what the optimizer trains beside the model, such as a PDE's unknown coefficient."""
        owned = {id(param) for module in self._modules for param in module.parameters()}
        outside = [param for param in trained_parameters(self._optimizers) if id(param) not in owned]
        if outside and self._first_names:
            replaced = self.replaced()
            outside = [param for param in outside if id(param) not in replaced]
        return {f"{self._outside_prefix}{OUTSIDE} {index}>": param for index, param in enumerate(outside)}

    def tensors(self) -> dict[str, Tensor]:
        return dict(self._owned()) | self.outside()

    def _by_id(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in reversed(self.tensors().items())} | self.aliases

    def of(self, params: Sequence[Tensor]) -> list[str]:
        names = self._by_id()
        if not names.keys() >= set(map(id, params)):
            names |= self.replaced()
        # One may have left its optimizer since a plug-in noted it, as when a cloud of points is densified.
        return [names[id(param)] if id(param) in names else f"<removed {id(param):x}>" for param in params]

    def model_state(self, *, keep_vars: bool = False) -> dict[str, Any]:
        state = {
            prefix + plain_name(root, key): value
            for prefix, root in zip(self.prefixes, self._modules, strict=True)
            for key, value in root.state_dict(keep_vars=keep_vars).items()
        }
        return state | {name: param if keep_vars else param.detach() for name, param in self.outside().items()}

    def second_names(self) -> dict[str, str]:
        """Return the name that a tied parameter goes by, for each of its others."""
        names = self._by_id()
        params = self.saved_parameters().items()
        return {key: first for key, param in params if (first := names.get(id(param), key)) != key}

    def saved_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters in `model_state`, a tied one under each of its names."""
        state = self.model_state(keep_vars=True)
        return {key: value for key, value in state.items() if isinstance(value, nn.Parameter)}

    def parameter_keys(self) -> set[str]:
        return self.saved_parameters().keys() | self.outside().keys()

    @torch.no_grad()
    def load_model_state(self, state: dict[str, Any]) -> None:
        for prefix, root in zip(self.prefixes, self._modules, strict=True):
            current = root.state_dict()  # Filling this one in keeps its record of the modules' versions.
            for key in list(current):
                current[key] = state[prefix + plain_name(root, key)]
            load_state(root, current)
        for name, param in self.outside().items():
            param.copy_(state[name])
