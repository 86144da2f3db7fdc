"""Turns what a script does into the steps of an engine for each of its optimizers."""

import contextlib
import functools
import gc
import math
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
from surestep.plugins.checks.modes import trained_part
from surestep.plugins.checks.trace import Trace
from surestep.runtime.text import place_of
from surestep.runtime.trees import tensors_in
from surestep.runtime.wrappers import trained_parameters
from surestep.watch.discovery import Budget, Census
from surestep.watch.gradients import Backward, Clip
from surestep.watch.hooks import Hooks
from surestep.watch.loaders import Loaders
from surestep.watch.logs import LazyLog, Logs
from surestep.watch.options import Options, launched_rank
from surestep.watch.output import Output
from surestep.watch.passes import Passes, unused_noise
from surestep.watch.watched import Watched

_ATTRIBUTE = "surestep_watch"  # Of an optimizer. As its own attribute, the engine does not keep it alive.
_FIRST_BACKWARDS = 32  # After these, an optimizer is found by its step alone.
_MANY = 32
_MOST_WATCHED = 1024


class Session:
    """`Hooks` names an event, and `call` runs the method of that name."""

    def __init__(self, options: Options, output: Output) -> None:
        self._options = options
        self._output = output
        self._rank = launched_rank()
        self._logs = None if options.log is None or self._rank else Logs(options.log, output)
        self._lock = threading.RLock()
        self._is_busy = False
        self._has_ended = False
        self._watched: list[Watched] = []
        self._budget = Budget()
        self._candidates: list[weakref.ref[Optimizer]] | None = None  # None until all objects have been searched.
        self._searches_left = _FIRST_BACKWARDS
        self._passes = Passes()
        self._loaders = Loaders(self._report)
        self._steps = 0
        self._has_new_steps = False
        self._backward: Backward | None = None
        self._stepping: dict[int, tuple[FrameType, Watched]] = {}  # By thread.
        self._awaits_forward = True
        self._trial: weakref.ref[nn.Module] | None = None
        self._unbegun: list[Watched] = []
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
                for watched in self._watched:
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
        for watched in self._watched:
            vars(watched.optimizer).pop(_ATTRIBUTE, None)

    def on_end(self, is_complete: bool) -> None:
        self._end_trace([])
        for watched in self._watched:
            self._finish(watched, is_complete=is_complete)
        if self._rank is None and any(watched.is_distributed for watched in self._watched) and world_size() > 1:
            self._output.note("The processes that the script started were not watched. Launch all with torchrun.")

    def _finish(self, watched: Watched, *, is_complete: bool) -> None:
        watched.end(is_complete=is_complete, is_in_first_epoch=self._loaders.is_in_first_epoch)

    def _report(self, name: str, message: str) -> None:
        if self._watched:
            self._watched[-1].training.findings.add(name, message)
            self._watched[-1].tell()

    # Finding what is trained.

    def _watch(self, optimizer: Optimizer, census: Census | None = None) -> Watched:
        if (watched := vars(optimizer).get(_ATTRIBUTE)) is not None:
            return watched
        params = list(map(id, trained_parameters([optimizer])))
        alike = (each for each in reversed(self._watched) if list(map(id, each.training.parameters())) == params)
        earlier = next((each for each in alike if each.training.steps), None)
        if census is None and (earlier is None or "initial_lr" in optimizer.param_groups[0]):
            census = self._budget.spend(Census)
        models = earlier.training.modules if earlier else census.models_of(optimizer) if census else []
        log: Any = earlier.log if earlier else self._logs and LazyLog(self._logs)
        schedulers = census.schedulers_of(optimizer) if census else []
        watched = Watched(
            optimizer, models, schedulers, self._options, self._output, log, all_ranks_watch=self._rank is not None
        )
        if earlier is not None:
            watched.succeed(earlier)
        for old in [earlier] if earlier else self._idle():
            self._finish(old, is_complete=False)
            self._watched.remove(old)
            self._unbegun = [each for each in self._unbegun if each is not old]
            del vars(old.optimizer)[_ATTRIBUTE]
        vars(optimizer)[_ATTRIBUTE] = watched
        watched.latest_step = self._steps
        self._watched.append(watched)
        if self._options.guards:
            self._unbegun.append(watched)
        return watched

    def _idle(self) -> list[Watched]:
        """A script may have an optimizer for each tensor, or may build one after another for tensors of their own."""
        count = len(self._watched)
        if count >= _MOST_WATCHED:
            return self._watched[:1]
        return [each for each in self._watched if count >= _MANY and self._steps - each.latest_step > 2 * count]

    def _discover(self, leaves: set[int] | None) -> None:
        """Watch the optimizers that hold any of these tensors, or else all, ahead of their first step."""
        census = None
        if self._candidates is None and (census := self._budget.spend(Census)) is not None:
            self._candidates = list(map(weakref.ref, census.optimizers))
        waiting = []
        for reference in self._candidates or ():
            params = [] if (optimizer := reference()) is None else trained_parameters([optimizer])
            if optimizer is None or not params or _ATTRIBUTE in vars(optimizer):
                continue
            if any(map(nn.parameter.is_lazy, params)) or (leaves is not None and leaves.isdisjoint(map(id, params))):
                waiting.append(reference)
            else:
                self._watch(optimizer, census)
        self._candidates = waiting

    def on_new_parameter(self) -> None:
        """The script builds a model, for which it may need the memory of one that it has let go of."""
        if self._has_new_steps and not self._stepping and running_node() is None:
            self._has_new_steps = False
            self._budget.spend(self._drop_abandoned)

    def _drop_abandoned(self) -> None:
        dropped: list[Watched] = []
        references = [weakref.ref(watched) for watched in self._watched]
        for index in range(len(references)):
            self._watched[index].on_drop = dropped.append
        self._watched = []
        self._unbegun = []
        self._end_trace([])
        gc.collect()
        self._watched = [watched for reference in references if (watched := reference()) is not None]
        for watched in self._watched:
            watched.on_drop = None
        if dropped:
            while dropped:
                self._finish(dropped.pop(), is_complete=True)
            gc.collect()
        self._candidates = None
        self._searches_left = _FIRST_BACKWARDS
        self._awaits_forward = True

    # Forward and backward.

    def wants_forward(self, module: nn.Module) -> bool:
        """This runs for every call of a module."""
        if torch.is_grad_enabled():
            return self._awaits_forward or (self._trial is not None and self._trial() is module)
        if self._awaits_forward and self._options.guards and module.training:
            return True
        return self._steps > 0 and not self._passes.is_tracing and self._passes.wants_validation(self._steps)

    def on_forward(self, module: nn.Module) -> None:
        if running_node() is not None or is_transformed():
            return
        if not torch.is_grad_enabled() and self._steps and self._passes.wants_validation(self._steps):
            self._passes.start_validation(self._steps)
        if not (torch.is_grad_enabled() or (self._awaits_forward and module.training)):
            return
        self._awaits_forward = False
        self._trial = None
        if self._options.guards:
            if self._candidates is None:
                self._discover(None)
                if not self._watched:  # This is a trial of the model, ahead of its optimizer.
                    self._candidates = None
                    self._trial = weakref.ref(module)
            for watched in self._unbegun:
                watched.begin(before_forward=True)
        self._unbegun = []
        if not self._passes.has_seen_backward:
            self._passes.start()

    def _trace_if_wanted(self) -> None:
        if self._passes.is_compiled:
            if not self._options.guards:
                self._hooks.remove_forward_hook()
        elif any(watched.is_inspecting and watched.checks.wants_trace() for watched in self._watched):
            self._passes.start()

    def _end_trace(self, losses: list[Tensor]) -> Trace | None:
        whole, seen = self._passes.stop()
        if seen is not None and (unused := unused_noise(seen, losses)):
            self._tell_of_noise(unused)
        return whole

    def _tell_of_noise(self, places: dict[nn.Module, str]) -> None:
        """A generator's samples are often drawn in training mode on purpose."""
        for watched in self._watched:
            training = watched.training
            trained = set(map(id, training.parameters()))
            modules = set(all_modules([trained_part(root, trained) for root in training.modules]))
            module = next((module for module in places if module in modules), None)
            if module is not None and training.steps and not watched.checks.has_adversary:
                training.findings.add(
                    "train_mode",
                    f"A pass without gradients, whose result no loss uses, runs with dropout or batch statistics in "
                    f"training mode ({places[module]}). Call model.eval() before validating and model.train() "
                    "afterwards, and pass training=self.training to F.dropout.",
                )
                watched.tell()

    def before_backward(self, tensors: Any, has_seed: bool) -> None:
        losses = list(tensors_in(tensors))
        trace = self._end_trace(losses)
        self._passes.has_seen_backward = True
        place = place_of()
        graphs = [LossGraph(loss, place, trace) for loss in losses]
        leaves = functools.cache(lambda: [leaf for graph in graphs for leaf in graph.leaves.values()])
        if self._searches_left and self._candidates != []:
            self._searches_left -= 1
            self._discover(set(map(id, leaves())))
        is_inspected = any(watched.is_inspecting for watched in self._watched)
        is_number = len(losses) == 1 and losses[0].numel() == 1 and not (has_seed or is_dtensor(losses[0]))
        value = losses[0].detach().clone() if is_number and losses[0].is_floating_point() else None
        is_for_inputs = not is_inspected or not all(isinstance(leaf, nn.Parameter) for leaf in leaves())
        self._backward = Backward(value, place, self._steps, is_for_inputs)
        for watched in self._watched:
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
        for watched in self._watched:
            watched.after_backward(self._backward)
        self._trace_if_wanted()

    def on_clip(self, params: list[Tensor], max_norm: Any, norm: Tensor | None) -> None:
        if isinstance(max_norm, Tensor) or not math.isfinite(float(max_norm)):  # It only measures.
            return
        ids = set(map(id, params))
        for watched in self._watched:
            trained = watched.training.parameters()
            if not ids.isdisjoint(map(id, trained)):
                is_whole = type(norm) is Tensor and all(id(param) in ids for param in trained if param.grad is not None)
                kept = norm.detach().clone() if is_whole and norm is not None else None
                watched.history.note_clip(Clip(float(max_norm), kept, place_of()))

    def on_batch(self, iterator: Any, batch: Any) -> None:
        self._loaders.on_batch(iterator, self._steps)

    # The optimizer's step.

    def before_scaler_step(self, scaler: Any, optimizer: Optimizer) -> None:
        if scaler.is_enabled() and "param_groups" in vars(optimizer) and trained_parameters([optimizer]):
            self._end_trace([])
            watched = self._watch(optimizer)
            device = watched.training.device()
            watched.scale = scaler.scale(torch.ones((), device=device)).to(wide_dtype(device))
            watched.is_scaled = not has_unscaled(scaler, optimizer)

    def after_scaler_step(self, optimizer: Optimizer) -> None:
        watched = vars(optimizer).get(_ATTRIBUTE)
        if watched is not None and watched.scale is not None:
            watched.enter_step()
            watched.judge(will_step=False)
            self._conclude(watched)

    def before_step(self, optimizer: Optimizer, has_closure: bool, frames: Iterator[FrameType]) -> bool:
        """Return whether this step is watched. One inside another optimizer's step is part of that."""
        own, *outer = frames
        thread = threading.get_ident()
        if (stepping := self._stepping.get(thread)) is not None and stepping[0] in outer:
            stepping[1].cover(optimizer)
            return False
        self._stepping.pop(thread, None)  # That step has raised an error.
        if not trained_parameters([optimizer]):
            return False
        if not has_closure:
            self._end_trace([])
        watched = self._watch(optimizer)
        self._stepping[thread] = own, watched
        watched.enter_step()
        if not has_closure:
            watched.judge()
        return True

    def before_closure(self, optimizer: Optimizer) -> None:
        if not vars(optimizer)[_ATTRIBUTE].is_judged:
            self._trace_if_wanted()

    def after_closure(self, optimizer: Optimizer, result: Any) -> None:
        watched = vars(optimizer)[_ATTRIBUTE]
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
            watched.history.note_use()

    def after_step(self, optimizer: Optimizer, frames: Iterator[FrameType]) -> None:
        thread = threading.get_ident()
        if (stepping := self._stepping.get(thread)) is not None and stepping[0] is next(frames):
            del self._stepping[thread]
            if stepping[1].is_judged:
                self._conclude(stepping[1])

    def _conclude(self, watched: Watched) -> None:
        if watched.checks.has_adversary and watched.history.backwards:
            for other in self._watched:
                other.history.note_use_by_adversary(watched.history.backwards[-1])
        watched.conclude()
        self._steps += 1
        watched.latest_step = self._steps
        self._has_new_steps = True
        if self._options.guards:
            self._awaits_forward = True
            self._unbegun = [*(each for each in self._unbegun if each is not watched), watched]
        self._trace_if_wanted()
