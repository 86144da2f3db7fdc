"""The model's trainable parameters that no optimizer of the guard holds, such as a GAN's critic."""

import math
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from surestep.kernels import layout
from surestep.kernels.tensor_list import TensorList


class UnmanagedParameters:
    """Their gradients at the end of one step, which must be left true, and not at all after a skip."""

    def __init__(self) -> None:
        self._held: list[tuple[Tensor, Callable[[], Tensor | None]]] = []
        self._is_shared = False

    def note(self, params: Sequence[Tensor], is_shared: bool) -> None:
        self._is_shared = is_shared
        self._held = [(param, weakref.ref(grad)) for param in params if (grad := param.grad) is not None]

    def _unchanged(self) -> list[tuple[Tensor, Tensor]]:
        return [(param, grad) for param, held in self._held if (grad := param.grad) is not None and grad is held()]

    def unscale(self, divisor: Tensor | None, skipped: Tensor | None) -> None:
        """Where only the device knows of the skip, they are zero until the host does too."""
        if not self._held:
            return
        grads = [grad for _, grad in self._unchanged()]
        if divisor is not None:
            listed = TensorList(grads)
            listed.scale_(listed.assess(None, math.inf, divisor))
        if skipped is not None and not self._is_shared:
            for values in map(layout.writable_values, grads):
                values.detach().masked_fill_(skipped.to(values.device), 0)

    def drop_after_skip(self) -> None:
        if not self._is_shared:
            self.drop()

    def drop(self) -> None:
        for param, _ in self._unchanged():
            param.grad = None
