"""The base of the optimizers that unscale, clip and skip inside their update."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import surestep.formats as formats
from surestep._torch.optimizers import SkippingOptimizer
from surestep.distributed.dtensors import placed_like
from surestep.distributed.ranks import Copies
from surestep.gradients.norm import global_square_sums
from surestep.kernels import SKIP, TensorList, Update, reference
from surestep.kernels.rules import DESCENT, Options, Rule
from surestep.optim import state as states
from surestep.optim.foreign_options import warn_of_foreign_options
from surestep.optim.loading import load_uncast
from surestep.optim.state import State
from surestep.runtime.arguments import check_range
from surestep.runtime.eager import eager
from surestep.runtime.interrupts import StepLock, uninterrupted

Group = dict[str, Any]
Write = tuple[Update, Options, Tensor | None]  # With its verdict.


@dataclasses.dataclass
class Measured:
    """What a guard knows of the gradients already, which spares a second read of them."""

    sums: Tensor | None
    max_norm: float
    divisor: Tensor | None
    # Either the factors for `max_norm`, once the host knows that the step is applied, or the device's flag.
    factors: Tensor | None
    skipped: Tensor | None
    gradients: TensorList | None = None
    copies: Copies | None = None
    # The optimizer sets this before its first write. An exception up to there has changed nothing.
    written: bool = False


class Planned(NamedTuple):
    """An update of some of a group's parameters, ready to be applied."""

    update: Update
    options: Options
    params: Sequence[Tensor]
    gradients: TensorList
    group: Group


