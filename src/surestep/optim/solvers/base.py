"""The `torch.optim.Optimizer` around every solver: parameter groups, bounds, the result and stored state."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

import surestep.formats as formats
from surestep.optim.foreign_options import warn_of_foreign_options
from surestep.optim.loading import load_uncast
from surestep.optim.solvers.bounds import limits
from surestep.optim.solvers.descent import Search, StoppingRule
from surestep.optim.solvers.flat import FlatView, real_size, widen
from surestep.optim.solvers.options import SHARED, ErrorTypes, check_options, check_parameters, checked_errors
from surestep.optim.solvers.result import Result, Status
from surestep.runtime.eager import eager
from surestep.runtime.precision import full_precision
from surestep.runtime.records import as_stored, from_stored
from surestep.runtime.text import printable
from surestep.runtime.trees import map_tensors

_MOST_NAMES = 4

Limits = dict[Tensor, tuple[Tensor, Tensor]]


class Solver(torch.optim.Optimizer):
    """An optimizer that evaluates its closure as often as it needs. As in torch's LBFGS, all state is kept under the
    first parameter.
    """

    result: Result | None = None
    """How the last step ended, or None before the first."""

    back_away_from: tuple[type[Exception], ...]
    """The errors that mark a trial point as one to back away from."""

    _STATE_KEY: ClassVar[str]  # What no other optimizer's state holds.
    _KEPT_IN_COPIES: ClassVar[tuple[str, ...]] = ("result", "back_away_from")

    def __init__(self, params: ParamsT, defaults: dict[str, Any], back_away_from: ErrorTypes) -> None:
        self.back_away_from = checked_errors(back_away_from)
        torch.optim.Optimizer.__init__(self, params, defaults)  # Past torch's LBFGS, which ours only claims to be.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._KEPT_IN_COPIES}

    def _step(self, closure: Callable[[], Any], protected: bool) -> Any:
        raise NotImplementedError

    def _like_state(self) -> Tensor:
        """A tensor with the device and dtype in which state is kept."""
        raise NotImplementedError

    def _adopt(self, state: dict[str, Any]) -> dict[str, Any]:
        """Convert another optimizer's state, or raise."""
        raise ValueError(
            f"This state dict was not saved by surestep's {type(self).__name__}: it holds {sorted(state)}. "
            "Load the model's weights only, and let the optimizer start afresh."
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group.

        Args:
            param_group: A dict with "params". Only its "lr" and "bounds" may differ from the other groups'.
        """
        if self.param_groups and isinstance(param_group, dict):  # A loaded state may have changed the shared options.
            first = self.param_groups[0]
            param_group = {name: first[name] for name in SHARED if name in first} | param_group
        super().add_param_group(param_group)
        try:
            self._check_new_group()
        except Exception:
            self.param_groups.pop()
            raise

    def _check_new_group(self) -> None:
        self._check_groups(self.param_groups)
        warn_of_foreign_options(self, self.param_groups[-1])

    def _check_groups(self, groups: list[dict[str, Any]]) -> None:
        check_options(groups)
        for group in groups:
            check_parameters(group)

    @eager
    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Run up to `max_iter` iterations, and return the loss from before them.

        Within one step the closure must be a function of the weights alone. `result` then tells where the step ended,
        and why.

        Args:
            closure: For `LBFGS` and `SSBroyden`, it clears the gradients, calls `backward()` and returns the loss. For
                `LevenbergMarquardt`, it returns the residuals.

        Raises:
            RuntimeError: The loss, the gradient or a weight is not finite at the start. Nothing is changed.
        """
        if not callable(closure):
            raise TypeError(f"{type(self).__name__}.step needs a closure, which it calls to evaluate other weights.")
        self._check_groups(self.param_groups)
        protected = self.param_groups[0]["full_precision"]
        with full_precision() if protected else contextlib.nullcontext():
            return self._step(closure, protected)

    @property
    def _params(self) -> list[Tensor]:
        """Named as in torch's LBFGS, whose users reach the state through `state[_params[0]]`."""
        return list(dict.fromkeys(p for group in self.param_groups for p in group["params"]))

    def _learning_rates(self) -> dict[Tensor, float]:
        """The parameters that may move, each with its group's lr."""
        rates = {p: float(g["lr"]) for g in self.param_groups for p in g["params"] if is_lazy(p) or p.numel()}
        if any(p.requires_grad for p in rates):  # Otherwise the closure can only be setting gradients by hand.
            rates = {p: lr for p, lr in rates.items() if p.requires_grad}
        # When all are 0, as at the start of a warm-up, nothing moves and the curvature is worth keeping.
        return {p: lr for p, lr in rates.items() if lr > 0} or rates

    @property
    def _budget(self) -> float:
        """The most evaluations in one step. Moving at all takes two."""
        max_eval = self.param_groups[0]["max_eval"]
        return math.inf if max_eval is None else max(2, max_eval)

    def _limits(self, rates: dict[Tensor, float]) -> Limits:
        bounded = (group for group in self.param_groups if group.get("bounds") is not None)
        return {p: limits(p, group["bounds"]) for group in bounded for p in group["params"] if p in rates}

    def _state_for(self, view: FlatView, like: Tensor) -> dict[str, Any]:
        """The state to go on from. Only the counts outlast a change in which parameters move."""
        moving = set(view.parameters)
        sizes = [real_size(p) if p in moving else 0 for p in self._params]
        state = self.state.get(self._params[0]) or {}
        if state.get("sizes") == sizes:
            return _cast(state, like, copy=False)
        counts = {name: state.get(name, 0) for name in ("n_iter", "func_evals")}
        return {"version": formats.SOLVER.version, **counts, "sizes": sizes}

    def _descend(
        self,
        search: Search,
        view: FlatView,
        options: dict[str, Any],
        state: dict[str, Any],
        finish: Callable[[], dict[str, Any]],
    ) -> bool:
        """Run the search, and return whether it is at a minimum. `finish` leaves the weights, and returns new state."""
        rule = from_stored(StoppingRule, state.get("stopping", {}))
        status = Status.INTERRUPTED
        message = "The step was interrupted by an exception."
        try:
            status, message = rule.run(search, options, functools.partial(self._names, view))
        finally:
            state = state | finish() | {"stopping": as_stored(rule)}
            # torch counts the iteration that finds nothing, and DeepXDE's loop ends when only that one is counted.
            state["n_iter"] += search.iterations or int(status in ("converged", "stalled"))
            state["func_evals"] += search.problem.evaluations
            self.state[self._params[0]] = state
            self.result = Result(search.point.loss, search.iterations, search.problem.evaluations, status, message)
        return rule.is_minimum

    def _names(self, view: FlatView, shares: Tensor) -> str:
        """Name the few variables with the largest shares."""
        given = {p: n for g in self.param_groups for p, n in zip(g["params"], g.get("param_names", ()), strict=False)}
        count = max(1, int(shares.count_nonzero()))
        chosen = shares.cpu().sort(descending=True, stable=True).indices[: min(count, _MOST_NAMES)]
        starts = [0, *itertools.accumulate(view.sizes)]
        names = []
        for index in sorted(chosen.tolist()):
            number = bisect.bisect_right(starts, index) - 1
            parameter = view.parameters[number]
            name = given.get(parameter) or f"params[{[p is parameter for p in self._params].index(True)}]"
            entry = np.unravel_index((index - starts[number]) // (1 + parameter.is_complex()), parameter.shape or (1,))
            names.append(name + (str(list(map(int, entry))) if parameter.numel() > 1 else ""))
        names += [f"{count - len(names):,} more"] * (count > len(names))
        return printable(" and ".join(filter(None, [", ".join(names[:-1]), names[-1]])))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a saved state, at the precision it was saved in. If it does not fit, change nothing.

        Args:
            state_dict: That of a solver of the same class. `LBFGS` also takes that of `torch.optim.LBFGS`.
        """
        load_uncast(self, state_dict, self._read)

    def _read(self, saved: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[Tensor, Any]]:
        if len(saved["param_groups"]) != len(self.param_groups):
            return saved["param_groups"], {}  # for the base class to refuse
        states = dict(
            zip(self._params[:1], map(self._checked_state, filter(None, saved["state"].values())), strict=False)
        )
        pairs = list(zip(self.param_groups, saved["param_groups"], strict=True))
        groups = [{name: own[name] for name in self.defaults if name in own} | group for own, group in pairs]
        self._check_groups([new | {"params": own["params"]} for (own, _), new in zip(pairs, groups, strict=True)])
        return groups, states

    def _checked_state(self, state: dict[str, Any]) -> dict[str, Any]:
        state = formats.upgraded(formats.SOLVER, state)
        if self._STATE_KEY not in state:
            return self._adopt(state)
        parameters = self._params
        # Groups added since the last step have no entry yet.
        if any(size not in (0, real_size(p)) for size, p in zip(state["sizes"], parameters, strict=False)):
            raise ValueError(
                f"This state dict is for parameters of sizes {state['sizes']}, but the optimizer's have sizes "
                f"{[real_size(p) for p in parameters]}. Load it into the model that it was saved from."
            )
        return _cast(state, self._like_state(), copy=True)


def _cast(state: dict[str, Any], like: Tensor, *, copy: bool) -> dict[str, Any]:
    """The stopping rule computes in float64, whatever the solver does."""

    def cast(value: Any, like: Tensor) -> Any:
        return map_tensors(lambda t: t.to(like, copy=copy, memory_format=torch.contiguous_format), value)

    return {key: cast(value, widen(like) if key == "stopping" else like) for key, value in state.items()}


@contextlib.contextmanager
def projected(bounds: Limits) -> Iterator[None]:
    """Move the parameters inside their bounds, and put them back if the block raises."""
    originals = {p: p.clone() for p in bounds}
    try:
        for parameter, (low, high) in bounds.items():
            parameter.clamp_(low, high)
        torch.clear_autocast_cache()
        yield
    except BaseException:
        for parameter, original in originals.items():
            parameter.copy_(original)
        raise


def require_finite(sizes: dict[str, float]) -> None:
    if faults := [f"{size} in the {name}" for name, size in sizes.items() if not math.isfinite(size)]:
        raise RuntimeError(
            f"The step cannot start from a non-finite point: found {' and '.join(faults)}. "
            "Nothing was changed. Check the data and the initial weights; torch.autograd.detect_anomaly() can find "
            "the operation at fault."
        )
