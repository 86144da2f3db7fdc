"""Chooses between a loop's serial and threaded form, and keeps Numba's threads from disturbing torch's."""

import threading
from collections.abc import Callable

import numba
import torch

from surestep.runtime.process import in_forked_child

# Below this much work, waking threads costs more than it saves.
_THREADED_FROM = 2**17

# Numba's fallback threading layer aborts the process when two threads enter it.
_threads_in_use = threading.Lock()


def run(forms: tuple[Callable[..., None], Callable[..., None]], work: int, *args: object) -> None:
    serial, threaded = forms
    if work < _THREADED_FROM:
        serial(*args)
        return
    wanted = torch.get_num_threads()
    count = min(wanted, numba.config.NUMBA_NUM_THREADS)
    # GNU OpenMP does not survive a fork.
    if count == 1 or in_forked_child() or not _threads_in_use.acquire(blocking=False):
        serial(*args)
        return
    try:
        users_count = numba.get_num_threads()
        if users_count != count:
            numba.set_num_threads(count)
        try:
            threaded(*args, count)
        finally:
            if users_count != count:
                numba.set_num_threads(users_count)
    finally:
        _threads_in_use.release()
        if torch.get_num_threads() != wanted:  # Starting Numba's threads resets the count that OpenMP shares.
            torch.set_num_threads(wanted)
