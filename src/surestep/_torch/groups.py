"""This process's groups: how many collectives they have begun, their store, and how to close them."""

import contextlib
import datetime
from collections.abc import Iterable
from typing import Any

import torch

_UNUSED_TAG = 2**30 - 1


def process_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map)


def collectives_begun(groups: Iterable[Any]) -> int:
    count = 0
    for group in groups:
        try:  # noqa: SIM105
            count += group._get_sequence_number_for_group()
        except RuntimeError:  # Not every backend counts.
            pass
    return count


def store_of(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def disconnect(group: Any) -> None:
    """Make this rank's collectives on the group fail, now and later. On gloo, the other ranks' fail too."""
    backend = torch.distributed.get_backend(group)
    if "gloo" in backend and group.size() > 1:
        with contextlib.suppress(RuntimeError):  # gloo has no abort, but a wait that times out closes all its sockets.
            never_sent = group.recv([torch.empty(1, device="cpu")], (group.rank() + 1) % group.size(), _UNUSED_TAG)
            never_sent.wait(datetime.timedelta(milliseconds=1))
    if "nccl" in backend:
        with contextlib.suppress(RuntimeError):
            group.abort()


def is_lost_connection(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError."""
    return isinstance(error, torch.distributed.DistError) or (
        type(error) is RuntimeError and any(sign in str(error) for sign in ("gloo/transport", "pair closure"))
    )
