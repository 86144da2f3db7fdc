"""The `torch.optim.Optimizer` around a descent: the closure, parameter groups and stored state."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from surestep.distributed.replicas import ReplicaFinder
from surestep.optim.loading import load_uncast
from surestep.optim.solvers.bounds import Box, limits
from surestep.optim.solvers.curvature import Curvature
from surestep.optim.solvers.descent import Carry, Descent, Options
from surestep.optim.solvers.flat import FlatView, largest, real_size, working_dtype
from surestep.optim.solvers.objective import Objective, Point
from surestep.optim.solvers.options import SHARED, check_options, check_parameters
from surestep.optim.solvers.result import Result, Status
from surestep.runtime.eager import eager
from surestep.runtime.precision import full_precision
from surestep.runtime.records import as_stored, from_stored
from surestep.runtime.trees import map_tensors

STATE_VERSION = 1


class QuasiNewton(torch.optim.Optimizer):
    """What LBFGS and SSBroyden share. A subclass supplies the model of the curvature.

    As in torch's LBFGS, all state is kept under the first parameter.
    """

    result: Result | None = None
    """How the last step ended, or None before the first."""

    _CURVATURE_KEY: str

    def _curvature(self, stored: dict[str, Any] | None, like: Tensor, bounded: bool) -> Curvature:
        """The model held in `stored`, or an empty one for vectors like `like`."""
        raise NotImplementedError

    def _adopt(self, state: dict[str, Any]) -> dict[str, Any]:
        """Convert another optimizer's state, or raise."""
        raise ValueError(
            f"This state dict was not saved by surestep's {type(self).__name__}: it holds {sorted(state)}. "
            "Load the model's weights only, and let the optimizer start afresh."
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. Only `lr` and `bounds` may differ from the other groups'."""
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

    def _check_groups(self, groups: list[dict[str, Any]]) -> None:
        check_options(groups)
        for group in groups:
            check_parameters(group)

    @eager
    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Run up to `max_iter` iterations, and return what the closure's first call returned.

        The closure clears the gradients, computes the loss, calls `backward()` and returns the loss. Within one step it
        must be a function of the weights alone. `result` then tells where the step ended, and why.

        Raises:
            RuntimeError: The loss, the gradient or a weight is not finite at the start. Nothing is changed.
        """
        if not callable(closure):
            raise TypeError(f"{type(self).__name__}.step needs a closure that recomputes the loss and its gradients.")
        self._check_groups(self.param_groups)
        protected = self.param_groups[0]["full_precision"]
        with full_precision() if protected else contextlib.nullcontext():
            run = self._maximizing_step if self.param_groups[0].get("maximize") else self._step
            return run(torch.enable_grad()(closure), protected)

    def _maximizing_step(self, closure: Callable[[], Any], protected: bool) -> Any:
        """Minimize the negative, and show the caller their own signs."""
        negated, earlier_result = False, self.result

        def set_negated(wanted: bool) -> None:
            nonlocal negated
            for parameter in self._params if wanted != negated else ():
                if parameter.grad is not None:
                    parameter.grad = -parameter.grad
            negated = wanted

        def negative() -> Any:
            set_negated(False)
            returned = closure()
            self._loss_value(returned)
            set_negated(True)
            return -returned

        try:
            return -self._step(negative, protected)
        finally:
            set_negated(False)
            if self.result is not None and self.result is not earlier_result:
                self.result = dataclasses.replace(self.result, loss=-self.result.loss)

    def _step(self, closure: Callable[[], Any], protected: bool) -> Any:
        rates = self._learning_rates()
        bounds = {
            p: limits(p, group["bounds"])
            for group in self.param_groups
            if group.get("bounds") is not None
            for p in group["params"]
            if p in rates
        }
        replicas = ReplicaFinder(rates)  # Ranks stay in lockstep only if they go by the same loss.
        with _projected(bounds):
            with replicas.watching():
                returned = closure()
            loss = replicas.mean(self._loss_value(returned))
            moving = [p for p in rates if p.grad is not None]
            if not moving:
                _require_finite({"loss": loss})
                status = Status.CONVERGED if rates else Status.BUDGET_SPENT
                message = "No parameter has a gradient and may move. Does the closure call backward()?"
                if rates and all(p.grad is None for p in self._params):
                    warnings.warn(message, stacklevel=2)
                self.result = Result(loss, 0, 1, status, message)
                return returned
            view = FlatView(moving)
            max_eval = self.param_groups[0]["max_eval"]
            objective = Objective(
                lambda: replicas.mean(self._loss_value(closure())),
                view,
                Box(view, bounds) if any(p in bounds for p in moving) else None,
                budget=math.inf if max_eval is None else max(2, max_eval),  # Moving at all takes two evaluations.
                loss_dtype=_coarser(returned, _finest(moving)),
                protected=protected,
            )
            start = objective.start(loss)
            _require_finite({"loss": loss, "gradient": start.steepness, "weights": largest(start.position).item()})
            state, model = self._resume(view, start, objective.box is not None)
        self._descend(objective, start, self._options(view, rates), state, model)
        return returned

    def _descend(
        self, objective: Objective, start: Point, options: Options, state: dict[str, Any], model: Curvature
    ) -> None:
        carry = from_stored(Carry, state["carry"])
        descent = Descent(objective, model, start, options, carry)
        status, message = Status.INTERRUPTED, "The step was interrupted by an exception."
        try:
            status, message = descent.run()
        finally:
            objective.settle(descent.point)
            with objective.exact_arithmetic():
                model.finish()
            self.state[self._params[0]] = state | {
                "n_iter": state["n_iter"] + descent.iterations,
                "func_evals": state["func_evals"] + objective.evaluations,
                "carry": as_stored(carry),
                self._CURVATURE_KEY: as_stored(model),
            }
            self.result = Result(descent.point.loss, descent.iterations, objective.evaluations, status, message)

    def _resume(self, view: FlatView, start: Point, bounded: bool) -> tuple[dict[str, Any], Curvature]:
        """The state to go on from. Curvature is kept only while the same parameters move."""
        moving = set(view.parameters)
        sizes = [real_size(p) if p in moving else 0 for p in self._params]
        state = self.state.get(self._params[0]) or {"version": STATE_VERSION, "n_iter": 0, "func_evals": 0}
        if state.get("sizes") != sizes:
            return state | {"sizes": sizes, "carry": {}}, self._curvature(None, start.position, bounded)
        saved = map_tensors(lambda t: t.to(view.device, view.dtype), state[self._CURVATURE_KEY])
        return state, self._curvature(saved, start.position, bounded)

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

    def _options(self, view: FlatView, rates: dict[Tensor, float]) -> Options:
        group = self.param_groups[0]
        lrs = [rates[p] for p in view.parameters]
        stretch = None
        if min(lrs) < max(lrs):
            roots = [math.sqrt(lr / max(lrs)) for lr in lrs]
            pieces = zip(view.sizes, roots, strict=True)
            stretch = torch.cat([torch.full((n,), root, dtype=view.dtype, device=view.device) for n, root in pieces])
        line_search = group.get("line_search_fn", "strong_wolfe") is not None
        tolerances = group["tolerance_grad"], group["tolerance_change"]
        return Options(max(lrs), group["max_iter"], *tolerances, line_search, stretch)

    def _loss_value(self, returned: Any) -> float:
        if returned is None or (isinstance(returned, Tensor) and (returned.numel() != 1 or returned.is_complex())):
            got = "None" if returned is None else f"a {returned.dtype} tensor of shape {tuple(returned.shape)}"
            raise TypeError(f"The closure must return the loss as one real number, but returned {got}.")
        return float(returned.detach() if isinstance(returned, Tensor) else returned)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a saved state, at the precision it was saved in. If it does not fit, change nothing."""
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
        if state.get("version", 0) > STATE_VERSION:
            raise ValueError(
                f"This state dict has version {state['version']}, and this surestep reads up to {STATE_VERSION}. "
                "Upgrade surestep."
            )
        if self._CURVATURE_KEY not in state:
            return self._adopt(state)
        parameters = self._params
        # Groups added since the last step have no entry yet.
        if any(size not in (0, real_size(p)) for size, p in zip(state["sizes"], parameters, strict=False)):
            raise ValueError(
                f"This state dict is for parameters of sizes {state['sizes']}, but the optimizer's have sizes "
                f"{[real_size(p) for p in parameters]}. Load it into the model that it was saved from."
            )
        device, dtype = parameters[0].device, working_dtype(parameters)
        return map_tensors(lambda t: t.to(device, dtype, copy=True, memory_format=torch.contiguous_format), state)


@contextlib.contextmanager
def _projected(bounds: dict[Tensor, tuple[Tensor, Tensor]]) -> Iterator[None]:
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


def _require_finite(sizes: dict[str, float]) -> None:
    if faults := [f"{size} in the {name}" for name, size in sizes.items() if not math.isfinite(size)]:
        raise RuntimeError(
            f"The step cannot start from a non-finite point: found {' and '.join(faults)}. "
            "Nothing was changed. Check the data and the initial weights; torch.autograd.detect_anomaly() can find "
            "the operation at fault."
        )


def _finest(parameters: list[Tensor]) -> torch.dtype:
    return min((p.dtype.to_real() for p in parameters), key=lambda dtype: torch.finfo(dtype).eps)


def _coarser(loss: Any, dtype: torch.dtype) -> torch.dtype:
    if isinstance(loss, Tensor) and loss.is_floating_point() and torch.finfo(loss.dtype).eps > torch.finfo(dtype).eps:
        return loss.dtype
    return dtype
