import collections
import copy
import errno
import math
import os
import random
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from surestep import Adan, AdaptiveScale, DivergenceError, TrainStep
from surestep.runtime.trees import map_tensors
from tests.support.steps import OPTIMIZERS, batches, build, column, lasting_state, mse, network, one_weight
from tests.support.tensors import assert_identical, run_python

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def full(name="Adan", dtype=torch.float32, seed=0):
    return build(name, dtype, 0.3, seed, loss_scale=AdaptiveScale(4, window=2), spike_threshold="auto")


def trained(step, count=2):
    for batch in batches(count):
        step(*batch)
    return step


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in OPTIMIZERS), *((name, torch.bfloat16) for name in ("Adan", "NAdam", "ASGD"))],
)
def test_resuming_is_bit_for_bit(gpu, path, name, dtype):
    data = batches(6, dtype)
    data[2] = (data[2][0] * math.nan, data[2][1])
    step = full(name, dtype)
    for batch in data[:3]:
        step(*batch)
    step.save(path, {"epoch": 3, "order": torch.arange(2), "best": np.float64(0.5)})
    expected = [step(*batch).as_dict() for batch in data[3:]], random.random(), np.random.rand(), step.state_dict()

    resumed = full(name, dtype, seed=1)
    assert_identical(resumed.load(path), {"epoch": 3, "order": torch.arange(2).cpu(), "best": 0.5})
    found = [resumed(*batch).as_dict() for batch in data[3:]], random.random(), np.random.rand(), resumed.state_dict()
    # Under a default device, torch's optimizers start their step counts there, and load them onto the CPU.
    assert_identical(*map_tensors(torch.Tensor.cpu, [found, expected]))


def test_state_dicts_share_nothing_once_loaded(path):
    step, twin = trained(full("Adam")), full("Adam", seed=1)
    torch.save(step.state_dict(), path)
    before = lasting_state(step)
    twin.load_state_dict(step.state_dict())
    trained(twin)
    assert_identical(lasting_state(step), before)
    twin.load(path)
    assert_identical(lasting_state(twin), before)


def test_compiled_models_and_outside_parameters(path):
    def make(wrap, seed):
        model, outside = network(seed=seed), torch.full((1,), float(seed), requires_grad=True)
        return TrainStep(wrap(model), Adan([outside, *model.parameters()]), lambda m, x, y: mse(m, x, y + outside))

    step, resumed = trained(make(lambda model: model, 0)), make(lambda model: torch.compile(model, backend="eager"), 1)
    step.save(path)
    resumed.load(path)
    assert_identical(lasting_state(trained(resumed)), lasting_state(trained(step)))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["0.weight", "1.running_var", "exp_avg_sq for 0.weight"])
def test_non_finite_state_is_not_saved(path, name, poison):
    step = trained(full())
    step.save(path)
    stored, state = path.read_bytes(), step.state_dict()
    state["model"].get(name, state["optimizer"]["state"][0]["exp_avg_sq"]).fill_(poison)
    with pytest.raises(DivergenceError, match=name):
        step.save(path)
    assert path.read_bytes() == stored


def test_infinities_on_purpose_are_saved(path):
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor([-math.inf]))
    model.register_buffer("running_min", torch.tensor([math.inf]))
    TrainStep(model, Adan(model.parameters())).save(path)
    assert torch.load(path, weights_only=True)["model"]["mask"] == -math.inf


def test_save_raises_what_is_due(gpu, path):
    _, step = one_weight(max_skips=0)
    step(column(math.nan))
    with pytest.raises(DivergenceError):
        step.save(path)
    assert not path.exists()


@pytest.mark.parametrize("extra", [collections.deque(), lambda: 0, np.ones(2)])
def test_extras_that_could_not_be_loaded_are_refused(path, extra):
    with pytest.raises(TypeError, match="Nothing was saved"):
        full().save(path, {"extra": extra})
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9999])
def test_a_full_disk_keeps_the_previous_checkpoint(path, share):
    step = trained(full())
    step.save(path)
    stored, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(len(stored) * share), limits[1]))
    try:
        with pytest.raises(OSError, match="previous one is unchanged") as caught:
            step.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (caught.value.errno, path.read_bytes(), list(path.parent.iterdir())) == (errno.EFBIG, stored, [path])


def test_a_kill_at_any_moment_keeps_a_whole_checkpoint(path):
    printed = run_python(
        f"""
        import os, signal, time, torch
        from tests.support.steps import one_weight
        torch.set_num_threads(1)
        _, step = one_weight()
        step.save({str(path)!r}, torch.zeros(1))
        for delay in range(25):
            if (child := os.fork()) == 0:
                for value in range(10_000):
                    step.save({str(path)!r}, torch.full((500_000,), value))
                os._exit(0)
            time.sleep(0.002 * delay)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            print(len(step.load({str(path)!r}).unique()), end="")
        step.save({str(path)!r})
        """,
        cwd=SAMPLES.parents[1],
    )
    assert (printed, os.listdir(path.parent)) == ("1" * 25, [path.name])