class FusedOptimizer(SkippingOptimizer):
    """A subclass names its rule and options. Planning, clipping, skipping, 16-bit weights and loading are here."""

    # Options of other optimizers of this name, which would change the mathematics.
    _UNSUPPORTED: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._check(defaults)
        self._reset_plans()
        super().__init__(params, {**defaults, "format_version": formats.PARAMETER_GROUP.version})

    def _rules(self, group: Group, param: Tensor) -> tuple[Rule, ...]:
        """Return the rules that keep state for a parameter."""
        raise NotImplementedError

    def _options(self, group: Group) -> Options:
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        """Raise for an option that is out of range."""
        raise NotImplementedError

    def _read_group(self, group: Group, current: Group) -> Group:
        """Translate a saved group's options, which have been laid over the current ones."""
        return group

    def _read_state(self, saved: State, saved_group: Group) -> State:
        """Translate the keys of a parameter's saved state."""
        return saved

    def _converted(self, rule: Rule, param: Tensor, state: State, *, is_saved: bool) -> State:
        """Return state that another of this optimizer's rules has kept, in this rule's terms."""
        return state

    def _reset_plans(self) -> None:
        self._updates: dict[object, Update] = {}
        self._lock = StepLock()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_plans()

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, unless one of its options is out of range.

        Args:
            param_group: A dict with "params", and any options that differ from the constructor's.
        """
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            self._check(group)
            if unsupported := [option for option in self._UNSUPPORTED if group.get(option)]:
                raise ValueError(
                    f"This {self._name} has no option {unsupported[0]!r}. Leave it out of the parameter group."
                )
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        warn_of_foreign_options(self, group)
        if len(set(map(id, group["params"]))) < len(group["params"]):
            # torch has warned. A tied weight must not be updated twice, least of all by two threads.
            keep = sorted({id(param): index for index, param in reversed(list(enumerate(group["params"])))}.values())
            for key in {"params", "param_names"} & group.keys():
                group[key] = [group[key][index] for index in keep]

    @property
    def _name(self) -> str:
        return type(self).__name__

    @eager
    def step(self, closure: Callable[[], Any] | None = None, *, measured: Measured | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss.

        Args:
            closure: A function that computes the gradients and returns the loss. It is called once, first.
            measured: What a guard already knows of the gradients. Leave it out in your own calls.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        self.update(measured)
        return loss

    def update(self, measured: Measured | None) -> None:
        """Like `step`, without a closure and without torch's hooks.

        Args:
            measured: What a guard already knows of the gradients, or None.
        """
        self._lock.run(True, self._step, measured)

    def validate(self) -> None:
        """Raise now what `step` would raise for the present options, weights and gradients."""
        for planned in self._planned(None):
            planned.update.unbind()

    @uninterrupted
    def _step(self, measured: Measured | None) -> None:
        with_state = len(self.state)
        # Everything that can fail comes before the first write.
        plan = self._planned(measured.gradients if measured else None)
        if not plan:
            return
        try:
            known = measured or self._measure(plan)
            writes = self._writes(plan, _verdicts(plan, known), known)
        except BaseException:
            self._drop_new_state(with_state)
            raise
        known.written = True
        for update, options, verdict in writes:
            update.apply(options, verdict)

    def _descent(
        self, position: int, planned: Planned, directions: TensorList, options: Options, verdict: Tensor | None
    ) -> Write:
        """Return the move of the weights against directions that need no further clipping."""
        update = self._bound((position, DESCENT), DESCENT, planned.params, directions, planned.group)
        return update, options, None if verdict is None else reference.skipping(verdict[SKIP])

    def _writes(self, plan: list[Planned], verdicts: list[Tensor | None], known: Measured) -> list[Write]:
        return [(planned.update, planned.options, verdict) for planned, verdict in zip(plan, verdicts, strict=True)]

    def _measure(self, plan: list[Planned]) -> Measured:
        sums = None
        if any(planned.group["max_grad_norm"] for planned in plan):
            sums = global_square_sums(_joined([planned.gradients for planned in plan]))
        found_inf = getattr(self, "found_inf", None)  # GradScaler passes a plain 0 when it saw no gradient.
        skipped = found_inf if isinstance(found_inf, Tensor) else None
        return Measured(sums, math.inf, getattr(self, "grad_scale", None), None, skipped)

    def _planned(self, known: TensorList | None) -> list[Planned]:
        plan = []
        with_state = len(self.state)
        try:
            for index, group in enumerate(self.param_groups):
                plan += self._plan_group(index, group, known)
        except BaseException:
            self._drop_new_state(with_state)
            raise
        return plan

    def _drop_new_state(self, count: int) -> None:
        while len(self.state) > count:
            self.state.popitem()

    def _plan_group(self, index: int, group: Group, known: TensorList | None) -> list[Planned]:
        params = group["params"]
        if not params:
            return []
        return self._plan(index, self._rules(group, params[0])[0], self._options(group), params, group, known)

    def _plan(
        self, key: object, rule: Rule, options: Options, params: list[Tensor], group: Group, known: TensorList | None
    ) -> list[Planned]:
        grads = [grad for param in params if (grad := param.grad) is not None]
        if not grads:
            return []
        if len(grads) < len(params):
            params = [param for param in params if param.grad is not None]
        # A scheduler may have changed the options. The full check, which words the error, is too slow for every step.
        if not (_in_range(options) and (group["max_grad_norm"] or 0) >= 0):
            self._check(group)
        fused = group.get("fused") is not False
        listed = known if known is not None and known.holds(grads, fused) else _listed(params, grads, fused)
        return [Planned(self._bound(key, rule, params, listed, group), options, params, listed, group)]

    def _states_of(self, params: Sequence[Tensor]) -> list[State]:
        """A tensor's hash is a Python call, so look-ups are spared where the state is in the parameters' order."""
        if len(params) == len(self.state) and all(map(operator.is_, params, self.state)):
            return list(self.state.values())
        return list(map(self.state.__getitem__, params))

    def _bound(self, key: object, rule: Rule, params: Sequence[Tensor], grads: TensorList, group: Group) -> Update:
        foreach = group.get("foreach") is not False
        found = self._states_of(params)
        update = self._updates.get(key)
        if update is None or not update.rebind(rule, params, grads, found, foreach):
            for param, state in zip(params, found, strict=True):
                prepared = self._prepare(rule, param, state, group)
                state.clear()
                state.update(prepared)
            update = self._updates[key] = Update(rule, params, grads, found, foreach)
        return update

    def _prepare(self, rule: Rule, param: Tensor, state: State, group: Group) -> State:
        """Return a parameter's state, complete and on its device, as a new dict."""
        converted = dict(self._converted(rule.fitted(param.dtype), param, state, is_saved=False))
        states.prepare(self._name, rule, param, converted, group.get("fused"))
        return converted

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved state. If it does not fit, raise a ValueError and change nothing.

        Args:
            state_dict: That of this class, or of the same optimizer in torch or another library.
        """
        load_uncast(self, state_dict, self._read)

    def _read(self, saved: dict[str, Any]) -> tuple[list[Group], dict[Tensor, State]]:
        if not {"state", "param_groups"} <= saved.keys():
            raise ValueError("This is no optimizer state dict: it needs the keys 'state' and 'param_groups'.")
        if len(saved["param_groups"]) != len(self.param_groups):
            raise ValueError(
                f"The saved state has {len(saved['param_groups'])} parameter groups, but the optimizer has "
                f"{len(self.param_groups)}. Build the optimizer as it was when the state was saved."
            )
        groups = []
        found = {}
        for saved_group, current in zip(saved["param_groups"], self.param_groups, strict=True):
            group = self._matched_group(saved_group, current)
            groups.append(group)
            for key, param in zip(saved_group["params"], current["params"], strict=True):
                if saved["state"].get(key):
                    found[param] = self._matched_state(self._read_state(saved["state"][key], saved_group), group, param)
        return groups, found

    def _matched_group(self, saved: Group, current: Group) -> Group:
        saved = formats.upgraded(formats.PARAMETER_GROUP, saved)
        if len(saved["params"]) != len(current["params"]):
            raise ValueError(
                f"A saved parameter group has {len(saved['params'])} parameters, but the optimizer's has "
                f"{len(current['params'])}. Build the optimizer as it was when the state was saved."
            )
        if unsupported := [option for option in self._UNSUPPORTED if saved.get(option)]:
            raise ValueError(
                f"The saved {self._name} used {unsupported[0]}=True, which this one lacks. Set it to False to go on."
            )
        # The choice of backend belongs to this machine, not to the checkpoint.
        backend: Group = {key: current[key] for key in ("foreach", "fused") if key in current}
        merged = {**current, **saved, **backend, "format_version": formats.PARAMETER_GROUP.version}
        group = self._read_group({k: v for k, v in merged.items() if k not in ("step", *self._UNSUPPORTED)}, current)
        self._check(group)
        return group

    def _matched_state(self, saved: State, group: Group, param: Tensor) -> State:
        rules = tuple(rule.fitted(param.dtype) for rule in self._rules(group, param))
        state = self._converted(rules[0], param, saved, is_saved=True)
        if missing := [key for rule in rules for key in rule.moments if key not in state]:
            raise ValueError(
                f"The saved state has no {missing[0]!r}, so it is not {self._name}'s. Load it into its own optimizer."
            )
        return states.loaded(self._name, rules, param, state)


def check_numbers(group: Group, sizes: Mapping[str, Any], shares: Mapping[str, Any]) -> None:
    """Check the options that all groups have, further `sizes`, and `shares`, which lie below 1."""
    limits = [
        ("learning rate (lr)", group["lr"], math.inf),
        *((name, value, math.inf) for name, value in sizes.items()),
        ("weight_decay", group["weight_decay"], math.inf),
        ("max_grad_norm", 0 if group["max_grad_norm"] is None else group["max_grad_norm"], None),
        *((name, value, 1) for name, value in shares.items()),
    ]
    for name, value, below in limits:
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number, not {value!r}.")
        check_range(name, value, 0, below=below)


def named_betas(name: str, betas: Any, wanted: str, example: tuple[float, ...]) -> dict[str, Any]:
    if not hasattr(betas, "__len__") or len(betas) != len(example):
        raise ValueError(f"{wanted} {name}, such as {example}, not {betas!r}.")
    return {f"beta at index {index} of {name}": beta for index, beta in enumerate(betas)}


def rate_of(group: Group) -> float | Tensor:
    lr = group["lr"]
    return lr if isinstance(lr, Tensor) else float(lr)


def _in_range(options: Options) -> bool:
    lr, beta1, beta2, beta3, eps, decay, _ = options
    rate_fits = lr.numel() == 1 if isinstance(lr, Tensor) else 0 <= lr < math.inf
    betas_fit = 0 <= beta1 < 1 and 0 <= beta2 < 1 and 0 <= beta3 < 1
    return rate_fits and betas_fit and 0 <= eps < math.inf and 0 <= decay < math.inf


def _verdicts(plan: list[Planned], known: Measured) -> list[Tensor | None]:
    """Each group clips to its own limit, on the one global norm."""
    if known.sums is None and known.divisor is None and known.skipped is None:
        return [known.factors] * len(plan)
    verdicts = {} if known.factors is None else {known.max_norm: known.factors}
    limits = [min(float(planned.group["max_grad_norm"] or math.inf), known.max_norm) for planned in plan]
    for limit in limits:
        if limit not in verdicts:
            verdicts[limit] = plan[0].gradients.assess(known.sums, limit, known.divisor, known.skipped)
    return list(map(verdicts.get, limits))


def _listed(params: list[Tensor], grads: list[Tensor], fused: bool) -> TensorList:
    listed = TensorList(grads, fused=fused)
    if listed.plain_layout is not None:
        return listed
    # Tensor parallelism can leave a gradient unreduced, or sharded otherwise than its weight.
    return TensorList(list(map(placed_like, grads, params)), fused=fused)


def _joined(lists: list[TensorList]) -> TensorList:
    if len(lists) == 1:
        return lists[0]
    return TensorList([tensor for part in lists for tensor in part.tensors], fused=lists[0].fused)
