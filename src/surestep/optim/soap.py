"""SOAP: Adam in the eigenbases of the gradient's two Gram matrices."""

import collections
import dataclasses
import math
from collections.abc import Container, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from surestep._torch.tensors import is_dtensor, versions
from surestep.kernels import TensorList, Update, backends
from surestep.kernels.interface import SKIP
from surestep.kernels.rules import ADAM_DIRECTION, Options, Rule
from surestep.kernels.update import dense_shard
from surestep.optim import soap_state
from surestep.optim.fused import FusedOptimizer, Group, Measured, Planned, Write, check_numbers, named_betas, rate_of
from surestep.optim.soap_directions import Workspace
from surestep.optim.soap_shards import Shards
from surestep.optim.soap_state import runs_of
from surestep.optim.state import State
from surestep.runtime.arguments import whole_number
from surestep.runtime.precision import exact_matmuls


@dataclasses.dataclass
class _Count:
    counter: Tensor
    frequency: int
    steps: int  # The counter's value, if no step was skipped since it was read.


class SOAP(FusedOptimizer):
    """Adam in the eigenbases of Shampoo's factors (Vyas et al., arXiv 2409.11321). Vectors take plain Adam.

    A parameter's first step only sets its bases. A group's `"shapes"` lists the matrices that a flat weight holds.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate, a number or a one-element tensor.
        betas: Decay rates of the gradient's mean, and of its square and the factors.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay.
        precondition_frequency: The bases are refreshed once in this many steps.
        max_precondition_dim: A side that is longer than this is not rotated.
        max_grad_norm: If positive, clip to this norm, taken over all groups, and skip when it is non-finite.

    Example:
        >>> weight = torch.ones(2, 2, requires_grad=True)
        >>> optimizer = SOAP([weight], lr=0.1)
        >>> weight.grad = torch.tensor([[3.0, 0.0], [0.0, -1.0]])
        >>> optimizer.step()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([[0.9000, 1.0000],
                [1.0000, 1.1000]])
    """

    _UNSUPPORTED = ("maximize", "precondition_1d", "merge_dims", "normalize_gradient", "normalize_grads", "stacked")
    _apart: Container[int] = ()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 4096,
        max_grad_norm: float = 0.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "precondition_frequency": precondition_frequency,
            "max_precondition_dim": max_precondition_dim,
            "max_grad_norm": max_grad_norm,
            "shapes": None,
        }
        super().__init__(params, defaults)

    def _reset_plans(self) -> None:
        super()._reset_plans()
        self._workspaces: dict[Update, Workspace] = {}  # An update lasts for as long as its tensors' layouts.
        self._counts: dict[int, _Count] = {}  # By the parameter's id.
        self._versions: list[int] = []  # Of those counters, as the latest call left them.

    def keep_apart(self, ids: Container[int]) -> None:
        """Batch these parameters with no others. `PipelineStep` calls this, so that tied copies round alike.

        Args:
            ids: The `id` of each.
        """
        self._apart = ids

    def _rules(self, group: Group, param: Tensor) -> tuple[Rule, ...]:
        return (ADAM_DIRECTION,)

    def _options(self, group: Group) -> Options:
        beta1, beta2 = map(float, group["betas"])
        # With β₂ near 1, Adam's own mean reaches 1/√(1 − β₂) times its root mean square.
        least_root = min(2.0**-7, math.sqrt(abs(1 - beta2)) / 2)
        return Options(rate_of(group), beta1, beta2, least_root, float(group["eps"]), float(group["weight_decay"]))

    def _check(self, group: Group) -> None:
        betas = named_betas("betas", group["betas"], "SOAP takes two", (0.95, 0.95))
        check_numbers(group, {"epsilon (eps)": group["eps"]}, betas)
        whole_number("precondition_frequency", group["precondition_frequency"])
        whole_number("max_precondition_dim", group["max_precondition_dim"], least=0)
        soap_state.check_shapes(group["shapes"], group.get("params", ()))

    @torch.inference_mode(False)
    def _prepare(self, rule: Rule, param: Tensor, state: State, group: Group) -> State:
        return soap_state.conformed(group, param, super()._prepare(rule, param, state, group))

    def _matched_state(self, saved: State, group: Group, param: Tensor) -> State:
        return soap_state.conformed(group, param, super()._matched_state(saved, group, param))

    def validate(self) -> None:
        """Raise now what `step` would raise for the present options, weights and gradients."""
        super().validate()
        self._versions = self._counter_versions()  # A new plan bumps them.

    def _step(self, measured: Measured | None) -> None:
        super()._step(measured)
        self._versions = self._counter_versions()

    def _planned(self, known: TensorList | None) -> list[Planned]:
        if self._counter_versions() != self._versions:  # The state was reset or restored in place.
            self._counts.clear()
        return super()._planned(known)

    def _counter_versions(self) -> list[int]:
        return versions([count.counter for count in self._counts.values() if type(count.counter) is Tensor])

    def _plan_group(self, index: int, group: Group, known: TensorList | None) -> list[Planned]:
        frequency = group["precondition_frequency"]
        if type(frequency) is not int or frequency < 1:
            self._check(group)
        params = [param for param in group["params"] if param.grad is not None]
        if params and backends.capturing(params[0].device):
            raise RuntimeError("SOAP's step cannot be captured in a CUDA graph. Call it outside the graph.")
        kinds = collections.defaultdict(list)
        for param, state in zip(params, self._states_of(params), strict=True):
            is_first = self._read_count(param, state.get("step", 0), frequency) == 0
            alone = id(param) in self._apart and id(param)
            kinds[is_first, alone, type(param), param.device, param.dtype, param.grad.dtype].append(param)
        cut = (group["max_precondition_dim"], repr(group["shapes"]))
        options = self._options(group)
        return [
            planned
            for kind, same in kinds.items()
            for planned in self._plan((index, cut, kind), ADAM_DIRECTION, options, same, group, known)
        ]

    def _read_count(self, param: Tensor, counter: Tensor, frequency: int) -> int:
        """The device counts the steps that it applies. The host counts calls, and asks only if bases may be due."""
        count = self._counts.get(id(param))
        if not (count and count.counter is counter and count.frequency == frequency and count.steps % frequency):
            count = self._counts[id(param)] = _Count(counter, frequency, 0 if param.is_meta else int(counter))
        return count.steps

    def _count_step(self, params: Sequence[Tensor], states: list[State], verdict: Tensor | None) -> list[bool]:
        """Return whose bases this step renews."""
        counts = [self._counts[id(param)] for param in params]
        is_due = [count.steps % count.frequency == 0 for count in counts]
        if any(is_due) and (params[0].is_meta or (verdict is not None and verdict[SKIP])):
            return [False] * len(params)
        for count, state in zip(counts, states, strict=True):
            count.counter = state["step"]
            count.steps += 1
        return is_due

    def _writes(self, plan: list[Planned], verdicts: list[Tensor | None], known: Measured) -> list[Write]:
        """Update the state, and return the moves of the weights."""
        with torch.no_grad(), exact_matmuls():
            for update in self._workspaces.keys() - {planned.update for planned in plan}:
                self._workspaces.pop(update).release()
            states = [self._states_of(planned.params) for planned in plan]
            # They are made before the first write, since that can run out of memory.
            spaces = list(map(self._workspace, plan, states))
            grads = [list(map(dense_shard, planned.gradients.tensors)) for planned in plan]
            known.written = True
            writes = []
            for at, (planned, space, verdict) in enumerate(zip(plan, spaces, verdicts, strict=True)):
                planned.update.unbind()  # It has checked the state. Its rule is applied to the rotated gradients.
                options = planned.options if self._counts[id(planned.params[0])].steps else None
                is_due = self._count_step(planned.params, states[at], verdict)
                directions = space.directions(grads[at], is_due, options, verdict)
                writes.append(self._descent(at, planned, directions, options or Options(0.0), verdict))
        return writes

    def _workspace(self, planned: Planned, states: list[State]) -> Workspace | Shards:
        space = self._workspaces.get(planned.update)
        if space is not None and space.holds(states):
            return space
        runs = [runs_of(planned.group, param) for param in planned.params]
        with torch.inference_mode(False):
            for param, state in zip(planned.params, states, strict=True):
                state |= soap_state.conformed(planned.group, param, state)
            if is_dtensor(planned.params[0]):
                return Shards(planned.params, states, runs)
            space = self._workspaces[planned.update] = Workspace(states, runs)
        return space
