"""Plain `torch.compile` of the model, where the step cannot be one graph."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parallel import DistributedDataParallel

import surestep._torch.compiler as compiler
from surestep._torch.modules import is_compiled
from surestep.steps.compiling.graph import inductor_options
from surestep.steps.compiling.notices import MOST_GRAPHS, MustRunEagerly, Notices
from surestep.steps.compiling.trial import Results, Trial


def _refuse_double_backward(_: Any) -> None:
    """A backward hook that refuses `create_graph=True`.

    A compiled piece would raise later, or silently leave a term out.
    """
    if torch.is_grad_enabled():
        raise MustRunEagerly("The loss differentiates the model, which plain torch.compile cannot follow")


def _with_gradients(run: Callable[..., Any], inputs: Sequence[Any]) -> Results:
    """Return a graph's outputs and its gradients for fixed seeds, to compare two versions of it."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):  # Checkpointing must not see these.
        outputs = [output for output in run(*inputs) if isinstance(output, Tensor)]
    leaves = [item for item in inputs if isinstance(item, Tensor) and item.requires_grad]
    live = [output for output in outputs if output.grad_fn is not None and output.is_floating_point()]
    outputs = [out.nan_to_num(math.nan, math.inf, 0) if out.is_floating_point() else out for out in outputs]  # Masks.
    if not (live and leaves):
        return outputs
    seeds = [torch.arange(out.numel(), device=out.device).view(out.shape).cos().to(out.dtype) for out in live]
    with torch.autocast(live[0].device.type, enabled=False):
        return [*outputs, *torch.autograd.grad(live, leaves, seeds, allow_unused=True, materialize_grads=True)]


class _Piece:
    """One of the model's graphs. It runs compiled once that has matched eager execution, and otherwise eagerly."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], notices: Notices, device: torch.device) -> None:
        self._eager = module
        self._notices = notices
        self._device = device
        self._compiled: Callable[..., Any] | None = None
        self._is_checked = False
        try:
            self._compiled = compiler.inductor(module, inputs, inductor_options(device) | {"cpp_wrapper": False})
        except Exception as error:
            if compiler.is_restart(error):
                raise
            notices.stopped(*compiler.what_stopped(error))

    def _check(self, compiled: Callable[..., Any], inputs: Sequence[Any]) -> None:
        try:
            trial = Trial(lambda *copies: _with_gradients(compiled, copies), inputs, self._device)
            eager = Trial(lambda *copies: _with_gradients(self._eager, copies), inputs, self._device)
            difference = trial.disagreement(eager.results, eager.inputs_as_left)
        except Exception as error:
            self._notices.stopped(*compiler.what_stopped(error))
            self._compiled = None
            return
        if difference:
            self._notices.disagreed(difference)
            self._compiled = None
        self._is_checked = difference == 0

    def __call__(self, *inputs: Any) -> Any:
        if self._compiled is not None and not self._is_checked:
            self._check(self._compiled, inputs)
        run = self._compiled if self._compiled is not None and self._is_checked else self._eager
        outputs = run(*inputs)
        # An eager piece refuses too, so that all ranks repeat the pass, whichever of them could compile.
        for node in {getattr(output, "grad_fn", None) for output in outputs} - {None}:
            node.register_prehook(_refuse_double_backward)  # type: ignore[union-attr]
        return outputs


def _callable_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules to compile, looking inside DDP and containers without a forward."""
    if isinstance(module, DistributedDataParallel) or type(module).forward is nn.Module.forward:
        for child in module.children():
            yield from _callable_modules(child)
    elif not is_compiled(module):
        yield module


class Pieces:
    """Compiles the model alone, with graph breaks allowed.

    The loss function stays uncompiled, so that its form can be seen.
    """

    def __init__(self, model: nn.Module, notices: Notices, device: torch.device) -> None:
        self._notices = notices
        announced = False

        def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            nonlocal announced
            if not announced:
                announced = True
                notices.compiling("the model")
            return _Piece(module, inputs, notices, device).__call__

        self._calls = {each: compiler.compiled_call(each, backend) for each in _callable_modules(model)}

    def switch_off(self, error: BaseException) -> None:
        self._notices.stopped(*compiler.what_stopped(error))
        self._calls = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with compiler.compiling(whole=False, limit=MOST_GRAPHS), compiler.called_through(self._calls):
            yield
