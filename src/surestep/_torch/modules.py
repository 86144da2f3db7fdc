"""Modules' own tables, which are faster to read than their iterators."""

from collections.abc import Sequence

from torch import Tensor, nn

# Where `torch.compile` and activation checkpointing keep the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")


def all_modules(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """Like `modules()`, in another order and several times faster."""
    found, seen = list(roots), set(roots)
    for module in found:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                found.append(child)
    return found


def own_parameters(modules: Sequence[nn.Module]) -> list[Tensor]:
    return [param for module in modules for param in module._parameters.values() if param is not None]


def buffer_tables(modules: Sequence[nn.Module]) -> dict[int, dict[str, Tensor | None]]:
    """Return each module's own live table of buffers, by the module's id."""
    return {id(module): module._buffers for module in modules}
