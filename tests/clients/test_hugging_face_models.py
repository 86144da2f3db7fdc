"""With no loss_fn, a step's loss and gradient are those of the model's own forward on the whole batch."""

import pytest
import torch
import transformers as hf
from torch import nn

from surestep import Muon, TrainStep
from tests.clients.tiny_models import KINDS, bert, gpt2, model_and_batch
from tests.support.pairs import every_pair

pytestmark = pytest.mark.filterwarnings("error:loss_form")
every_kind = pytest.mark.parametrize("kind", KINDS)


def gradient(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def whole_batch(model, batch, autocast=False, divisor=1):
    with torch.autocast("cpu", enabled=autocast):
        loss = model(**batch).loss / divisor
    loss.backward()
    return loss.item(), gradient(model)


def step_on(model, loss_fn=None, **options):
    return TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), loss_fn, max_grad_norm=None, **options)


def assert_matches(report, model, expected, tolerance=1e-5):
    loss, grad = expected
    assert not report.skipped
    assert report.loss.item() == pytest.approx(loss, rel=tolerance)
    assert (gradient(model) - grad).norm() < tolerance * grad.norm()


def hide_graph(model):
    """As compiling does, or adding a term to the loss."""
    model.register_forward_hook(lambda _module, _inputs, output: setattr(output, "loss", output.loss + 0))


@every_pair(kind=KINDS, hidden=[False, True], on_devices=True)
def test_micro_batches_equal_the_whole_batch(kind, hidden, target):
    model, batch = model_and_batch(kind)
    model.to(target)
    batch = {key: value.to(target) for key, value in batch.items()}
    expected = whole_batch(model, batch)
    if hidden:
        hide_graph(model)
    step = step_on(model)  # One for all, since each step begins with a costly audit.
    for step.micro_batches in (1, 3, 4):
        assert_matches(step(**batch), model, expected)
    step.micro_batches = 6
    assert_matches(step(batch), model, expected)


@every_kind
def test_accumulate_takes_parts_of_their_own_sizes(kind):
    model, batch = model_and_batch(kind)
    expected = whole_batch(model, batch)
    parts = [{key: value[rows] for key, value in batch.items()} for rows in (slice(2, 4), slice(2), slice(4, 6))]
    length = 7 if kind == "question answering" else 6  # There, padding takes part in the softmax.
    shorter = {key: value[:, :length].clone() if value.shape[1:] == (7,) else value for key, value in parts[2].items()}
    assert_matches(step_on(model).accumulate([*parts[:2], hf.BatchEncoding(shorter)]), model, expected)


@every_kind
def test_bfloat16_autocast(kind):
    model, batch = model_and_batch(kind)
    expected = whole_batch(model, batch, autocast=True)
    # The parts' gradients are rounded to 8 bits apart from each other.
    assert_matches(step_on(model, micro_batches=3, precision="bf16")(batch), model, expected, tolerance=2**-6)


