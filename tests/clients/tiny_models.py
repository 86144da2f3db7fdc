"""Hugging Face models with random weights and no dropout, and batches for them. Nothing is downloaded."""

import tokenizers
import torch
import transformers as hf

WORDS, ROWS, LENGTH = 32, 6, 7
_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def gpt2(dropout=0.0, **options):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return hf.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=16, **_TOKENS, **dropouts, **options)


def bert(**options):
    return hf.BertConfig(**_SIZES, **_TOKENS, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **options)


def electra():
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return hf.ElectraConfig(**_SIZES, **_TOKENS, **dropouts, embedding_size=8)


def llama():
    return hf.LlamaConfig(**_SIZES, **_TOKENS)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5Config(**sizes, **_TOKENS, dropout_rate=0.0, decoder_start_token_id=0)


def bart():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    return hf.BartConfig(d_model=8, **sizes, **_TOKENS, dropout=0.0)


def tokenizer():
    """It knows the numbers from 2 to 31."""
    vocabulary = {"[PAD]": 0, "[UNK]": 1} | {str(number): number for number in range(2, WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]")


def token_labels(classes=WORDS):
    """Rows count very different numbers of labels: the middle two none, and the last only its first."""
    kept = ["1111111", "0001100", "0000000", "0000000", "1011000", "1000000"]
    ignored = torch.tensor([[mark == "0" for mark in row] for row in kept])
    return {"labels": torch.randint(classes, (ROWS, LENGTH)).masked_fill(ignored, -100)}


def answers():
    """The middle two and the last lie past the end of their passages."""
    return {"start_positions": torch.tensor([1, 0, 9, 7, 2, 8]), "end_positions": torch.tensor([3, 0, 9, 8, 2, 9])}


KINDS = {
    "GPT-2": lambda: (hf.GPT2LMHeadModel(gpt2()), token_labels()),
    "Llama": lambda: (hf.LlamaForCausalLM(llama()), token_labels()),
    "shifted by the caller": lambda: (
        hf.LlamaForCausalLM(llama()),
        {"labels": torch.ones(ROWS, LENGTH, dtype=torch.int64), "shift_labels": token_labels()["labels"]},
    ),
    "decoder that does not shift": lambda: (hf.BartForCausalLM(bart()), token_labels()),
    "masked": lambda: (hf.BertForMaskedLM(bert()), token_labels()),
    "seq2seq": lambda: (hf.T5ForConditionalGeneration(t5()), token_labels()),
    "token classes": lambda: (hf.BertForTokenClassification(bert(num_labels=3)), token_labels(3)),
    "sequence classes": lambda: (
        hf.BertForSequenceClassification(bert(num_labels=3)),
        {"labels": torch.tensor([0, 2, -100, -100, 1, -100])},
    ),
    "causal sequence classes": lambda: (
        hf.GPT2ForSequenceClassification(gpt2(num_labels=3)),
        {"labels": torch.tensor([0, 2, -100, -100, 1, -100])},
    ),
    "several labels": lambda: (hf.BertForSequenceClassification(bert(num_labels=3)), {"labels": torch.rand(ROWS, 3)}),
    "regression": lambda: (hf.BertForSequenceClassification(bert(num_labels=1)), {"labels": torch.randn(ROWS)}),
    "replaced tokens": lambda: (hf.ElectraForPreTraining(electra()), {"labels": torch.randint(2, (ROWS, LENGTH))}),
    "question answering": lambda: (hf.BertForQuestionAnswering(bert()), answers()),
}


def model_and_batch(kind):
    """The batch is a tokenizer's own output, padded, with the labels added."""
    model, labels = KINDS[kind]()
    texts = [" ".join(map(str, torch.randint(2, WORDS, (length,)).tolist())) for length in (7, 5, 2, 4, 6, 3)]
    batch = tokenizer()(texts, padding=True, return_tensors="pt")
    batch.update(labels)
    return model.train(), batch
