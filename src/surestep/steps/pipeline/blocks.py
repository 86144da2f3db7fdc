"""Intercepts the calls that a Hugging Face model's own forward makes to its blocks.

In a model of n blocks, boundary k is the hidden state that block k gets, and boundary n is the last one's result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

# From a block's index and the arguments of its call: its result.
CallBlock = Callable[[int, tuple[Any, ...], dict[str, Any]], Any]
# From a boundary's number and the hidden state there: the one to go on with.
AtBoundary = Callable[[int, Tensor], Tensor]


class _Proxy:
    """Stands in for a block, and redirects calls of it.

    Models choose a block's mask by its attributes or its class, so both show through.
    """

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        self._block = block
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._block)


def hidden_state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


@contextlib.contextmanager
def intercepted(
    model: nn.Module, path: str, blocks: Sequence[nn.Module], call: CallBlock, at_boundary: AtBoundary
) -> Iterator[None]:
    """Let the model see proxies of `blocks` in the place of its list at `path`.

    Hooks would not do: they can run inside a block's activation checkpoint, and be gone when it is recomputed.
    """

    def run(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = at_boundary(index, hidden_state(args, kwargs))
        result = (
            call(index, (hidden, *args[1:]), kwargs) if args else call(index, (), kwargs | {"hidden_states": hidden})
        )
        if index + 1 < len(blocks):
            return result
        if isinstance(result, Tensor):
            return at_boundary(len(blocks), result)
        return (at_boundary(len(blocks), result[0]), *result[1:])

    parent, _, name = path.rpartition(".")
    attributes = vars(model.get_submodule(parent))
    attributes[name] = [_Proxy(block, functools.partial(run, index)) for index, block in enumerate(blocks)]
    try:
        yield
    finally:
        del attributes[name]
