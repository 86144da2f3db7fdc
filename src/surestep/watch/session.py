"""Turns what a script does into the steps of an engine for each of its optimizers."""

import contextlib
import math
import operator
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch.autograd import running_node
from surestep._torch.loops import has_unscaled
from surestep._torch.modules import all_modules, is_transformed
from surestep._torch.tensors import is_dtensor
from surestep.distributed.ranks import world_size
from surestep.kernels import wide_dtype
from surestep.optim.solvers import LevenbergMarquardt
from surestep.plugins.checks.graph import LossGraph
from surestep.plugins.checks.modes import batch_count, trained_part
from surestep.plugins.checks.trace import Cut, Trace
from surestep.runtime.readout import reads_are_free
from surestep.runtime.text import place_of
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import trained_parameters
from surestep.watch.gradients import Backward, Clip
from surestep.watch.hooks import Hooks
from surestep.watch.loaders import Loaders
from surestep.watch.options import Options, launched_rank
from surestep.watch.output import Output
from surestep.watch.passes import Passes, is_a_mistake_in
from surestep.watch.roster import Roster, watcher_of
from surestep.watch.watched import Watched


def _copy_of_number(tensor: Tensor) -> Tensor | float:
    """The script may go on to change it in place."""
    if reads_are_free(tensor.device) and not tensor.is_meta:
        return tensor.item()
    return tensor.detach().reshape(()).to(wide_dtype(tensor.device), copy=True)


