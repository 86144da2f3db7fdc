"""Knows the process that imported surestep."""

import os

_IMPORTED_BY = os.getpid()


def in_forked_child() -> bool:
    return os.getpid() != _IMPORTED_BY
