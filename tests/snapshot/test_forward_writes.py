"""All that forward writes is undone by a skip, and left alone by whatever only looks at the model."""

import collections
import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import surestep
from surestep import AdamW, DivergenceError, Guard, TrainingWarning, TrainStep
from surestep.snapshot import writes
from tests.support.cuda import host_waits
from tests.support.tensors import assert_identical


class Model(nn.Module):
    def __init__(self, write):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Linear(3, 3)
        self.teacher = nn.Linear(3, 3).requires_grad_(False)
        self.codes = nn.Parameter(torch.randn(4, 3))
        self.pointer = nn.Parameter(torch.zeros(1, dtype=torch.int64), requires_grad=False)
        self.center = torch.zeros(3)
        self.hidden = None
        self.pair = (torch.zeros(3), torch.zeros(3))
        self.states = [torch.zeros(3)]
        self.write = write

    def forward(self, x):
        y = self.student(x)
        self.write(self, y.detach().mean(0))
        return y - self.teacher(x) - sum(self.written()[2:])

    def written(self):
        hidden = torch.zeros_like(self.center) if self.hidden is None else self.hidden
        others = (self.center, hidden, *self.pair, *self.states, self.codes.detach().mean(0))
        return [self.teacher.weight, self.codes, *others, self.pointer / 100]


@torch.no_grad()
def without_gradients(model, mean):
    model.teacher.weight.lerp_(model.student.weight, 0.1)


WRITES = {
    "a teacher through data": lambda m, _: m.teacher.weight.data.lerp_(m.student.weight.data, 0.1),
    "a teacher's data assigned": lambda m, _: setattr(m.teacher.weight, "data", m.teacher.weight.data * 0.9),
    "a teacher in place": without_gradients,
    "signs alone": lambda m, _: m.teacher.weight.data.neg_(),
    "a trained codebook": lambda m, mean: m.codes.data[0].lerp_(mean, 0.1),
    "a replaced codebook": lambda m, mean: setattr(m, "codes", nn.Parameter(m.codes.detach() * 0.9 + mean / 10)),
    "an integer parameter": lambda m, _: m.pointer.data.add_(1),
    "an attribute in place": lambda m, mean: m.center.lerp_(mean, 0.1),
    "an attribute assigned": lambda m, mean: setattr(m, "center", m.center * 0.9 + mean / 10),
    "an attribute that was None": lambda m, mean: setattr(m, "hidden", mean / 10),
    "a tuple": lambda m, mean: setattr(m, "pair", (m.pair[1], mean / 10)),
    "an entry of a list": lambda m, mean: m.states.__setitem__(0, m.states[0] / 2 + mean / 10),
}


def loss_fn(model, x):
    return model(x).square().mean()


def batch(seed):
    return torch.randn(6, 3, generator=torch.Generator("cpu").manual_seed(seed), device="cpu").to(torch.empty(0).device)


def state_of(model):
    return [tensor.detach().clone() for tensor in (*model.written(), model.student.weight)]


def stepper(model, caller, loss=loss_fn, **options):
    optimizer = AdamW(model.parameters(), 0.01)
    if caller == "step":
        return (step := TrainStep(model, optimizer, loss, **options)), step
    guard = Guard(model, optimizer, **options)
    return guard, lambda x: (guard.backward(loss(model, x)), guard.step())[1]


@pytest.mark.parametrize("caller", ["step", "guard"])
@pytest.mark.parametrize("write", WRITES)
def test_a_bad_batch_is_as_if_it_had_not_come(device, monkeypatch, caller, write):
    monkeypatch.setattr(writes, "_FIRST_UPDATES", 1)  # The later one then relies on what was learnt.
    clean, dirty = Model(WRITES[write]), Model(WRITES[write])
    (_, clean_step), (_, dirty_step) = stepper(clean, caller), stepper(dirty, caller)
    for seed in range(3):
        if seed in (0, 2):
            assert dirty_step(batch(9) * math.nan).skipped
        assert not (clean_step(batch(seed)).skipped or dirty_step(batch(seed)).skipped)
    assert_identical(state_of(dirty), state_of(clean))
    assert not all(map(torch.equal, state_of(clean)[:-1], state_of(Model(None))[:-1]))


@pytest.mark.parametrize("write", WRITES)
def test_looking_at_the_model_changes_nothing(write):
    model = Model(WRITES[write])
    step, _ = stepper(model, "step", micro_batches=2, ema=0.9)

    def averaged():
        with step.averaged():
            step.evaluate([batch(0)])
            if "teacher" in write or "codebook" in write:  # In this block, attributes are the user's.
                model(batch(0))

    for looks in ([], [lambda: step(batch(1) * math.nan), step.explain, averaged]):
        before = state_of(model)
        for look in (lambda: step.evaluate([batch(0)]), lambda: step.audit(batch(0)), *looks):
            look()
            assert_identical(state_of(model), before)
        step(batch(2))


