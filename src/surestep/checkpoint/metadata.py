"""Reads the pickle in which `torch.distributed.checkpoint` describes its shards, without running any code from it."""

import math
import pickle
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata, TensorStorageMetadata

from surestep.checkpoint.checked_file import damaged
from surestep.runtime.text import printable

_ADMITTED = {
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _Refused(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"):
            return PurePath  # Where it was saved, perhaps on another system.
        if name not in _ADMITTED.get(module, ()):
            raise _Refused(f"{module}.{name}")
        return super().find_class(module, name)


def _fits(metadata: Metadata, folder: Path, files: Collection[str]) -> bool:
    """Whether it describes only whole tensors, in the checkpoint's own files, and no more than those can hold."""
    places = metadata.storage_data.values()
    if any(place.relative_path not in files or place.transform_descriptors for place in places):
        return False
    claimed = 0
    for name, tensor in metadata.state_dict_metadata.items():
        # torch would unpickle any other kind of entry without restraint.
        if not (isinstance(name, str) and isinstance(tensor, TensorStorageMetadata)):
            return False
        elements = math.prod(tensor.size)
        if elements < 0 or elements != sum(math.prod(chunk.sizes) for chunk in tensor.chunks):
            return False
        claimed += elements * tensor.properties.dtype.itemsize
    return claimed <= sum((folder / file).stat().st_size for file in files)


def _read(path: Path, files: Collection[str]) -> Metadata:
    with path.open("rb") as file:
        try:
            metadata = _Unpickler(file).load()
            is_sound = isinstance(metadata, Metadata) and _fits(metadata, path.parent, files)
        except _Refused as error:
            message = f"{path} names {error}, and surestep unpickles no arbitrary objects. Use another checkpoint."
            raise ValueError(printable(message)) from None
        except Exception as error:  # A malformed pickle can raise anything.
            raise damaged(path, "malformed") from error
    if not is_sound:
        raise damaged(path, "malformed: it describes other tensors than its folder holds")
    return metadata


class CheckedReader(FileSystemReader):
    """Reads the shards that the metadata at `path` describes. They must lie in `files`, beside it."""

    def __init__(self, path: Path, files: Collection[str]) -> None:
        super().__init__(path.parent)
        self._metadata = _read(path, files)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata
