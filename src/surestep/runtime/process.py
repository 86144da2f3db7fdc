"""Knows the process that imported surestep, and finds objects in it."""

import gc
import os

_IMPORTED_BY = os.getpid()


def in_forked_child() -> bool:
    return os.getpid() != _IMPORTED_BY


def instances_of(kind: type) -> list:
    """Search all objects for those of a class and its subclasses. It misses what `gc.freeze` has set aside."""
    kinds = [kind]
    for known in kinds:
        kinds += known.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
