"""Stages that run one after the other in one process are the whole model. Real ranks are in tests/ranks."""

import copy
import gc
import weakref

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from surestep import Muon, load_weights, split_model, split_sequential
from tests.clients.tiny_models import t5
from tests.ranks.common import language_model
from tests.support.causal_models import KINDS, causal_model, config_of, on_meta, padded_batch, through


def loss_and_gradients(model, output):
    model.zero_grad()
    output.loss.backward()
    return output.loss, output.logits, {name: param.grad for name, param in model.named_parameters()}


@pytest.mark.parametrize("kind", KINDS)
def test_every_cut_gives_the_whole_models_loss_gradients_and_names(kind):
    model, batch = causal_model(kind), padded_batch()
    expected, names = loss_and_gradients(model, model(**batch)), sorted(model.state_dict())
    for count in (2, 6):
        stages = split_model(model, count)
        torch.testing.assert_close(loss_and_gradients(model, through(stages, batch)), expected, rtol=1e-6, atol=1e-7)
        assert (len(stages), sorted(name for stage in stages for name in stage.state_dict())) == (count, names)
    assert torch.equal(model(**batch).loss, expected[0])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_positions_types_embeddings_and_other_dtypes(kind):
    model, batch = causal_model(kind), dict(padded_batch())
    stages, packed = split_model(model, 3), (torch.arange(7) % 4).expand(8, 7)
    for other in (
        {"input_ids": batch["input_ids"], "position_ids": packed},
        {**batch, "token_type_ids": packed},
        {"inputs_embeds": torch.randn(8, 7, 16), "attention_mask": batch["attention_mask"]},
    ):
        assert torch.equal(through(stages, other).logits, model(**other, use_cache=False).logits)
    with torch.autocast("cpu"):
        assert torch.equal(through(stages, batch).loss, model(**batch).loss)
    for module in (model, *stages):
        module.bfloat16()
    assert torch.equal(through(stages, batch).loss, model(**batch).loss)


def test_modes_dropout_and_checkpointing():
    model, batch = causal_model("gpt2", resid_pdrop=0.3, attn_pdrop=0.3).eval(), padded_batch()
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    state, stages = torch.get_rng_state(), split_model(model, 3)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(module.training for stage in stages for module in stage.modules())
    plain = through(stages, batch).loss
    assert torch.equal(plain, model(**batch).loss)
    for stage in stages:
        stage.train()
        assert through(stages, batch).loss != plain
        stage.eval()
        assert through(stages, batch).loss == plain
    for module in (model, *stages):
        module.train()
    torch.manual_seed(1)
    expected = loss_and_gradients(model, model(**batch))
    torch.manual_seed(1)
    torch.testing.assert_close(loss_and_gradients(model, through(stages, batch)), expected)


def test_a_stage_keeps_no_other_stages_weights_alive_and_can_be_copied():
    model, batch = causal_model("llama"), padded_batch()
    stages = split_model(model, 3)
    assert torch.equal(through(copy.deepcopy(stages), batch).loss, model(**batch).loss)
    everything, stage = [weakref.ref(param) for param in model.parameters()], stages[1]
    del model, stages
    gc.collect()
    assert {id(param()) for param in everything if param() is not None} == set(map(id, stage.parameters()))


def test_the_cut_balances_the_arithmetic():
    with torch.device("meta"):
        small = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6))
        large = hf.LlamaForCausalLM(hf.LlamaConfig())
    assert [len(stage.transformer.h) for stage in split_model(small, 2)] == [5, 1]  # Its head is 5 blocks' work.
    assert [len(stage.model.layers) for stage in split_model(large, 4)] == [8, 8, 8, 8]


def test_muon_sorts_a_stage_as_it_does_the_whole():
    def sorting(modules):
        groups = [group for module in modules for group in Muon(module).param_groups]
        return {id(param): group["use_muon"] for group in groups for param in group["params"]}

    model = causal_model("gpt_neox")
    assert sorting(split_model(model, 3)) == sorting([model])


def test_a_sequential_is_cut_as_ever():
    model = language_model(tied=True)
    assert list(map(list, split_model(model, 3))) == list(map(list, split_sequential(model, 3)))


def with_a_skip_connection():
    model, seen = causal_model("llama"), []
    model.model.layers[0].register_forward_hook(lambda _, args, output: seen.append(output))
    model.model.layers[3].register_forward_hook(lambda _, args, output: output + seen.pop())
    return model