@pytest.mark.parametrize("write", ["a teacher through data", "a trained codebook", "an attribute in place"])
def test_rollbacks_replays_and_the_counting_pass_change_nothing(write):
    def terms(model, x):
        return {"fit": surestep.Loss(sum=model(x).square().sum(), count=x.numel())}

    plain, watched = Model(WRITES[write]), Model(WRITES[write])
    first, _ = stepper(plain, "step", lambda model, x: terms(model, x)["fit"], micro_batches=2)
    second, _ = stepper(watched, "step", terms, micro_batches=2, rollback=True)
    for seed in range(3):
        first(batch(seed)), second(batch(seed))
        second.__content__(True, False)  # A save replays the latest batch.
    torch.testing.assert_close(state_of(watched), state_of(plain))


def test_a_solver_writes_once_a_step():
    model = Model(WRITES["an integer parameter"])
    step = TrainStep(model, surestep.LBFGS(model.student.parameters(), max_iter=5), loss_fn)
    assert [step(batch(0)).evaluations > 1, model.pointer.item()] == [True, 1]


def test_a_parameter_that_forward_spoils_skips_the_step(device):
    model = Model(lambda m, mean: None)
    step, _ = stepper(model, "step", lambda m, x, y: (loss_fn(m, x), m.teacher.bias.data.add_(y))[0], max_skips=0)
    before = model.teacher.bias.clone()
    with pytest.raises(DivergenceError, match=r"Involved: teacher\.bias"):
        step(batch(0), math.inf), step.check()
    assert model.teacher.bias.equal(before)


@pytest.mark.parametrize("ema", [None, 0.9])
def test_a_checkpoint_with_a_replaced_parameter_resumes(tmp_path, ema):
    models = [Model(WRITES["a replaced codebook"]) for _ in range(2)]
    first, second = (stepper(model, "step", ema=ema)[0] for model in models)
    first(batch(0)), first(batch(1))
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    first(batch(2)), second(batch(2))
    assert_identical(state_of(models[1]), state_of(models[0]))
    assert "codes" not in first.state_dict().get("average", {})


def test_a_write_that_begins_late_is_found(device, monkeypatch):
    monkeypatch.setattr(writes, "_FIRST_UPDATES", 1)
    monkeypatch.setattr(writes, "_PERIOD", 5)
    model = Model(lambda m, mean: None)
    step, _ = stepper(model, "step")
    for seed in range(10):
        model.write = WRITES["a trained codebook"] if seed > 3 else model.write
        step(batch(seed))
    step(batch(0)), step(batch(0))
    before = state_of(model)
    assert step(batch(0) * math.nan).skipped
    assert_identical(state_of(model), before)


def test_weights_that_an_unseen_write_has_spoiled_are_not_called_good():
    model = Model(lambda m, mean: None)
    step, _ = stepper(model, "step", max_skips=1)
    for seed in range(10):
        step(batch(seed))
    model.write = WRITES["a trained codebook"]
    with pytest.raises(DivergenceError, match="These weights hold NaN, which no update put there: codes"):
        step(batch(0) * math.nan), step(batch(0))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Embedding(2**20, 3).requires_grad_(False)
        self.adapter = nn.Linear(3, 1)

    def forward(self, x):
        return self.adapter(self.base.weight[:6] * x)


def test_a_frozen_base_is_never_copied():
    model = Adapted()
    step, _ = stepper(model, "step")
    with torch.profiler.profile(profile_memory=True) as profile:
        step.evaluate([batch(0)]), step(batch(0) * math.nan), step(batch(0)), step.audit(batch(0))
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < model.base.weight.nbytes / 100


def test_a_first_write_without_a_copy_is_told_and_later_ones_are_undone():
    model = Adapted()
    step, _ = stepper(model, "step", lambda m, x: (m.base.weight.data[77_777].add_(1), loss_fn(m, x))[1])
    with pytest.warns(TrainingWarning, match=r"Forward wrote to base\.weight for the first time"):
        step(batch(0) * math.nan)
    before = model.base.weight.clone()
    assert step(batch(0) * math.nan).skipped
    assert model.base.weight.equal(before)


