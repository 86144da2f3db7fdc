"""The state at the last boundary between two steps, for a loop that is left in the middle of the next one.

A step that fails leaves the weights and the optimizer as they were. This keeps the rest, as far as that is cheap.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from surestep._torch.modules import all_modules, own_parameters
from surestep.checkpoint.matching import State
from surestep.engine.state import TrainingState
from surestep.guard.base import Guarded
from surestep.run.position import Position
from surestep.runtime.random_state import RandomState
from surestep.runtime.trees import copied, tensors_in
from surestep.saving.configuration import comparable

_LEAVES = (Tensor, np.ndarray, str, int, float)
# A state with more values or elements than this is not copied at every step.
_MOST_VALUES = 2000
_MOST_TENSORS = 64
_MOST_ELEMENTS = 2**18
_RECENT_ITERATIONS = 12


def _is_small(state: Any) -> bool:
    leaves = list(itertools.islice(tensors_in(state, _LEAVES), _MOST_VALUES + 1))
    sizes = [leaf.numel() if isinstance(leaf, Tensor) else leaf.size for leaf in tensors_in(leaves, _LEAVES[:2])]
    return len(leaves) <= _MOST_VALUES and len(sizes) <= _MOST_TENSORS and sum(sizes) <= _MOST_ELEMENTS


class Boundary:
    """Remembers the data position, the random state and the user's small objects as they were between two steps."""

    def __init__(self, training: TrainingState, position: Position, stateful: Mapping[str, Any]) -> None:
        self._training = training
        self._position = position
        self._stateful = stateful
        self._small = [name for name, held in stateful.items() if not isinstance(held, Guarded)]
        self._history: collections.deque[State] = collections.deque(maxlen=_RECENT_ITERATIONS)
        self._states: State = {}
        self.note_place(is_saved_now=False)

    def note_place(self, *, is_saved_now: bool) -> None:
        """Note where the data and the random streams are, before a batch is taken."""
        self.random = RandomState.capture(self._training.device(), exact=is_saved_now)
        place = self._position.note()
        self.place = place
        if place["loader"] is not None and not is_saved_now:  # Without its state, the loader is replayed.
            self.place = {**place, "loader": copied(place["loader"]) if _is_small(place["loader"]) else None}
        self.steps = self._training.steps  # Last, so that an interrupted note is made again.

    def note_others(self) -> None:
        """Note what the loop's body may change before it steps."""
        states = {name: self._stateful[name].state_dict() for name in self._small}
        self._states = {name: copied(state) for name, state in states.items() if _is_small(state)}
        self._small = list(self._states)
        self._history.append(self._states | self._steps_of_other_guards())
        self._groups = [list(map(dict, optimizer.param_groups)) for optimizer in self._training.optimizers]
        modules = all_modules(self._training.modules)
        self._modes = {module: module.training for module in modules}
        self._params = own_parameters(modules)
        self._require_grad = [param.requires_grad for param in self._params]

    def _steps_of_other_guards(self) -> State:
        return {name: held.steps for name, held in self._stateful.items() if isinstance(held, Guarded)}

    def can_rewind(self, batches: int) -> bool:
        """Whether the state at the boundary can still be saved, `batches` after it.

        Objects that are too large to copy are taken to change at the end of each batch.
        """
        has_large = len(self._history[-1]) < len(self._stateful)
        have_stepped = any(self._history[-1][name] != steps for name, steps in self._steps_of_other_guards().items())
        return not (have_stepped or (has_large and batches > 1))

    def has_lagging_object(self) -> bool:
        """Whether an object that has moved in each recent iteration has yet to move in this one."""
        now = {name: self._stateful[name].state_dict() for name in self._small} | self._steps_of_other_guards()
        for name, state in now.items():
            *earlier, latest = map(comparable, [*(noted[name] for noted in self._history), state])
            always_moves = all(first != second for first, second in itertools.pairwise(earlier))
            is_known = len(earlier) > 1 or isinstance(self._stateful[name], Guarded | LRScheduler)
            if is_known and always_moves and latest == earlier[-1]:
                return True
        return False

    def stateful(self, *, rewound: bool) -> State:
        """Return the states of the user's objects: as they are now or, if `rewound`, at the boundary."""
        kept = self._states if rewound else {}
        return {name: kept[name] if name in kept else held.state_dict() for name, held in self._stateful.items()}

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Show groups, modes and frozen weights without the body's changes, which a resumed run will make again."""
        with with_modes(self._modes), contextlib.ExitStack() as stack:
            for optimizer, noted in zip(self._training.optimizers, self._groups, strict=True):
                groups = optimizer.param_groups
                stack.callback(groups.__setitem__, slice(None), list(groups))
                # On an accelerator, a scheduler takes its step after the boundary.
                live = {"lr", "momentum", "betas"} if self._training.schedules else set()
                pairs = zip(noted, groups, strict=False)
                groups[:] = [old | {key: new[key] for key in live & new.keys()} for old, new in pairs]
            for param, flag in zip(self._params, self._require_grad, strict=True):
                if param.requires_grad != flag:
                    stack.callback(param.requires_grad_, not flag)
                    param.requires_grad_(flag)
            yield


@contextlib.contextmanager
def with_modes(modes: Mapping[nn.Module, bool]) -> Iterator[None]:
    """Set these modules' `training` flags for the length of the block."""
    with contextlib.ExitStack() as stack:
        for module, mode in modes.items():
            if module.training != mode:
                stack.callback(setattr, module, "training", not mode)
                module.training = mode
        yield