@pytest.mark.parametrize("kind", ["GPT-2", "Llama", "masked", "seq2seq"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(kind, reentrant):
    model, batch = model_and_batch(kind)
    expected = whole_batch(model, batch)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_matches(step_on(model, micro_batches=3)(batch), model, expected)


@pytest.mark.parametrize("kind", ["GPT-2", "masked"])
def test_compiled(kind):
    model, batch = model_and_batch(kind)
    expected = whole_batch(model, batch)
    assert_matches(step_on(torch.compile(model, backend="aot_eager"), micro_batches=3)(batch), model, expected)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, labels):
        return self.inner(input_ids, attention_mask=attention_mask, labels=labels)


def test_labels_are_found_by_position_inside_a_mapping_and_through_a_wrapper():
    model, batch = model_and_batch("Llama")
    expected = whole_batch(model, batch)
    hide_graph(model)
    assert_matches(step_on(Wrapper(model), micro_batches=3)(*batch.values()), model, expected)
    assert_matches(step_on(model, lambda model, inputs: model(**inputs), micro_batches=3)(batch), model, expected)
    with pytest.warns(UserWarning, match="under the name `labels`"):
        step_on(model, lambda model, x, y: model(x, labels=y))(batch["input_ids"], batch["labels"])


@pytest.mark.parametrize(("reduction", "divisor"), [("mean", 1), ("sum", 3)])
def test_a_ctc_loss_is_weighted_by_rows(reduction, divisor):
    quiet = dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout"), 0.0)
    config = hf.Wav2Vec2Config(
        **{"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
        **{"conv_dim": [4], "conv_stride": [2], "conv_kernel": [4], "num_conv_pos_embeddings": 4},
        **{"layerdrop": 0.0, "mask_time_prob": 0.0, "ctc_loss_reduction": reduction, **quiet},
    )
    model = hf.Wav2Vec2ForCTC(config)
    batch = {"input_values": torch.randn(3, 20), "labels": torch.tensor([[1, 2, 3], [4, 5, -100], [6, -100, -100]])}
    expected = whole_batch(model, batch, divisor=divisor)
    for parts in (1, 2):
        assert_matches(step_on(model, micro_batches=parts)(batch), model, expected)


@pytest.mark.parametrize("parts", [1, 3])
def test_a_batch_without_labels_that_count_is_skipped_and_is_no_overflow(parts):
    model, batch = model_and_batch("GPT-2")
    batch["labels"][:, 1:] = -100
    report = step_on(model, micro_batches=parts)(batch)
    assert (report.skipped, report.overflow, report.loss) == (True, False, 0)


def test_mistakes_name_their_remedy():
    model, batch = model_and_batch("Llama")
    with pytest.raises(TypeError, match="needs `labels`"):
        step_on(model)(input_ids=batch["input_ids"])
    with pytest.raises(ValueError, match="Leave out num_items_in_batch"):
        step_on(model, micro_batches=2)(**batch, num_items_in_batch=torch.tensor(10))
    with pytest.raises(TypeError, match="count must be one number"):
        step_on(hf.BertForMaskedLM(bert()))(**batch, return_dict=False)


@pytest.mark.filterwarnings("error::surestep.TrainingWarning")
def test_a_compiled_model_with_virtual_tokens_counts_its_first_label():
    class Prompted(torch.nn.Module):
        """Prompt tuning, as peft does it."""

        def __init__(self):
            super().__init__()
            self.base = hf.GPT2LMHeadModel(gpt2())
            self.prompt = torch.nn.Parameter(torch.randn(1, 2, self.base.config.n_embd))

        def forward(self, input_ids, labels):
            embedded = torch.cat([self.prompt.expand(len(labels), -1, -1), self.base.transformer.wte(input_ids)], 1)
            return self.base(inputs_embeds=embedded, labels=torch.nn.functional.pad(labels, (2, 0), value=-100))

    model, tokens = Prompted(), torch.randint(5, (4, 4))
    labels = tokens.masked_fill(torch.arange(4) >= torch.tensor([[1], [2], [4], [4]]), -100)
    (expected,) = torch.autograd.grad(model(tokens, labels).loss, model.prompt)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    TrainStep(torch.compile(model, backend="aot_eager"), optimizer, micro_batches=2, max_grad_norm=None)(
        input_ids=tokens, labels=labels
    )
    torch.testing.assert_close(model.prompt.grad, expected)


@pytest.mark.parametrize("kind", ["GPT-2", "Llama", "masked", "seq2seq", "token classes"])
def test_muon_takes_the_blocks_matrices_and_no_embedding_or_head(kind):
    model, _ = model_and_batch(kind)
    taken = {param for group in Muon(model).param_groups if group["use_muon"] for param in group["params"]}
    for name, param in model.named_parameters():
        is_in_a_block = any(map(str.isdigit, name.split("."))) or "transform.dense" in name
        assert (param in taken) == (is_in_a_block and param.dim() == 2 and "bias" not in name), name
