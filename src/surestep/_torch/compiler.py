"""Dynamo and Inductor. Importing this file imports them, which takes seconds."""

import contextlib
import functools
import itertools
import logging
import re
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from surestep._torch.features import Feature
from surestep._torch.flags import compiling_backward_without_autocast

COMPILING = Feature("compile=True")
with COMPILING.importing():
    import torch._dynamo
    import torch._functorch.config
    from torch._dynamo import pgo
    from torch._prims_common import clone_preserve_strides

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_SETTINGS: dict[str, Any] = {
    "trace_autograd_ops": True,
    # Without these, a hook that is added later is ignored, and NumPy's draws come from torch's stream.
    "skip_nnmodule_hook_guards": False,
    "use_numpy_random_stream": True,
    # A number that changes becomes an input of the graph.
    "allow_unspec_int_on_nn_module": True,
    "specialize_float": False,
    "suppress_errors": False,
    "optimize_ddp": False,
    "record_runtime_overhead": False,
}
_numbers = itertools.count()


def traces_autograd() -> bool:
    """Earlier versions lack the flag, or cannot trace `requires_grad_` under it."""
    return hasattr(torch._dynamo.config, "trace_autograd_ops") and torch.__version__ >= "2.13"


@contextlib.contextmanager
def compiling(*, whole: bool, limit: int) -> Iterator[None]:
    """Dynamo's settings, for the length of one call."""
    config = torch._dynamo.config
    wanted = _SETTINGS | {"trace_autograd_ops": whole, "recompile_limit": limit}
    if whole:  # Hugging Face's one-time messages appear in a graph's eager check.
        once = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
        wanted["ignore_logging_functions"] = config.ignore_logging_functions | once
        wanted["reorderable_logging_functions"] = config.reorderable_logging_functions | {warnings.warn}
    with config.patch({name: wanted[name] for name in wanted if hasattr(config, name)}):
        yield


def with_own_cache(function: Any) -> Any:
    """Dynamo keeps graphs by code object, and what it has seen vary by that object's name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


@COMPILING
def varying_numbers(function: Any) -> set[str]:
    """Return the names of the numbers that Dynamo has seen change between its traces of this function."""
    states = (state for code, state in pgo.get_code_state().items() if code.name == function.__code__.co_name)
    entries = (item for state in states for item in state.automatic_dynamic.items())
    return {name for name, seen in entries if seen.scalar is pgo.auto_dynamic and seen.size is pgo.auto_dynamic}


@COMPILING
def as_inputs(numbers: Collection[str]) -> contextlib.AbstractContextManager[Any]:
    """Dynamo builds an integer from a global into each graph, however often it changes, unless it is listed."""
    listed = [torch.compiler.config.dynamic_sources, *(f"{re.escape(name)}$" for name in sorted(numbers))]
    return torch.compiler.config.patch(dynamic_sources=",".join(filter(None, listed)))  # type: ignore[attr-defined]


@COMPILING
def as_backward() -> contextlib.AbstractContextManager[None]:
    """Mark what is traced inside, so that activation checkpointing still recomputes there."""
    return torch.fx.traceback._set_autograd_backward()


@COMPILING
def from_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs a graph whose guards hold, and otherwise the Python code. It never compiles."""
    return torch._dynamo.run(function)


@COMPILING
def inductor(graph: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    settings = {}
    if any(isinstance(node.meta.get("example_value"), torch.SymFloat) for node in graph.graph.nodes):
        settings["enable_autograd_cache"] = False  # It forgets that a float was built in, and returns the old value.
    with warnings.catch_warnings(), compiling_backward_without_autocast(), torch._functorch.config.patch(settings):
        warnings.simplefilter("ignore")  # They are about torch's own use of torch.
        from torch._inductor.compile_fx import compile_fx

        from surestep._torch.index_checks import IndexChecks

        patches = {"post_grad_custom_post_pass": IndexChecks(), **options}
        return compile_fx(graph, inputs, config_patches=patches)  # type: ignore[return-value]


@functools.cache
def cacheable(*functions: Callable[..., Any]) -> dict[str, Any]:
    """Return the option under which graphs that call one of our functions are cached, until our code changes."""
    newest = max(path.stat().st_mtime_ns for path in Path(__file__).parents[1].rglob("*.py"))
    return {"unsafe_marked_cacheable_functions": {f"{f.__module__}.{f.__name__}": str(newest) for f in functions}}


@COMPILING
def differentiates_custom_function(module: fx.GraphModule, differentiator: Callable[..., Any]) -> bool:
    """Dynamo leaves out the part of a second derivative that goes through a custom function's saved tensors."""
    nodes = [node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes]
    return any(node.target is torch.ops.higher_order.autograd_function_apply for node in nodes) and any(
        node.target is differentiator
        or (node.target is torch.autograd.grad and (node.kwargs.get("create_graph") or any(node.args[4:5])))
        for node in nodes
    )


@COMPILING
def is_restart(error: BaseException) -> bool:
    """Whether a backend asks Dynamo to trace again."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def what_stopped(error: BaseException) -> tuple[str, str | None]:
    """Return the first line of a compiler's error, and the innermost line outside torch that it was tracing."""
    stack = getattr(error, "real_stack", None) or ()
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
    frame = next((frame for frame in reversed(stack) if not frame.filename.startswith(ours)), None)
    inner = getattr(error, "inner_exception", None)
    lines = [line.strip() for line in str(inner or error).splitlines() if line.strip()] or [type(error).__name__]
    detail = next((line.removeprefix("Explanation:") for line in lines if line.startswith("Explanation:")), "")
    reason = f"{lines[0].rstrip('.')}.{detail[:300]}".rstrip(".")
    if "creation function" in reason:
        reason = "A tensor is created with requires_grad=True. Call .requires_grad_() on it instead"
    if "setattr() on Tensor.requires_grad" in reason:
        reason = "The compiler cannot follow an assignment to requires_grad. Call .requires_grad_() instead"
    return reason, frame and f"{Path(frame.filename).name}, line {frame.lineno}"


def twin(tensor: Tensor) -> Tensor:
    """Return a copy that a graph takes for the tensor itself."""
    return clone_preserve_strides(tensor.detach()).requires_grad_(tensor.requires_grad)


@COMPILING
def need_autograd(pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
    """Whether any of these leaves has a history or a hook, which its gradient must pass through."""
    return any(leaf.grad_fn or leaf._backward_hooks or leaf._post_accumulate_grad_hooks for leaf, _ in pairs)


@contextlib.contextmanager
def without_hooks(tensors: Sequence[Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hooks in filter(None, (tensor._backward_hooks for tensor in tensors)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def compiled_call(module: nn.Module, backend: Backend) -> Callable[..., Any]:
    """Like `module.compile()`, which would change the module, and leaves out torch's own layers."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    return torch.compile(with_own_cache(call), backend=backend)


@contextlib.contextmanager
def called_through(calls: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, call in calls.items():
            vars(module)["_compiled_call_impl"] = call
            stack.callback(vars(module).pop, "_compiled_call_impl", None)
        yield
