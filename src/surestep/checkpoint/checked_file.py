"""Files that are replaced atomically and that notice damage.

Each is what `torch.save` writes, a zip archive, with a checksum of all its bytes as the archive's comment.
`torch.load` checks nothing, so without it a flipped bit would load as a weight.
"""

import collections
import contextlib
import glob
import io
import os
import pickle
import re
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from surestep.runtime.errors import DamagedFile
from surestep.runtime.text import warn
from surestep.runtime.trees import map_tensors

_MARK = b"surestep crc32 "
_COMMENT_SIZE = len(_MARK) + 8
_BLOCK = 2**22
_PARTIAL = ".partial"
_UNSTORABLE = (pickle.PickleError, AttributeError, TypeError)


def checksum(path: Path, ignore_last: int = 0) -> int:
    remaining, result = path.stat().st_size - ignore_last, 0
    with path.open("rb") as file:
        while remaining > 0 and (block := file.read(min(_BLOCK, remaining))):
            result, remaining = zlib.crc32(block, result), remaining - len(block)
    return result


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems have no such call.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _plain(value: Any) -> Any:
    """Turn NumPy's scalars, which schedules often produce as values and as keys, into Python's."""
    if type(value) in (dict, collections.Counter):
        return type(value)(dict(map_tensors(_plain, list(value.items()), (dict, np.generic, np.ndarray))))
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _unsafe_object(error: Exception) -> str:
    found = re.search(r"GLOBAL ([\w.]+)", str(error))
    return found[1] if found else "an object"


def unstorable_in(content: Any) -> str | None:
    """Name an object that a checkpoint cannot hold, if there is one."""
    try:
        torch.save(_plain(map_tensors(lambda _: None, content)), file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except _UNSTORABLE as error:
        return _unsafe_object(error)
    return None


def warn_if_unstorable(owner: str, content: Any) -> None:
    if (found := unstorable_in(content)) is not None:
        warn(
            f"{owner} holds {found}, which cannot be loaded safely, so `save` will refuse it. Allow its type with "
            "torch.serialization.add_safe_globals, or keep it out of the state dict."
        )


def write(path: Path, content: Any) -> None:
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 32}{_PARTIAL}"):  # From a killed run.
        leftover.unlink(missing_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{_PARTIAL}")
    try:
        _write_in_place(partial, _plain(content), path)
        os.replace(partial, path)
    except _UNSTORABLE as error:
        raise TypeError(
            f"Nothing was saved: the checkpoint would hold {_unsafe_object(error)}, which cannot be loaded safely. "
            "Keep to tensors, numbers, strings, lists and dicts in `extras`, `stateful` and the scheduler's state."
        ) from error
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError.
        reason = next((e for e in (error, error.__context__) if isinstance(e, OSError)), None)
        if reason is None:
            raise
        message = f"Could not write the checkpoint: {reason.strerror or reason}. The previous one is unchanged"
        raise OSError(reason.errno, message, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def _write_in_place(path: Path, content: Any, replaces: Path) -> None:
    with path.open("w+b") as file:
        if replaces.is_file():
            shutil.copymode(replaces, path)  # Before there is anything to read.
        torch.save(content, file)
        file.seek(-2, os.SEEK_END)  # An archive ends with the length of its comment.
        file.write(_COMMENT_SIZE.to_bytes(2, "little"))
        file.flush()
        file.write(b"%s%08x" % (_MARK, checksum(path)))
        file.flush()
        os.fsync(file.fileno())
    torch.load(
        path, map_location="cpu", weights_only=True, mmap=True
    )  # What can't be loaded must not replace what can.


def damaged(path: Path, how: str) -> DamagedFile:
    return DamagedFile(f"The checkpoint file {path} is {how}. Load an earlier checkpoint, or copy this one again.")


def last_bytes(path: Path) -> bytes:
    """They hold the checksum, so they tell two files apart."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _COMMENT_SIZE))
        return file.read()


def read(path: Path) -> Any:
    if (comment := last_bytes(path)).startswith(_MARK):
        if comment != b"%s%08x" % (_MARK, checksum(path, _COMMENT_SIZE)):
            raise damaged(path, "corrupted: its checksum is wrong")
    elif not _is_sound_archive(path):
        raise damaged(path, "truncated, corrupted, or no checkpoint at all")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds {_unsafe_object(error)}, and surestep unpickles no arbitrary objects. If you trust the "
            "file, allow that type with torch.serialization.add_safe_globals."
        ) from error
    except RuntimeError as error:
        raise damaged(path, "no checkpoint, or a corrupted one") from error


def _is_sound_archive(path: Path) -> bool:
    """Accept `torch.save(step.state_dict(), path)`, which has only the archive's own checksums."""
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            file.seek(-2, os.SEEK_END)
            return not archive.comment and file.read() == b"\0\0" and archive.testzip() is None
    except (zipfile.BadZipFile, OSError, ValueError, EOFError, RuntimeError, zlib.error):
        return False
