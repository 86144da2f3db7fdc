"""Which of a model's parameters take Muon, which are decayed, and that older sortings still load."""

import copy

import pytest
import torch
from torch import nn

from surestep import Guard, Muon
from tests.optim.test_adan_state import SAMPLES, through_a_file
from tests.optim.test_muon import names
from tests.support.muon_models import AdaptedTable, HeadFirst, Mixture, build, train
from tests.support.tensors import assert_identical


def module(forward=None, **members):
    made = type("Model", (nn.Module,), {"forward": forward} if forward else {})()
    for name, member in members.items():
        setattr(made, name, nn.Parameter(member) if type(member) is torch.Tensor else member)
    return made


def stacks(optimizer):
    return sum(len(group["params"]) for group in optimizer.param_groups if group.get("stacked"))


def decayed(model, optimizer):
    """Without a gradient, only the decay moves a weight."""
    for param in model.parameters():
        nn.init.ones_(param)
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert {round(value, 6) for p in model.parameters() for value in p.flatten().tolist()} <= {1, 0.99}
    return {name for name, param in model.named_parameters() if (param != 1).all()}


def test_gains_and_biases_of_any_shape_get_no_decay():
    model = module(
        words=nn.Embedding(5, 4),
        hidden=nn.Linear(4, 4),
        norm=nn.LayerNorm([3, 4]),
        gamma=torch.ones(1, 4, 1, 1),
        temperature=torch.ones(()),
        head=nn.Linear(4, 1),
    )
    weights = {"words.weight", "hidden.weight", "head.weight"}
    assert decayed(model, Muon(model, lr=0.1)) == weights
    assert decayed(*copy.deepcopy((model, Muon(model, lr=0.1)))) == weights
    assert decayed(model, Muon([model, {"params": model.hidden, "lr": 0.1}], lr=0.1)) == weights
    stated = {"params": model.hidden, "weight_decay": 0.1}
    assert decayed(model, Muon([model, stated], lr=0.1)) == weights | {"hidden.bias"}
    assert decayed(model, Muon(model.parameters(), lr=0.1)) == dict(model.named_parameters()).keys()


def nested(self, x):
    return self.out(self.body(x).tanh())


def in_a_loop(self, x):
    for layer in self.body:
        x = layer(x)
    return self.out(x).to(self.body[0].weight.dtype)


def features(self, x):
    return self.body(x)


def by_a_helper(self, x):
    return self.out(self.features(x))


@pytest.mark.parametrize(("forward", "outputs"), [(nested, 4), (in_a_loop, 4), (by_a_helper, 4), (None, 7)])
@pytest.mark.parametrize("is_first", [True, False])
def test_the_head_is_the_layer_that_runs_last(forward, outputs, is_first):
    members = {"out": nn.Linear(4, outputs), "body": nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4))}
    model = module(forward, **dict(sorted(members.items(), reverse=is_first)))
    type(model).features = features
    assert names(Muon(model)) == {"body.0.weight", "body.1.weight"}


def test_a_head_that_is_the_embedding_leaves_the_last_layer_to_muon():
    def forward(self, x):
        return self.body(self.words(x)) @ self.words.weight.T

    assert names(Muon(module(forward, words=nn.Embedding(5, 4), body=nn.Linear(4, 4)))) == {"body.weight"}


@pytest.mark.parametrize(
    ("name", "make", "count"),
    [
        ("moe", lambda: module(w1=torch.ones(2, 4, 6), b1=torch.ones(2, 6), b2=torch.ones(2, 1, 4)), 1),
        ("ffn", Mixture, 2),
        ("ffn", lambda: module(w=torch.ones(3, 4, 4), router=nn.Linear(4, 3)), 1),
        ("block", lambda: module(queries=torch.ones(1, 5, 4), latents=torch.ones(2, 5, 4)), 0),
    ],
)
def test_experts_are_known_by_name_or_shape(name, make, count):
    optimizer = Muon(module(**{name: make()}, head=nn.Linear(4, 2)))
    assert stacks(optimizer) == count
    assert all(found.startswith((f"{name}.w", f"{name}.router")) for found in names(optimizer))


def as_in_peft(base, inputs, outputs):
    return module(
        base_layer=base,
        lora_A=nn.ModuleDict({"default": nn.Linear(inputs, 2, bias=False)}),
        lora_B=nn.ModuleDict({"default": nn.Linear(2, outputs, bias=False)}),
    )


@pytest.mark.parametrize(
    "make",
    [
        AdaptedTable,
        lambda: module(
            base_layer=nn.Embedding(6, 4),
            lora_embedding_A=nn.ParameterDict({"default": torch.ones(2, 6)}),
            lora_embedding_B=nn.ParameterDict({"default": torch.ones(4, 2)}),
        ),
        lambda: module(base=nn.Embedding(6, 4), down=nn.Embedding(6, 2), up=nn.Linear(2, 4)),
    ],
)
@pytest.mark.parametrize("head", ["lm_head", "last"])
def test_an_adapter_takes_the_role_of_its_layer(make, head):
    layers = {"words": make(), "hidden": as_in_peft(nn.Linear(4, 4), 4, 4), head: as_in_peft(nn.Linear(4, 6), 4, 6)}
    expected = {f"hidden.{name}.weight" for name in ("base_layer", "lora_A.default", "lora_B.default")}
    assert names(Muon(module(**layers))) == expected


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_a_language_models_blocks_take_muon(kind):
    from tests.support.causal_models import causal_model

    model = causal_model(kind)
    in_blocks = {name for name, p in model.named_parameters() if p.dim() > 1 and any(map(str.isdigit, name))}
    assert names(Muon(model)) == in_blocks


def test_a_model_is_sorted_in_all_these_ways_at_once():
    assert names(Muon(HeadFirst())) == {"middle.weight", "moe.w1", "moe.w2"}


@pytest.mark.filterwarnings("error:The script has changed")
def test_the_stored_checkpoint_goes_on_as_it_was_sorted(tmp_path):
    _, optimizer, step = build(seed=1)
    expected = step.load(SAMPLES / "muon_model_checkpoint_v1.pt")["two steps later"]
    assert names(optimizer) == {"out.weight", "words.a", "words.b"}
    train(step, 1)
    step.save(tmp_path / "again")
    model, _, step = build(seed=2)
    step.load(tmp_path / "again")
    train(step, 1)
    torch.testing.assert_close(model.state_dict(), expected)


def test_the_stored_optimizer_state_goes_on_as_it_was_sorted():
    expected = build()[2].load(SAMPLES / "muon_model_checkpoint_v1.pt")["two steps later"]
    saved = torch.load(SAMPLES / "muon_model_state_v1.pt", weights_only=True)
    for _ in range(2):
        model, optimizer, step = build(seed=1)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        train(step, 1)
        saved = through_a_file({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    torch.testing.assert_close(model.state_dict(), expected)


def test_a_state_that_does_not_fit_leaves_the_sorting_alone():
    model, optimizer, _ = build()
    before = copy.deepcopy(optimizer.state_dict())
    saved = torch.load(SAMPLES / "muon_model_state_v1.pt", weights_only=True)["optimizer"]
    saved["state"][0]["momentum_buffer"] = torch.ones(1)
    with pytest.raises(ValueError, match="shape"):
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="scheduler"):
        Guard(model, optimizer).load(SAMPLES / "muon_model_checkpoint_v1.pt")
    assert_identical(optimizer.state_dict(), before)
