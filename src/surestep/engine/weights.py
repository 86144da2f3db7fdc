"""Notices an update that made weights non-finite. The next loss need not show it: they may be rarely used."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from surestep.kernels.tensor_list import TensorList, non_finite
from surestep.runtime.readout import reads_are_free


class WeightWatch:
    def __init__(self, params: Sequence[Tensor]) -> None:
        # A trainable mask holds −inf on purpose.
        self._exempt = set(map(id, itertools.compress(params, non_finite(params))))
        self._updated: Sequence[Tensor] = ()
        self._lost: Tensor | None = None

    def note_update(self, params: Sequence[Tensor], skipped: Tensor | None) -> Tensor | None:
        self._updated = [param for param in params if id(param) not in self._exempt] if self._exempt else params
        self._lost = None
        if self._updated:
            weights = TensorList(self._updated)
            if skipped is not None or not (reads_are_free(self._updated[0].device) and weights.is_finite()):
                lost = ~weights.square_sums().sum().isfinite()
                self._lost = lost if skipped is None else lost & ~skipped.to(lost.device)
        return self._lost

    def lost(self) -> Tensor | None:
        """Return whether the latest update lost weights on this rank, or None if the host knows that it did not."""
        if self._lost is not None and reads_are_free(self._lost.device):  # The user's loop may have mended them.
            return self.note_update(self._updated, None)
        return self._lost

    def take_culprits(self) -> list[Tensor]:
        self._lost = None
        return list(itertools.compress(self._updated, non_finite(self._updated)))

    def forget(self) -> None:
        self._lost = None
