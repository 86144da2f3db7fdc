"""Logic on flags that are Python's booleans, or tensors that only an accelerator can read without a wait."""

from collections.abc import Iterable

from torch import Tensor

Flag = Tensor | bool


def any_of(flags: Iterable[Flag]) -> Flag:
    """The result is a tensor only if the booleans do not decide it."""
    found: Flag = False
    for flag in flags:
        if isinstance(flag, Tensor):
            found = found | flag.to(found.device) if isinstance(found, Tensor) else flag
        elif flag:
            return True
    return found


def none_of(flags: Iterable[Flag]) -> Flag:
    found = any_of(flags)
    return ~found if isinstance(found, Tensor) else not found


def all_of(flags: Iterable[Flag]) -> Flag:
    return none_of(none_of([flag]) for flag in flags)


def unless(flag: Flag, exception: Flag) -> Flag:
    if isinstance(exception, Tensor):
        return ~exception & flag
    return False if exception else flag
