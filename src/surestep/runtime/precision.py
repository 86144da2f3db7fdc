"""IEEE float32 inside a block, and the user's own settings again after it.

torch's flags are global to the process and form a tree: generic → cuda, mkldnn → matmul, conv, rnn. A child that was
set beats its parent. Beside the tree live the old settings, whose getters raise when the two disagree.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from surestep._torch import flags
from surestep._torch.flags import Flag, get_precision, set_precision
from surestep.runtime.eager import eager

_PARENTS: list[Flag] = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_CUDNN: list[Flag] = [("cuda", "conv"), ("cuda", "rnn")]
_MATMUL: list[Flag] = [("cuda", "matmul"), ("mkldnn", "matmul")]
_LEAVES: list[Flag] = [*_MATMUL, *_CUDNN, ("mkldnn", "conv"), ("mkldnn", "rnn")]


@dataclass
class _Settings:
    stored: dict[Flag, str]
    # cuDNN's flags start at a value that follows the parents and otherwise means TF32. It cannot be written back.
    untouched: list[Flag]
    matmul_precision: str
    cudnn_allow_tf32: bool
    onednn_allow_tf32: bool | None


_answer_cudnn_reads = eager(flags.replace_cudnn_getter)


def _lenient_cudnn_getter() -> bool:
    """torch's getter raises while untouched flags inherit IEEE, and the only cure it offers is to write them."""
    try:
        return flags.get_cudnn_allow_tf32()
    except RuntimeError:
        return get_precision(("cuda", "conv")) == "tf32"


@eager
def _force_ieee() -> _Settings:
    """Set every flag to IEEE, and return what was there."""
    stored = {}
    for flag in _PARENTS:  # Getters fall back on the parent, so a child shows what it stores only under empty parents.
        stored[flag] = get_precision(flag)
        set_precision(flag, "none")
    stored |= {flag: get_precision(flag) for flag in _LEAVES}
    for flag in _PARENTS:
        set_precision(flag, "ieee")
    untouched = [flag for flag in _CUDNN if stored[flag] == "tf32" and get_precision(flag) == "ieee"]
    for flag in _LEAVES:
        if flag not in untouched:
            set_precision(flag, "ieee")

    try:
        cudnn_allow_tf32 = flags.get_cudnn_allow_tf32()
    except RuntimeError:  # It disagrees with IEEE.
        cudnn_allow_tf32 = True
    onednn_allow_tf32: Any = torch.backends.mkldnn.allow_tf32  # None in builds without Intel GPU support.
    found = _Settings(stored, untouched, torch.get_float32_matmul_precision(), cudnn_allow_tf32, onednn_allow_tf32)

    # The old settings follow, because Inductor and cudnn.flags() still read them.
    torch.set_float32_matmul_precision("highest")
    if not untouched:
        flags.set_cudnn_allow_tf32(False)
    if onednn_allow_tf32:
        flags.set_onednn_allow_tf32(False)
    return found


@eager
def _restore(found: _Settings) -> None:
    # The old settings go first, since they overwrite leaves.
    torch.set_float32_matmul_precision(found.matmul_precision)
    if found.onednn_allow_tf32 is not None:
        flags.set_onednn_allow_tf32(found.onednn_allow_tf32)
    for flag in _PARENTS:
        set_precision(flag, "none")
    untouched = found.untouched
    if not untouched or any(get_precision(flag) != "tf32" for flag in untouched):  # The block may have written them.
        flags.set_cudnn_allow_tf32(found.cudnn_allow_tf32)
        untouched = []
    else:
        flags.set_cudnn_allow_tf32_alone(found.cudnn_allow_tf32)
    for flag, value in found.stored.items():
        if flag not in untouched:
            set_precision(flag, value)


class _OpenBlocks:
    """The open blocks of all threads. The first saves the user's settings and the last restores them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: list[int] = []
        self._users_settings: _Settings | None = None

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        thread = threading.get_ident()
        outer_settings = None
        with self._lock:
            if not self._threads:
                self._users_settings = _force_ieee()
                if self._users_settings.untouched:
                    _answer_cudnn_reads(_lenient_cudnn_getter)
            elif any(get_precision(flag) != "ieee" for flag in _LEAVES):  # An enclosing block changed a flag.
                outer_settings = _force_ieee()
            self._threads.append(thread)
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(thread)
                if not self._threads:
                    assert self._users_settings is not None
                    if self._users_settings.untouched:
                        _answer_cudnn_reads(None)
                    _restore(self._users_settings)
                elif outer_settings is not None and set(self._threads) == {thread}:
                    _restore(outer_settings)


_open_blocks = _OpenBlocks()


@contextlib.contextmanager
def autocast_suspended() -> Iterator[None]:
    # Entering autocast(enabled=False) would keep an inner autocast from dropping its cached copies of the weights.
    enabled = [device for device in flags.autocast_device_types() if torch.is_autocast_enabled(device)]
    for device in enabled:
        torch.set_autocast_enabled(device, False)
    try:
        yield
    finally:
        for device in enabled:
            torch.set_autocast_enabled(device, True)


def exact_matmuls() -> contextlib.AbstractContextManager[None]:
    """Keep TF32 out of matmuls. `full_precision()` takes long, so this enters it only if a flag allows that."""
    is_exact = all(get_precision(flag) in ("ieee", "none") for flag in _MATMUL)
    return contextlib.nullcontext() if is_exact else full_precision()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Run float32 matmuls, convolutions and RNNs in IEEE float32 on every backend, and suspend an enclosing autocast.

    A context manager and a decorator. On exit, every precision setting is as it was, whether it was made through
    `allow_tf32`, `set_float32_matmul_precision` or `fp32_precision`. Blocks may nest, and may overlap across threads.
    torch's flags belong to the process, so all threads compute in IEEE float32 while any block is open.

    Example:
        >>> import torch
        >>> with full_precision():
        ...     product = torch.randn(64, 64) @ torch.randn(64, 64)
    """
    with _open_blocks.hold(), autocast_suspended():
        yield
