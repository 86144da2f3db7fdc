"""Lets the model run without leaving a trace."""

import contextlib
from collections.abc import Callable, Iterator

from surestep._torch.modules import all_modules, own_parameters
from surestep.engine.engine import Engine, clear_gradients
from surestep.runtime.random_state import RandomState
from surestep.snapshot.module_state import ModuleState


@contextlib.contextmanager
def sandbox(core: Engine, recover: Callable[[], None]) -> Iterator[None]:
    """Start without gradients, and put back gradients, buffers, attributes, modes and random streams."""
    device = core.device()
    modules = all_modules(core.modules)
    leaves = [*core.parameters(), *own_parameters(modules)]
    grads = [leaf.grad for leaf in leaves]
    modes = [module.training for module in modules]
    if core.ranks.group is not None:  # They may be views of DDP's buckets, which a replay fills.
        grads = [grad if grad is None else grad.clone() for grad in grads]
    random = RandomState.capture(device, exact=True)
    buffers = ModuleState(modules, with_weights=True, all_attributes=True)
    try:
        clear_gradients(leaves)
        yield
    except BaseException:
        recover()
        raise
    finally:
        buffers.restore()
        random.restore(device)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode
        for leaf, grad in zip(leaves, grads, strict=True):
            leaf.grad = grad
