"""Notices options in a parameter group that its optimizer would ignore."""

import difflib
from typing import Any

from torch.optim import Optimizer

from surestep.runtime.text import listing, warn

# Other keys are the user's own or a scheduler's, such as "name" and "initial_lr".
_OPTIONS = (
    *("weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "amsgrad", "maximize", "max_grad_norm"),
    *("bounds", "max_iter", "max_eval", "tolerance_grad", "tolerance_change", "history_size", "line_search_fn"),
    *("full_precision", "no_prox", "state_bits", "ns_steps", "adjust_lr_fn", "learning_rate"),
    *("precondition_frequency", "max_precondition_dim", "max_precond_dim", "shampoo_beta"),
)


def warn_of_foreign_options(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Warn of options that the optimizer lacks, unless they are switched off, as in `weight_decay=0`."""
    ignored = [
        repr(key)
        for key, value in group.items()
        if key not in optimizer.defaults
        and not (value is None or (isinstance(value, int | float) and not value))
        and difflib.get_close_matches(str(key), _OPTIONS, cutoff=0.88)
    ]
    if ignored:
        warn(
            f"{type(optimizer).__name__} has no option {listing(ignored)}, and ignores it in this parameter group. "
            f"Leave it out, or use an optimizer that has it. This one has {', '.join(optimizer.defaults)}."
        )
