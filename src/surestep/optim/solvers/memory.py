"""How much memory a device can still give."""

import contextlib
import os
from pathlib import Path

import torch

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_NOT_WORTH_ASKING = 2**20  # bytes


def available_bytes(device: torch.device) -> int | None:
    """An upper estimate, or None where there is no way to tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device.type != "cpu":
        return None
    # The system grants an allocation that it cannot back, and kills the process later, so trying is no test.
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, IndexError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    with contextlib.suppress(ImportError, OSError):  # As set by `ulimit -v` and `-d`, or by a batch system.
        import resource

        pages = Path("/proc/self/statm").read_text().split()
        for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(max(0, limit - int(used) * resource.getpagesize()))
    return min(limits, default=None)


def require_room(needed: int, device: torch.device, purpose: str, remedy: str) -> None:
    if needed > _NOT_WORTH_ASKING and (available := available_bytes(device)) is not None and needed > available:
        raise MemoryError(
            f"{purpose}, which takes {needed / 2**30:,.1f} GiB, but {device} has {available / 2**30:,.1f} GiB "
            f"available. {remedy}"
        )
