"""Sees each operation that torch runs."""

import functools
from typing import Any

from surestep._torch.features import Feature

_feature = Feature("explain(), audit and split_model")


@functools.cache
@_feature
def _forwarding_mode(higher_order: bool) -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Forwarding(TorchDispatchMode):
        supports_higher_order_operators = higher_order

        def __init__(self, target: "DispatchMode") -> None:
            super().__init__()
            self._target = target

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._target.__torch_dispatch__(func, types, args, kwargs)

    return Forwarding


class DispatchMode:
    """Like torch's `TorchDispatchMode`, which is private, and is only imported when a mode is entered."""

    supports_higher_order_operators = False

    def __init__(self) -> None:
        self._entered: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Any:
        self._entered.append(_forwarding_mode(self.supports_higher_order_operators)(self).__enter__())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)
