"""Causal language models of four blocks with random weights, and padded batches for them."""

import torch
import transformers as hf

from tests.support.cuda import seeded

WORDS = 32
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 8}
_ALTERNATING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}
_OPTIONS = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 3},
    "qwen2": {**_GROUPED, **_ALTERNATING, "use_sliding_window": True},
    "qwen3": {**_GROUPED, "tie_word_embeddings": True},
    "gemma": _GROUPED,
    "gemma2": {**_GROUPED, **_ALTERNATING, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5},
    "gemma3_text": {**_GROUPED, **_ALTERNATING},
    "phi": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 8, "dropout": 0.0},
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "bloom": {},
    "gptj": {"rotary_dim": 4},
}
KINDS = list(_OPTIONS)


def config_of(kind, **options):
    return hf.AutoConfig.for_model(kind, **_SIZES | _OPTIONS.get(kind, {}) | options)


def causal_model(kind, seed=0, **options):
    """Its weights are far from their initial values, so that each has an effect."""
    torch.manual_seed(seed)
    model = hf.AutoModelForCausalLM.from_config(config_of(kind, **options))
    for param in model.parameters():
        param.detach().add_(torch.randn_like(param), alpha=0.1)
    return model


def on_meta(kind, **options):
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(config_of(kind, **options))


def padded_batch(rows=8, length=7, seed=0):
    """Rows are padded on either side, and the first two have no label."""
    generator = seeded(seed)
    tokens = torch.randint(2, WORDS, (rows, length), generator=generator)
    mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)).long()
    mask[1::2] = mask[1::2].flip(1)
    labels = tokens.masked_fill(mask == 0, -100)
    labels[: 2 * (rows > 2)] = -100
    return hf.BatchEncoding({"input_ids": tokens * mask, "attention_mask": mask, "labels": labels})


def through(stages, batch):
    handed = ()
    for stage in stages:
        handed = (stage(*handed, **batch),)
    return handed[0]
