"""Sums over the ranks of values that go by name, where a rank may lack a name."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from surestep.distributed.ranks import Ranks
from surestep.runtime.readout import reads_are_free

Sums = Sequence[Tensor | float]


class NamedSums:
    """Sums named rows of `width` numbers over the ranks, in one vector whose order all ranks have agreed on."""

    def __init__(self, ranks: Ranks, width: int) -> None:
        self._ranks = ranks
        self._width = width
        self.names: list[str] = []
        self._new: set[str] = set()

    def has_new(self, rows: Mapping[str, Sums]) -> bool:
        """Note any names that the ranks have not agreed on yet, and return whether there are some."""
        if rows:
            self._new |= rows.keys() - set(self.names)
        return bool(self._new)

    def exchange_names(self) -> None:
        """Agree on the new names. All ranks must call this if any of them `has_new` names. The host waits."""
        self.names = self._ranks.union([*self.names, *sorted(self._new)])
        self._new = set()

    def pack(self, rows: Mapping[str, Sums], like: Tensor) -> Tensor:
        values = [value for name in self.names for value in rows.get(name, [0.0] * self._width)]
        if not any(isinstance(value, Tensor) for value in values):
            return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=like.is_cuda)
        return torch.stack([value if isinstance(value, Tensor) else torch.full_like(like, value) for value in values])

    def unpack(self, vector: Tensor) -> dict[str, Sums]:
        rows = vector.view(-1, self._width)
        return dict(zip(self.names, rows.tolist() if reads_are_free(rows.device) else map(tuple, rows), strict=True))

    def total(self, rows: Mapping[str, Sums], like: Tensor) -> Mapping[str, Sums]:
        """Return each name's sum, by one collective unless a name is new. The host waits to learn of that."""
        if self._ranks.size == 1:
            return rows
        vector = self._ranks.total(torch.cat([self.pack(rows, like), like.new_full((1,), self.has_new(rows))]))
        if not vector[-1]:
            return self.unpack(vector[:-1])
        self.exchange_names()
        return self.total(rows, like)
