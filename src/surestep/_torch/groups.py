"""This process's groups, and how many collectives they have begun."""

from collections.abc import Iterable
from typing import Any

import torch

from surestep._torch.features import Feature

_feature = Feature("training on several ranks")


@_feature
def process_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map)


@_feature
def collectives_begun(groups: Iterable[Any]) -> int:
    count = 0
    for group in groups:
        try:  # noqa: SIM105
            count += group._get_sequence_number_for_group()
        except RuntimeError:  # Not every backend counts.
            pass
    return count


def is_lost_connection(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError."""
    return isinstance(error, torch.distributed.DistError) or (
        type(error) is RuntimeError and any(sign in str(error) for sign in ("gloo/transport", "pair closure"))
    )