def test_outputs_counters_and_collected_results_stay():
    def write(model, mean):
        model.calls += 1
        model.results.append(mean)
        model.output = mean

    model = Model(write)
    model.calls, model.results = 0, []
    step, _ = stepper(model, "step", lambda m, x: loss_fn(m, x) * math.inf)
    assert step(batch(0)).skipped
    assert (model.calls, len(model.results), model.output.shape) == (1, 1, (3,))
    step.evaluate([batch(0)])
    assert len(model.results) == 2


def test_a_cache_in_an_attribute_goes_back_with_its_length(device):
    def write(model, mean):
        model.length += 1
        model.cache = torch.zeros(model.length)

    model = Model(write)
    model.length, model.cache = 0, None
    step, _ = stepper(model, "step")
    assert [bool(step(batch(0) * factor).skipped) for factor in (1, math.nan)] == [False, True]
    assert (model.length, len(model.cache)) == (1, 1)


def test_a_skip_keeps_weights_that_were_loaded_after_a_trial_forward():
    model = Model(WRITES["a trained codebook"])
    _, step = stepper(model, "guard")
    model(batch(0))
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    before = state_of(model)
    assert step(batch(0) * math.nan).skipped
    assert_identical(state_of(model), before)


@pytest.mark.parametrize("guarded", [False, True])
def test_a_skip_keeps_what_another_optimizer_has_trained_meanwhile(device, guarded):
    generator, critic = nn.Linear(3, 3), nn.Linear(3, 1)
    guard = Guard([generator, critic], AdamW(generator.parameters()))
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)
    other = Guard([generator, critic], optimizer) if guarded else optimizer
    for _ in range(2):
        fake = generator(batch(0))
        critic.zero_grad()
        critic(fake.detach()).mean().backward()
        before = critic.bias.clone()
        other.step()
        guard.backward(critic(fake).mean() * math.nan)
        assert guard.step().skipped
        torch.testing.assert_close(critic.bias, before - 0.1)


def test_a_step_that_began_under_the_average_does_not_bring_it_back():
    model = Model(WRITES["a trained codebook"])
    guard, step = stepper(model, "guard", ema=0.9)
    step(batch(0)), step(batch(1))
    before = state_of(model)
    with guard.averaged():
        model(batch(2))
    guard.discard()
    assert_identical(state_of(model), before)


def test_a_guard_for_a_bare_tensor(device, tmp_path):
    temperature = torch.zeros((), requires_grad=True)
    twin = copy.deepcopy(temperature)
    guard, plain = Guard([], torch.optim.Adam([temperature], 0.1)), torch.optim.Adam([twin], 0.1)
    for target in (1.0, math.nan, 2.0):
        guard.backward((temperature - target) ** 2)
        if not guard.step().skipped:
            plain.zero_grad()
            ((twin - target) ** 2).backward()
            plain.step()
    guard.save(tmp_path / "saved")
    temperature.detach().zero_()
    guard.load(tmp_path / "saved")
    assert temperature.item() == twin.item() != 0


class ActNorm(nn.Module):
    """Initialises itself from its first batch."""

    def __init__(self, in_a_buffer):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(3, 3)
        self.initialized = False
        self.register_buffer("shift", torch.zeros(3))
        self.in_a_buffer = in_a_buffer

    def forward(self, x):
        if not self.initialized:
            (self.shift if self.in_a_buffer else self.linear.bias).data.copy_(-x.mean(0))
            self.initialized = True
        return self.linear(x) + self.shift


@pytest.mark.parametrize("in_a_buffer", [False, True])
@pytest.mark.parametrize("undone_by", ["a skip", "counting terms", "an audit"])
def test_an_initialisation_that_is_undone_runs_again(device, in_a_buffer, undone_by):
    clean, model = ActNorm(in_a_buffer), ActNorm(in_a_buffer)
    loss = (
        (lambda m, x: {"fit": surestep.Loss(mean=loss_fn(m, x), count=len(x))})
        if undone_by == "counting terms"
        else loss_fn
    )
    step, _ = stepper(model, "step", loss, micro_batches=2)
    if undone_by == "a skip":
        step(batch(0) * math.nan)
    if undone_by == "an audit":
        assert not any("Run twice" in fault for fault in step.audit(batch(1)))
    step(batch(0)), stepper(clean, "step", micro_batches=2)[0](batch(0))
    torch.testing.assert_close(model.state_dict(), clean.state_dict())


def test_a_metric_in_the_model_keeps_all_that_it_was_given():
    model = Model(lambda m, mean: m.seen(mean.nan_to_num()))
    model.seen = pytest.importorskip("torchmetrics").CatMetric()
    step, _ = stepper(model, "step", ema=0.9)
    step(batch(0)), step(batch(0) * math.nan), step.evaluate([batch(0)])
    with step.averaged():
        model(batch(0))
    assert len(model.seen.compute()) == 12