def with_a_replaced_forward():
    model = causal_model("llama")
    model.model.forward = model.model.forward
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True), "no Hugging Face language model"),
        (lambda: hf.T5ForConditionalGeneration(t5()), "depends on"),
        (lambda: hf.LlamaForSequenceClassification(config_of("llama")), "a trial"),
        (lambda: on_meta("mixtral", output_router_logits=True), "output_router_logits"),
        (lambda: on_meta("opt", layerdrop=0.1), "layerdrop"),
        (lambda: on_meta("roformer", is_decoder=True), "depends on roformer.encoder.embed_positions"),
        (with_a_skip_connection, "model.layers.3 depends on model.layers.0"),
        (with_a_replaced_forward, "has been replaced"),
    ],
)
def test_what_cannot_be_cut_is_refused_with_the_way_by_hand(make, reason):
    with pytest.raises((TypeError, ValueError), match=f"(?s)cannot be cut: .*{reason}.*by hand.*class First"):
        split_model(make(), 2)


def test_mistakes():
    model, batch = causal_model("mixtral"), padded_batch()
    first, last = split_model(model, 2)
    for message, mistake in [
        ("fewer stages", lambda: split_model(model, 7)),
        ("stages", lambda: split_model(model, 0)),
        ("Cut the model first", lambda: split_model(nn.DataParallel(model), 2)),
        ("output_router_logits", lambda: first(**batch, output_router_logits=True)),
        ("pixel_values", lambda: first(**batch, pixel_values=torch.ones(8, 3))),
        (r"stage\(hidden", lambda: last(**batch)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


@pytest.mark.filterwarnings("error:.*no place for")
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma3_text", "gpt_neox", "mixtral", "gptj"])
def test_each_rank_fills_only_its_own_stage(kind, tmp_path):
    model, batch, stages = causal_model(kind), padded_batch(), []
    (model.base_model if kind == "gpt2" else model).save_pretrained(tmp_path, max_shard_size="4KB")
    for rank in range(3):
        stages.append(split_model(empty := on_meta(kind), 3)[rank])
        load_weights(stages[-1], tmp_path)
        assert {id(param) for param in empty.parameters() if not param.is_meta} == set(map(id, stages[-1].parameters()))
    assert torch.equal(through(stages, batch).loss, model(**batch).loss)
    load_weights(whole := on_meta(kind), tmp_path / "model.safetensors.index.json", device="cpu")
    assert torch.equal(whole(**batch).loss, model(**batch).loss)


def test_a_sequential_keeps_its_ties_dtype_and_frozen_weights(tmp_path):
    model = language_model(tied=True)
    save_model(model, tmp_path / "any.safetensors")
    for empty in (language_model(tied=True, seed=1).double(), language_model(tied=True, seed=1).double().to("meta")):
        empty[-1].weight = empty[0].weight
        empty[1].requires_grad_(False)
        first, last = split_model(empty, 2)
        load_weights(last, tmp_path)
        assert torch.equal(last[-1].weight, model[0].weight.double())
        load_weights([first, last], tmp_path)
        torch.testing.assert_close(empty.state_dict(), copy.deepcopy(model).double().state_dict(), rtol=0, atol=0)
        assert (empty[0].weight is empty[-1].weight, empty[1].weight.requires_grad) == (True, False)


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    causal_model("qwen3").save_pretrained(tmp_path)
    saved, path = load_file(tmp_path / "model.safetensors"), tmp_path / "changed.safetensors"
    stage, norm = split_model(on_meta("qwen3"), 2)[1], "model.norm.weight"
    for message, tensors in [
        ("lacks model.norm.weight. It has nrom", {key.replace(norm, "nrom"): value for key, value in saved.items()}),
        (r"shape \[3\]", saved | {norm: torch.ones(3)}),
        ("quantized", saved | {norm: torch.ones(16, dtype=torch.int8)}),
        ("ties .* but they differ", saved | {"lm_head.weight": torch.ones(32, 16)}),
    ]:
        save_file(tensors, path)
        with pytest.raises(ValueError, match=message):
            load_weights(stage, path)
    path.write_bytes(path.read_bytes()[:-9])
    for message, where in [("damaged", path), ("no safetensors index", tmp_path / "config.json"), ("Hub", "a/b")]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load_weights(stage, where)
    assert all(param.is_meta for param in stage.parameters())
    with pytest.warns(UserWarning, match="no place for: model.layers.3"):
        load_weights(on_meta("qwen3", num_hidden_layers=3), tmp_path)
    layer = nn.Linear(1, 1, device="meta")
    layer.register_buffer("table", torch.ones(1, device="meta"), persistent=False)
    save_model(nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match="No file holds the buffers table"):
        load_weights(layer, path)