class Session:
    """`Hooks` names an event, and `call` runs the method of that name."""

    def __init__(self, options: Options, output: Output) -> None:
        self._options = options
        self._output = output
        self._lock = threading.RLock()
        self._is_busy = False
        self._has_ended = False
        self._roster = Roster(options, output, self._finish)
        self._modules = self._roster.census.modules
        self._passes = Passes()
        self._loaders = Loaders(self._report, self._statistics)
        self._has_new_steps = False
        self._is_searching = True  # For the modules of an optimizer that is not watched yet.
        self._backward: Backward | None = None
        self._stepping: dict[int, tuple[FrameType, Watched]] = {}  # By thread.
        self._awaits_forward = True
        self._hooks = Hooks(self)
        leave = weakref.WeakMethod(self._leave)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: (method := leave()) and method())

    def call(self, event: str, *args: Any) -> Any:
        """A fault in here ends the watch, and never the script."""
        if self._has_ended:
            return None
        with self._lock:
            if self._is_busy:  # Our own work has set off a hook.
                return None
            self._is_busy = True
            try:
                return getattr(self, event)(*args)
            except Exception as error:
                self._leave()
                for watched in self._roster:
                    with contextlib.suppress(Exception):
                        watched.tell()
                        watched.give_up()
                self._output.tell_of_fault(error)
                return None
            finally:
                self._is_busy = False

    def _leave(self) -> None:
        """The other hooks stay, and do nothing: torch may be going through its table of them."""
        self._has_ended = True
        self._hooks.remove_forward_hook()
        self._passes.stop()

    def end(self, *, is_complete: bool) -> None:
        self.call("on_end", is_complete)
        self._leave()
        self._hooks.remove()
        self._roster.release()

    def on_end(self, is_complete: bool) -> None:
        self._end_trace([])
        for watched in self._roster:
            self._finish(watched, is_complete)
        if launched_rank() is None and any(watched.is_distributed for watched in self._roster) and world_size() > 1:
            self._output.note("The processes that the script started were not watched. Launch all with torchrun.")

    def _finish(self, watched: Watched, is_complete: bool) -> None:
        watched.end(is_complete=is_complete, is_in_first_epoch=self._loaders.is_in_first_epoch)

    def _report(self, name: str, message: str) -> None:
        for watched in list(self._roster)[-1:]:
            watched.training.findings.add(name, message)
            watched.tell()

    def _statistics(self) -> tuple[list[Tensor], Backward | None]:
        """A generator's samples are often drawn in training mode, and `update_bn` refits statistics on purpose."""
        roots = [root for each in self._roster if not each.checks.has_adversary for root in each.training.modules]
        norms = [module for module in all_modules(roots) if vars(module).get("momentum") is not None]
        return [count for norm in norms if (count := batch_count(norm)) is not None], self._backward

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        self._roster.expect(optimizer)
        self._is_searching = True
        self._awaits_forward = True

    def on_new_scheduler(self, scheduler: Any) -> None:
        self._roster.census.schedulers[id(scheduler)] = scheduler

    def on_new_member(self, module: nn.Module) -> None:
        """The script builds a model, for which it may need the memory of one that it has let go of."""
        self._modules[id(module)] = module
        if self._has_new_steps and not self._stepping and running_node() is None:
            self._has_new_steps = False
            self._roster.drop_abandoned()
            self._awaits_forward = True

    # Forward and backward.

    def wants_forward(self, module: nn.Module) -> bool:
        """This runs for every call of a module. One that was copied or unpickled is first seen here."""
        if self._is_searching:
            self._modules[id(module)] = module
        if torch.is_grad_enabled():
            return self._awaits_forward
        if self._awaits_forward and self._options.guards and module.training:
            return True
        steps = self._roster.steps
        return steps > 0 and not self._passes.is_tracing and self._passes.wants_validation(steps)

    def on_forward(self, module: nn.Module) -> None:
        if running_node() is not None or is_transformed():
            return
        if not torch.is_grad_enabled() and self._roster.steps and self._passes.wants_validation(self._roster.steps):
            self._passes.start_validation(self._roster.steps)
            for watched in self._roster:  # A validation may leave the wrong mode behind.
                watched.checks.inspect_next_step()
        if not (torch.is_grad_enabled() or (self._awaits_forward and module.training)):
            return
        self._awaits_forward = False
        if self._options.guards:
            self._roster.find_all()
        while self._roster.unbegun:
            self._roster.unbegun.pop(0).begin(before_forward=True)
        if not self._passes.has_seen_backward:
            self._passes.start()

    def _trace_if_wanted(self) -> None:
        if self._passes.is_compiled:
            if not self._options.guards:
                self._hooks.remove_forward_hook()
        elif any(watched.is_inspecting and watched.checks.wants_trace() for watched in self._roster):
            self._passes.start()

    def _end_trace(self, losses: list[Tensor]) -> Trace | None:
        whole, seen = self._passes.stop()
        if seen is not None and (unused := self._passes.unused_noise(seen, losses)):
            self._tell_of_noise(unused)
        return whole

    def _tell_of_noise(self, cuts: list[Cut]) -> None:
        """A generator's samples are often drawn in training mode on purpose."""
        for watched in self._roster:
            training = watched.training
            trained = set(map(id, training.parameters()))
            modules = set(all_modules([trained_part(root, trained) for root in training.modules]))
            cut = next((cut for cut in cuts if is_a_mistake_in(modules, cut)), None)
            if cut is not None and training.steps and not watched.checks.has_adversary:
                training.findings.add(
                    "train_mode",
                    f"A pass without gradients, whose result no loss uses, runs with dropout or batch statistics in "
                    f"training mode ({cut.place}). Call model.eval() before validating and model.train() "
                    "afterwards. Build nn.Dropout in __init__, and pass training=self.training to F.dropout.",
                )
                watched.tell()

    def before_backward(self, tensors: Any, has_seed: bool) -> None:
        losses = list(tensors_in(tensors))
        trace = self._end_trace(losses)
        self._passes.has_seen_backward = True
        place = place_of()
        graphs = [LossGraph(loss, place, trace) for loss in losses]

        def leaves() -> list[Tensor]:
            return [leaf for graph in graphs for leaf in graph.leaves.values()]

        self._roster.find_holders(leaves)
        is_inspected = any(watched.is_inspecting for watched in self._roster)
        is_number = len(losses) == 1 and losses[0].numel() == 1 and not (has_seed or is_dtensor(losses[0]))
        value = _copy_of_number(losses[0]) if is_number and losses[0].is_floating_point() else None
        is_for_inputs = not is_inspected or not all(isinstance(leaf, nn.Parameter) for leaf in leaves())
        self._backward = Backward(value, place, self._roster.steps, is_for_inputs)
        for watched in self._roster:
            watched.history.before_backward(self._backward, reads_values=watched.is_inspecting)
            if watched.is_inspecting:
                self._inspect(watched, graphs)

    def _inspect(self, watched: Watched, graphs: Sequence[LossGraph]) -> None:
        """FSDP2's graph holds other tensors than the optimizer does."""
        params = watched.training.parameters()
        for graph in graphs:
            if any(map(is_dtensor, params)) or not set(map(id, params)).isdisjoint(map(id, graph.leaves.values())):
                watched.checks.inspect_graph(graph)

    def after_backward(self) -> None:
        assert self._backward is not None
        for watched in self._roster:
            watched.after_backward(self._backward)
        self._trace_if_wanted()

    def on_clip(self, params: list[Tensor], max_norm: Any, norm: Tensor | None) -> None:
        if isinstance(max_norm, Tensor) or not math.isfinite(float(max_norm)):  # It only measures.
            return
        for watched in self._roster:
            trained = watched.training.parameters()
            is_whole = len(trained) == len(params) and all(map(operator.is_, trained, params))
            if not is_whole:
                ids = set(map(id, params))
                if ids.isdisjoint(map(id, trained)):
                    continue
                is_whole = all(id(param) in ids for param in trained if param.grad is not None)
            kept = _copy_of_number(norm) if is_whole and type(norm) is Tensor else None
            watched.history.note_clip(Clip(float(max_norm), kept, place_of() if watched.checks.is_inspecting else ""))

    def on_batch(self, iterator: Any, batch: Any) -> None:
        self._loaders.on_batch(iterator, batch, self._roster.steps)

    # The optimizer's step.

    def before_scaler_step(self, scaler: Any, optimizer: Optimizer) -> None:
        if scaler.is_enabled() and "param_groups" in vars(optimizer) and trained_parameters([optimizer]):
            self._end_trace([])
            watched = self._roster.watch(optimizer)
            device = watched.training.device()
            watched.scale = scaler.scale(torch.ones((), device=device)).to(wide_dtype(device))
            watched.is_scaled = not has_unscaled(scaler, optimizer)

    def after_scaler_step(self, optimizer: Optimizer) -> None:
        watched = watcher_of(optimizer)
        if watched is not None and watched.scale is not None:
            watched.enter_step()
            watched.judge(will_step=False)
            self._conclude(watched)

    def before_step(self, optimizer: Optimizer, has_closure: bool, frames: Iterator[FrameType]) -> bool:
        """Return whether this step is watched. One inside another optimizer's step is part of that."""
        own = next(frames)
        thread = threading.get_ident()
        if (stepping := self._stepping.get(thread)) is not None and stepping[0] in frames:
            stepping[1].cover(optimizer)
            return False
        self._stepping.pop(thread, None)  # That step has raised an error.
        if not trained_parameters([optimizer]):
            return False
        if not has_closure:
            self._end_trace([])
        watched = self._roster.watch(optimizer)
        self._stepping[thread] = own, watched
        watched.enter_step()
        if not has_closure:
            watched.judge()
        return True

    def before_closure(self, optimizer: Optimizer) -> None:
        if not self._roster.watch(optimizer).is_judged:
            self._trace_if_wanted()

    def after_closure(self, optimizer: Optimizer, result: Any) -> None:
        watched = self._roster.watch(optimizer)
        residuals = list(tensors_in(result)) if isinstance(optimizer, LevenbergMarquardt) else []
        trace = self._end_trace(residuals)
        if watched.is_judged:
            watched.history.judge(is_scaled=False)
        else:
            if residuals and watched.is_inspecting:
                self._inspect(watched, [LossGraph(each, watched.place, trace) for each in residuals])
            squares = [each.detach().abs().square().sum() for each in residuals]
            watched.judge(sum(squares[1:], squares[0]) if squares else result)
        if watched.training.by_closure:
            watched.history.note_use(is_inspected=True)

    def after_step(self, optimizer: Optimizer, frames: Iterator[FrameType]) -> None:
        thread = threading.get_ident()
        if (stepping := self._stepping.get(thread)) is not None and stepping[0] is next(frames):
            del self._stepping[thread]
            if stepping[1].is_judged:
                self._conclude(stepping[1])

    def _conclude(self, watched: Watched) -> None:
        if watched.checks.has_adversary and watched.history.backwards:
            for other in self._roster:
                other.history.note_use_by_adversary(watched.history.backwards[-1])
        watched.conclude()
        self._roster.count_step(watched)
        self._has_new_steps = True
        self._is_searching = self._is_searching and bool(self._roster.census.unwatched)
        self._awaits_forward |= self._options.guards
        self._trace_if_wanted()