def test_a_rollback_keeps_the_scripts_own_changes():
    model = Model(WRITES["an attribute assigned"])
    model.beta = 0
    step = TrainStep(model, AdamW(model.student.parameters()), loss_fn, rollback=True)
    step(batch(0))
    model.beta = 1
    model.teacher.bias.data.fill_(2)
    model.student.bias.data.fill_(math.nan)
    with pytest.warns(TrainingWarning, match="step 0 are back"):
        step(batch(0)), step(batch(0))
    assert (model.beta, model.teacher.bias.tolist()) == (1, [2] * 3)


@pytest.mark.parametrize("order", ["around another", "first, without gradients"])
@pytest.mark.parametrize("good_steps", [0, 12])
def test_a_guard_finds_a_write_in_any_of_its_modules(order, good_steps):
    encoder, quantizer = nn.Linear(3, 3), Model(WRITES["a trained codebook"])
    guard = Guard([encoder, quantizer], AdamW(encoder.parameters()))
    for factor in [1] * good_steps + [math.nan]:
        before = quantizer.codes.clone()
        if order == "around another":
            x = quantizer(encoder(batch(0) * factor))
        else:
            with torch.no_grad():
                x = quantizer(batch(0) * factor)
        guard.backward(encoder(x).mean())
        guard.step()
    assert quantizer.codes.equal(before)


@pytest.mark.parametrize("change", ["load", "initialise"])
def test_a_discard_keeps_what_the_script_did_after_a_trial_forward(change):
    model = Model(lambda m, mean: None)
    guard, _ = stepper(model, "guard")
    model(batch(0))
    if change == "load":
        model.teacher.load_state_dict(model.student.state_dict())
    else:
        model.student.reset_parameters()
    before = state_of(copy.deepcopy(model))
    guard.discard()
    assert_identical(state_of(model), before)


def test_a_teacher_that_takes_the_students_memory_does_not_spoil_it(device):
    model = Model(lambda m, _: setattr(m.teacher.weight, "data", m.student.weight.data))
    before = state_of(model)
    assert stepper(model, "step")[0](batch(0) * math.nan).skipped
    assert_identical(state_of(model), before)


def test_a_retained_gradient_can_be_read(device):
    def loss(model, x):
        model.activation = model(x)
        model.activation.retain_grad()
        return model.activation.sum()

    model = Model(lambda m, mean: None)
    step, _ = stepper(model, "step", loss)
    step(batch(0)), step(batch(0))
    assert model.activation.grad.unique().tolist() == [1]


class Frozen(collections.OrderedDict):
    def __init__(self, required):
        super().__init__(rate=required)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_odd_attributes_are_left_alone(device, tmp_path):
    np.save(tmp_path / "table.npy", np.ones(3))
    model = Model(lambda m, mean: setattr(m, "last", mean))
    model.options = Frozen(1)
    model.table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
    model.packed = torch.zeros(600, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    step, _ = stepper(model, "step", lambda m, x: torch.vmap(m)(x[:, None]).mean())
    assert [bool(step(batch(0) * factor).skipped) for factor in (1, math.nan, 1)] == [False, True, False]


@pytest.mark.parametrize("write", [name for name in WRITES if "None" not in name] + ["an attention map"])
def test_the_host_does_not_wait_to_undo_a_write(gpu, write):
    model = Model(WRITES.get(write, lambda m, mean: None))
    step, _ = stepper(model, "step", lambda m, x: (setattr(m, "map", m(x)), m.map.mean())[1])
    batches = [batch(0)[: rows if write == "an attention map" else 6] for rows in (2, 3, 4, 5)]
    step(batches[0]), step(batches[1])
    step.check()
    with host_waits() as waits:
        step(batches[2])
    assert waits == []


def test_an_adapter_that_merges_itself_for_evaluation_comes_apart_again():
    class Merging(Adapted):
        def train(self, mode=True):
            if mode != self.training:
                self.base.weight.data.add_(-1 if mode else 1)
            return super().train(mode)

    model = Merging()
    before = model.base.weight[0].clone()
    stepper(model, "step")[0].evaluate([batch(0)])
    torch.testing.assert_close(model.base.weight[0], before)


def test_an_attribute_may_be_a_tuple_without_a_length():
    class Irrep(tuple):
        def __len__(self):
            raise NotImplementedError

    model = nn.Linear(2, 1)
    model.irreps = ((16, Irrep((0, 1))),)
    step = TrainStep(model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).square().mean())
    assert not step(torch.ones(3, 2)).skipped
