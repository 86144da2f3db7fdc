"""Files that are replaced atomically and that notice damage.

Each is what `torch.save` writes, a zip archive, with a checksum of all its bytes as the archive's comment.
`torch.load` checks nothing, so without it a flipped bit would load as a weight.
"""

import contextlib
import glob
import os
import pickle
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from surestep.checkpoint import storable
from surestep.runtime.errors import DamagedFile
from surestep.runtime.text import printable

_MARK = b"surestep crc32 "
_COMMENT_SIZE = len(_MARK) + 8
_BLOCK = 2**22
_PARTIAL = ".partial"
_BAD_ARCHIVE = (zipfile.BadZipFile, OSError, ValueError, EOFError, RuntimeError, zlib.error)
_BYTES_BETWEEN_RECORDS = 2**16  # Headers and alignment, generously.


def checksum(path: Path, ignore_last: int = 0) -> int:
    remaining = path.stat().st_size - ignore_last
    result = 0
    with path.open("rb") as file:
        while remaining > 0 and (block := file.read(min(_BLOCK, remaining))):
            result = zlib.crc32(block, result)
            remaining = remaining - len(block)
    return result


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems have no such call.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _unstorable(found: str) -> TypeError:
    return TypeError(
        f"Nothing was saved: the checkpoint would hold {found}, which cannot be loaded safely. {storable.REMEDY}"
    )


def write(path: Path, content: Any) -> None:
    if (found := storable.oversized_in(content)) is not None:
        raise _unstorable(found)
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 32}{_PARTIAL}"):  # From a killed run.
        leftover.unlink(missing_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{_PARTIAL}")
    try:
        _write_in_place(partial, storable.without_numpy_scalars(content), path)
        os.replace(partial, path)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise _unstorable(storable.unstorable_in(content) or "an object") from error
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
    # What can't be loaded must not replace what can.
    torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def damaged(path: Path, how: str) -> DamagedFile:
    message = f"The checkpoint file {path} is {how}. Load an earlier checkpoint, or copy this one again."
    return DamagedFile(printable(message))


def last_bytes(path: Path) -> bytes:
    """Return the end of the file. It holds the checksum, so it tells two files apart."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _COMMENT_SIZE))
        return file.read()


def is_ours(path: Path) -> bool:
    return last_bytes(path).startswith(_MARK)


def read(path: Path) -> Any:
    if not _has_sound_layout(path):
        raise damaged(path, "truncated, corrupted, or no checkpoint at all")
    if is_ours(path):
        if last_bytes(path) != b"%s%08x" % (_MARK, checksum(path, _COMMENT_SIZE)):
            raise damaged(path, "corrupted: its checksum is wrong")
    elif not _has_sound_records(path):
        raise damaged(path, "truncated, corrupted, or no checkpoint at all")
    return _load(path, mmap=False)


def peek(path: Path) -> Any:
    """Like `read`, but the tensors' values are neither read nor checked, so it is quick for any size."""
    with contextlib.suppress(*_BAD_ARCHIVE):
        if _has_sound_layout(path):
            with zipfile.ZipFile(path) as archive:
                archive.read(archive.infolist()[0])  # The pickle, whose own checksum this verifies.
            return _load(path, mmap=True)
    return read(path)


def _load(path: Path, *, mmap: bool) -> Any:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds {storable.unsafe_object(error)}, and surestep unpickles no arbitrary objects. If you trust "
            "the file, allow that type with torch.serialization.add_safe_globals."
        ) from error
    except OSError:
        raise
    except MemoryError as error:
        raise ValueError(f"{path} needs more memory than there is. Free some, or use another checkpoint.") from error
    except Exception as error:  # A malformed pickle can raise anything.
        raise damaged(path, "no checkpoint, or a corrupted one") from error
    if (found := storable.oversized_in(content)) is not None:
        raise ValueError(f"{path} holds {found}, so surestep did not write it. Use another checkpoint.")
    return content


def _has_sound_layout(path: Path) -> bool:
    """Whether the records fill the file. Compressed ones could unpack to any size, and torch writes none."""
    try:
        with zipfile.ZipFile(path) as archive:
            sizes = [record.file_size for record in archive.infolist()]
    except PermissionError:
        raise
    except _BAD_ARCHIVE:
        return False
    return bool(sizes) and 0 <= path.stat().st_size - sum(sizes) <= _BYTES_BETWEEN_RECORDS * len(sizes)


def _has_sound_records(path: Path) -> bool:
    """Accept `torch.save(step.state_dict(), path)`, which has only the archive's own checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return not archive.comment and last_bytes(path).endswith(b"\0\0") and archive.testzip() is None
    except _BAD_ARCHIVE:
        return False
