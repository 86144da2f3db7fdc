"""Notices replicas that differ. A checksum of a slice of their weights and options travels with the verdict."""

import collections
import itertools
import numbers
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from surestep._torch.ddp import ddp_left_alone
from surestep._torch.modules import all_modules, own_parameters
from surestep.distributed.checksums import Holder, balanced, checksum, has_plain_bits, holder_of, is_balanced
from surestep.distributed.ranks import RankLayout
from surestep.engine.plugin import Plugin, Produced
from surestep.engine.record import StepRecord
from surestep.engine.state import TrainingState
from surestep.kernels import wide_dtype
from surestep.loss.weights import Weight, as_tensor
from surestep.optim.muon import Muon
from surestep.optim.soap import SOAP
from surestep.runtime.text import listing
from surestep.runtime.wrappers import parameter_groups, trained_parameters

# One slice is compared in each period of steps, so each weight once in 192.
_PERIOD = 24
_SLICES = 8
_SAVED = "The checkpoint holds the first replica's weights and optimizer state, and none of the others'."
_REMEDY = (
    "Give all ranks the same options, and load or change weights on all alike. If you did, suspect the odd rank's "
    "hardware, and resume from an earlier checkpoint."
)
_Chosen = Sequence[tuple[Tensor, Holder]]


def _is_option(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, numbers.Number) for item in value)
    return isinstance(value, numbers.Number | str | None) or (type(value) is Tensor and value.numel() == 1)


class ReplicaDrift(Plugin):
    """All ranks compare, whatever their `checks`, until they have found a difference."""

    name = "replica_drift"

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._slices: list[list[tuple[Tensor, Holder]]] = []
        self._order = ""
        self._start_afresh()

    def _start_afresh(self) -> None:
        """The next step compares everything."""
        self._steps = 0
        self._has_found = False

    def prepare_load(self, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        return self._start_afresh

    def _replicated(self, layout: RankLayout, *, with_own: bool = False) -> list[tuple[Tensor, Holder]]:
        """`with_own` includes the parameters that DDP was told to leave alone."""
        self.training.strategy.shards.reshard()
        modules = all_modules(self.training.modules)
        own = set() if with_own else ddp_left_alone(modules, layout.copies and layout.copies.ranks.group)
        params = {id(p): p for p in own_parameters(modules) + trained_parameters(self.training.optimizers)}
        if self._goes_by_order():
            places = dict(zip(params, itertools.count()))
            order = [places[id(param)] for param in trained_parameters(self.training.optimizers)]
            self._order = f"{zlib.crc32(repr(order).encode()):08x}"
        held = ((p, holder_of(p, layout)) for key, p in params.items() if key not in own and has_plain_bits(p))
        return [(param, holder) for param, holder in held if holder.count > 1]

    def _goes_by_order(self) -> bool:
        """Whether the ranks exchange or batch anything in the order of the optimizers' parameters."""
        training = self.training
        has_matrices = any(isinstance(optimizer, Muon | SOAP) for optimizer in training.optimizers)
        return bool(training.local_norm) or training.by_closure or has_matrices

    def _options(self) -> Iterator[tuple[str, Any]]:
        training = self.training
        for index, group in enumerate(parameter_groups(training.optimizers)):
            for key, value in group.items():
                if key != "params" and _is_option(value):
                    yield f"{key} of group {index}", value
        yield "the order of the optimizer's parameters", self._order
        yield "the number of steps", training.counter.steps
        yield "max_grad_norm", training.max_norm
        yield "the loss scale", training.scale and training.scale.value

    def contribute(self, produced: Produced) -> Weight:
        if self._steps % _PERIOD or self._has_found:
            return 0.0
        layout = self.training.strategy.layout
        like = produced.loss.loss
        if not (turn := self._steps // _PERIOD % _SLICES):
            by_size = sorted(self._replicated(layout), key=lambda each: each[0].numel())
            untied = [each for each in by_size if id(each[0]) not in layout.ties]
            self._slices = [untied[start::_SLICES] for start in range(_SLICES)]
            self._slices[0] += [each for each in by_size if id(each[0]) in layout.ties]  # All stages, in one step.
        return self._term(self._slices[turn] if self._steps else list(itertools.chain(*self._slices)), layout, like)

    def _term(self, chosen: _Chosen, layout: RankLayout, like: Tensor) -> Weight:
        values = [value for _, value in self._options()]
        coefficient = holder_of(None, layout).coefficient
        plain = repr([value for value in values if not isinstance(value, Tensor)])
        options = [zlib.crc32(plain.encode()), *(checksum(value) for value in values if isinstance(value, Tensor))]
        weights = [(checksum(param), holder.coefficient) for param, holder in chosen]
        return balanced(weights + [(each, coefficient) for each in options], like)

    def on_record(self, record: StepRecord) -> None:
        """The ranks wait for each other only if it shows a difference."""
        self._steps += 1
        layout = self.training.strategy.layout
        if layout.ranks.is_fake or is_balanced(record.sums[self.name], wide_dtype(self.training.device())):
            return
        if found := self._differences(self._replicated(layout), layout):
            self._has_found = True
            self.training.findings.add_again(self.name, f"{found} {_REMEDY}")

    def replicas_differ(self) -> bool:
        """Compare everything, for a save, and tell of a difference."""
        layout = self.training.strategy.layout
        like = as_tensor(0.0, self.training.device())
        chosen = self._replicated(layout, with_own=True)
        total = layout.ranks.total(as_tensor(self._term(chosen, layout, like), like.device)[None])
        if total.is_meta or is_balanced(float(total), like.dtype) or not (found := self._differences(chosen, layout)):
            return False
        self.training.findings.add_again(self.name, f"{found} {_SAVED} {_REMEDY}")
        self.training.findings.tell()
        return True

    def _differences(self, chosen: _Chosen, layout: RankLayout) -> str:
        names = self.training.names.of([param for param, _ in chosen])
        part = holder_of(None, layout).shard
        own: dict[Any, Any] = {
            (name, part): repr(value.item() if isinstance(value, Tensor) else value) for name, value in self._options()
        }
        own |= {(name, holder.shard): int(checksum(p)) for name, (p, holder) in zip(names, chosen, strict=True)}
        holders: dict[Any, dict[Any, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for rank, found in layout.ranks.gather((layout.ranks.global_rank, own)):
            for key, value in found.items():
                holders[key][value].append(rank)
        if not (differing := {name: camps for (name, _), camps in holders.items() if len(camps) > 1}):
            return ""
        (name, camps), *_ = differing.items()
        most, *others = sorted(camps.items(), key=lambda camp: -len(camp[1]))
        if isinstance(most[0], str):
            detail = f"{name} is {most[0]} on {_ranks(most[1])}, but {others[0][0]} on {_ranks(others[0][1])}"
        else:
            odd = sorted(rank for _, ranks in others for rank in ranks)
            detail = f"{name} has other bits on {_ranks(odd)} than on {_ranks(most[1])}"
        return f"The replicas differ in {listing(list(differing))}: {detail}."


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listing(list(map(str, ranks)))}"
