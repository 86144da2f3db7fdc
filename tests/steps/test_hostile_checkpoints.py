"""No checkpoint runs code, and none takes much more time or memory than its size."""

import copy
import functools
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import BytesStorageMetadata

from surestep.checkpoint import checked_file
from surestep.cli import main
from tests.ranks.checkpoints import build as build_for_the_sample
from tests.support.launch import environment
from tests.support.steps import build
from tests.support.tensors import assert_identical, run_python

SAMPLE = Path(__file__).parents[1] / "samples" / "sharded_checkpoint_v1"


def edited_sample(folder, edit_metadata=None, **index_entries):
    """The checksums are those of the edited files."""
    shutil.copytree(SAMPLE, folder)
    index = torch.load(folder / "index.pt")
    path = folder / index["shards"] / ".metadata"
    if edit_metadata is not None:
        metadata = pickle.loads(path.read_bytes())
        edited = edit_metadata(metadata) or metadata
        path.write_bytes(edited if isinstance(edited, bytes) else pickle.dumps(edited))
        index["checksums"][".metadata"] = checked_file.checksum(path)
    checked_file.write(folder / "index.pt", index | index_entries)
    return folder


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def first(entries):
    return next(iter(entries.values()))


def grow(metadata):
    tensor = first(metadata.state_dict_metadata)
    tensor.size = torch.Size([10**11])
    tensor.chunks = tensor.chunks[:1]
    tensor.chunks[0].sizes = tensor.size


EDITS = {
    "a call": (lambda _: Call(os.mkdir, "ran"), "names posix.mkdir"),
    "a call inside": (lambda metadata: setattr(metadata, "planner_data", Call(os.mkdir, "ran")), "names posix.mkdir"),
    "one of torch's": (lambda _: Call(torch.save, 1, "ran"), "names torch.serialization.save"),
    "a dotted name": (lambda _: b"\x80\x04ctorch.serialization\nos.mkdir\n(Vran\ntR.", "os.mkdir"),
    "a pickled entry": (
        lambda metadata: metadata.state_dict_metadata.update({"model/0.weight": BytesStorageMetadata()}),
        "BytesStorageMetadata",
    ),
    "another file": (lambda metadata: setattr(first(metadata.storage_data), "relative_path", "../x"), "malformed"),
    "a missing piece": (lambda metadata: first(metadata.state_dict_metadata).chunks.clear(), "malformed"),
    "an enormous tensor": (grow, "malformed"),
    "no metadata": (lambda _: [1], "malformed"),
    "no pickle": (lambda _: b"words", "malformed"),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_sharded_folders_metadata_is_only_data(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    edit, message = EDITS[name]
    folder = edited_sample(tmp_path / "ck", edit)
    step = build_for_the_sample(None)[0]
    before = copy.deepcopy(step.state_dict())
    with pytest.raises(ValueError, match=message):
        step.load(folder)
    assert_identical(step.state_dict(), before)
    assert (main(["export", "ck", "out.safetensors"]), message in capsys.readouterr().err) == (2, True)
    assert os.listdir() == ["ck"]


def cyclic():
    extras = {"mine": []}
    extras["mine"].append(extras)
    return extras


def doubling():
    return functools.reduce(lambda inner, _: [inner, inner], range(60), 0)


@pytest.mark.parametrize(
    ("extras", "message"),
    [(cyclic, "holds itself"), (doubling, "repeat each other"), (lambda: torch.ones(1).expand(10**11), "400.0 GB")],
)
def test_extras_without_an_end_are_not_saved(tmp_path, extras, message):
    with pytest.raises(TypeError, match=f"Nothing was saved.*{message}"):
        build("SGD").save(tmp_path / "ck", extras())
    assert os.listdir(tmp_path) == []


CAPPED = """
    import os, resource, sys, time
    import surestep.checkpoint.metadata, surestep.cli.export_run
    from surestep.cli import main
    from tests.support.steps import build

    step = build("SGD")
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 500 * 2**20,) * 2)
    sys.stderr = sys.stdout
    for name in sorted(os.listdir()):
        began = time.process_time()
        assert main(["export", name, "out.safetensors"]) == 2, name
        try:
            step.load(name)
        except ValueError:
            assert time.process_time() - began < 3, name
        else:
            raise AssertionError(name)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and sparse files")
def test_oversized_and_malformed_files_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    state = build("SGD").state_dict()
    sparse = torch.sparse_coo_tensor([[0]], [1.0], (10**11,), check_invariants=True)
    states = {
        "cyclic": ({"extras": cyclic()}, "holds itself"),
        "doubling": ({"extras": doubling()}, "repeat each other"),
        "expanded": ({"model": {"weight": torch.ones(1).expand(10**11)}}, "400.0 GB"),
        "sparse": ({"model": {"weight": sparse}}, "would take 400.0 GB"),
        "tied": ({"model": dict.fromkeys(map(str, range(20_000)), torch.ones(10**5))}, "would take 8.0 GB"),
        "model a list": ({"model": [1]}, "model is missing or malformed"),
        "model none": ({"model": None}, "model is missing or malformed"),
        "model numbered": ({"model": {1: torch.ones(1)}}, "model is missing or malformed"),
        "no counters": ({"counters": 3}, "malformed"),
        "allocating": ({"extras": Call(bytearray, 10**11)}, "more memory"),
    }
    expected = {name: message for name, (_, message) in states.items()}
    for name, (entries, _) in states.items():
        torch.save(state | entries, tmp_path / name)
    with (tmp_path / "zeros").open("wb") as file:
        file.seek(400 * 10**9)
        file.write(b"surestep crc32 00000000")
    with zipfile.ZipFile(tmp_path / "compressed", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(2**24))
    expected |= dict.fromkeys(["zeros", "compressed"], "no checkpoint at all")
    edited_sample(tmp_path / "ranks", ranks=10**12)
    edited_sample(tmp_path / "elsewhere", shards="..")
    edited_sample(tmp_path / "enormous", grow)
    expected |= {"ranks": "missing", "elsewhere": "malformed", "enormous": "malformed"}
    lines = run_python(CAPPED, cwd=tmp_path, env=environment()).splitlines()
    for line, name in zip([line for line in lines if line.startswith("surestep")], sorted(expected), strict=True):
        assert expected[name] in line, name
