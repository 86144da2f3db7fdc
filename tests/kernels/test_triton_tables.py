"""The life of device tables across streams and graph captures, with both imitated on the CPU."""

import types
import weakref

import pytest
import torch

from surestep import Adan
from surestep.kernels import backends
from tests.support.tensors import with_grad

tables = pytest.importorskip("surestep.kernels.triton_gpu.tables")

CPU = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    """Set `stream` and `capturing`; read `sources`, a weak reference to the source of each upload."""
    gpu, upload = types.SimpleNamespace(stream=0, capturing=False, sources=[]), tables._upload
    gpu.table = lambda content, cache=tables._Cache(): cache.table(CPU, content)  # noqa: B008
    monkeypatch.setattr(tables, "_CACHE_BYTES", 2 * tables._SMALLEST_CHARGE)
    monkeypatch.setattr(tables, "_current_stream", lambda device: gpu.stream)
    monkeypatch.setattr(tables, "capturing", lambda device: gpu.capturing)
    monkeypatch.setattr(tables, "_upload", lambda host, to: gpu.sources.append(weakref.ref(host)) or upload(host, to))
    return gpu


def crowd_out(gpu):
    for content in (b"x", b"y", b"z"):
        gpu.table(content)


def test_a_table_is_never_rewritten_and_old_ones_are_dropped(gpu):
    held, dropped = gpu.table(b"\x01"), weakref.ref(gpu.table(b"\x02"))
    assert gpu.table(b"\x01") is held
    crowd_out(gpu)
    assert (held.tolist(), dropped()) == ([1], None)


def test_no_stream_reads_what_another_may_still_be_uploading(gpu):
    first = gpu.table(b"a")
    gpu.stream = 1
    assert gpu.table(b"a") is not first
    gpu.stream = 0
    assert gpu.table(b"a") is first


def test_a_graph_keeps_the_table_of_its_warm_up(gpu):
    table = weakref.ref(gpu.table(b"a"))
    gpu.stream, gpu.capturing = 1, True
    assert gpu.table(b"a") is table()
    assert len(gpu.sources) == 1
    gpu.capturing = False
    crowd_out(gpu)
    assert table() is not None


def test_an_upload_inside_a_graph_keeps_its_source_and_serves_no_one_else(gpu):
    gpu.capturing = True
    in_graphs = [gpu.table(b"\x01"), gpu.table(b"\x01")]
    gpu.capturing = False
    assert len({table.data_ptr() for table in (*in_graphs, gpu.table(b"\x01"))}) == 3
    crowd_out(gpu)
    assert gpu.sources[0]() is gpu.sources[1]()
    assert gpu.sources[0]().tolist() == [1]


def test_state_is_not_created_inside_a_graph(monkeypatch):
    warm, cold = with_grad([1.0]), with_grad([1.0])
    optimizer = Adan([warm], lr=0.5)
    optimizer.step()
    monkeypatch.setattr(backends, "capturing", lambda device: True)
    optimizer.param_groups[0]["foreach"] = False  # A new plan over the same state is fine.
    optimizer.step()
    optimizer.add_param_group({"params": [cold]})
    with pytest.raises(RuntimeError, match="Before capturing, run one step"):
        optimizer.step()
    assert (warm.item(), optimizer.state[cold]) == (pytest.approx(-1), {})


def test_a_cpu_scalar_is_passed_by_value_except_to_a_graph(monkeypatch):
    from surestep.kernels import triton_gpu

    lr, device = torch.tensor(0.25), torch.device("cuda", 0)
    monkeypatch.setattr(triton_gpu, "capturing", lambda device: False)
    assert triton_gpu._Scalar(lr, device).arguments == (0.25, 0, 0)
    monkeypatch.setattr(triton_gpu, "capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="Move it to cuda:0"):
        triton_gpu._Scalar(lr, device)
