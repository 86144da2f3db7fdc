"""Which way of differentiating is cheaper. Work is counted and never timed, so that a run repeats its bits."""

import functools

from surestep.calculus import jets, nested
from surestep.calculus.jets import Key

# Uncompiled, an activation's forward rule takes several kernels where its backward takes one.
_EAGER_PENALTY = 1.15


@functools.lru_cache(256)
def is_forward_cheaper(wanted: tuple[Key, ...], columns: int, outputs: int, is_compiled: bool) -> bool:
    """Both costs are in calls of the function, the one call that both need included."""
    forward = 1 + sum(columns if key == jets.GRADIENT else 1 for key in jets.needed_for(wanted))
    # A backward pass goes through all the passes before it.
    differentiated = {key[:-1] for key in nested.steps_for(wanted, columns)}
    backward = 1 + outputs * sum(2 ** len(key) for key in differentiated)
    return forward * (1 if is_compiled else _EAGER_PENALTY) <= backward