@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(-1, 7))
def test_damage_is_noticed_before_anything_changes(path, place, bit):
    trained(full()).save(path)
    data = bytearray(path.read_bytes())
    if bit < 0:
        del data[int(place * len(data)) :]
    else:
        data[int(place * len(data))] ^= 1 << bit
    path.write_bytes(data)
    step = full(seed=1)
    before = copy.deepcopy(step.state_dict())
    with pytest.raises(ValueError, match="corrupted"):
        step.load(path)
    assert_identical(step.state_dict(), before)


class Payload:
    def __reduce__(self):
        return pytest.fail, ("an object was unpickled",)


UNFIT = {
    "newer": lambda state: state.update(version=2),
    "no format version": lambda state: state.pop("version"),
    "incomplete": lambda state: state.pop("counters"),
    "lacks 4.bias": lambda state: state["model"].pop("4.bias"),
    "model lacks more": lambda state: state["model"].update(more=torch.ones(1)),
    r"4.bias was saved as torch.float32 \[2\]": lambda state: state["model"].update({"4.bias": torch.ones(2)}),
    "saved as torch.float64": lambda state: state["model"].update({"4.bias": torch.ones(1).double()}),
    "optimizer is SGD": lambda state: state.update(optimizer_type="SGD"),
    "scheduler is None": lambda state: state.update(scheduler=None),
    "loss scale is FixedScale": lambda state: state["scale"].update(type="FixedScale"),
    "shape": lambda state: state["optimizer"]["state"][0].update(exp_avg=torch.ones(1)),
    "malformed": lambda state: state["random"].update(cpu=torch.ones(1)),
    "no arbitrary objects": lambda state: state.update(extras=Payload()),
}


@pytest.mark.parametrize("message", UNFIT)
def test_an_unfit_checkpoint_changes_nothing(path, message):
    state = trained(full()).state_dict()
    UNFIT[message](state)
    torch.save(state, path)
    step = trained(full(seed=1), 1)
    before = copy.deepcopy(step.state_dict())
    with pytest.raises(ValueError, match=message):
        step.load(path)
    assert_identical(step.state_dict(), before)


def test_a_missing_checkpoint(path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        full().load(path)


def sample_step():
    halve = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)  # noqa: E731
    return one_weight(
        make=lambda p: Adan(p, lr=0.25), schedule=halve, loss_scale=AdaptiveScale(8), spike_threshold="auto"
    )


def test_the_stored_version_1_resumes():
    # Saved after one step on x = 1 and one on NaN.
    weight, step = sample_step()
    assert step.load(SAMPLES / "checkpoint_v1.pt") == {"epoch": 7}
    report = step(column(1))
    assert (step.steps, report.lr, report.loss_scale, weight.item()) == (3, 0.125, 4, pytest.approx(0.625))


def test_reordered_groups_keep_their_own_schedules(path):
    def make(order):
        model, schedulers = network(), torch.optim.lr_scheduler
        optimizer = Adan([{"params": model[i].parameters(), "lr": 10.0**-i} for i in order])
        phases = [schedulers.MultiStepLR(optimizer, np.array([1])), schedulers.LambdaLR(optimizer, lambda _: 0.5)]
        return TrainStep(model, optimizer, mse, scheduler=schedulers.SequentialLR(optimizer, phases, [3]))

    trained(make([1, 4])).save(path)
    (resumed := make([4, 1])).load(path)
    assert [group["lr"] for group in trained(resumed)._training.optimizers[0].param_groups] == pytest.approx(
        [5e-5, 0.05]
    )


def test_an_optimizers_own_entries_are_kept(path):
    step, resumed = trained(full("SGD")), full("SGD")
    step._training.optimizers[0].state["count"] = 7
    step.save(path)
    with torch.inference_mode():
        resumed.load(path)
    assert trained(resumed)._training.optimizers[0].state["count"] == 7


class Picky(nn.Linear):
    """Resizes its buffer as it loads, and refuses another vocabulary."""

    def __init__(self, vocabulary, size):
        super().__init__(1, 1)
        self.vocabulary = vocabulary
        self.register_buffer("table", torch.rand(size))
        self.register_load_state_dict_pre_hook(lambda module, state, *_: module.table.resize_as_(state["table"]))

    def get_extra_state(self):
        return self.vocabulary

    def set_extra_state(self, vocabulary):
        if vocabulary != self.vocabulary:
            raise RuntimeError("another vocabulary")


def test_a_modules_own_loading_code_may_resize_or_refuse(path):
    saved, same, other = (TrainStep(m, Adan(m.parameters())) for m in (Picky("a", 3), Picky("a", 1), Picky("b", 1)))
    saved(column(1))
    saved.save(path)
    same.load(path)
    assert_identical(lasting_state(same), lasting_state(saved))
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match="another vocabulary"):
        other.load(path)
    assert_identical(other.state_dict(), before)


def test_a_buffer_that_torch_cannot_load_changes_nothing():
    step = build("Adan")
    step._training.modules[0].register_buffer("expanded", torch.ones(1).expand(3))
    first = copy.deepcopy(step.state_dict())
    step(*batches(1)[0])
    before = lasting_state(step)
    with pytest.raises(ValueError, match="expanded"):
        step.load_state_dict(first)
    assert_identical(lasting_state(step), before)
    assert step.steps == 1
