"""The demo's model and data: a small causal transformer over the bytes of a text."""

import torch
from torch import Tensor, nn

CONTEXT = 64


class Embedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        for table in (self.bytes, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.bytes(tokens) + self.positions.weight[: tokens.size(1)]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.attention_in(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def byte_transformer(width: int = 96, blocks: int = 2, heads: int = 4) -> nn.Sequential:
    layers = (Block(width, heads) for _ in range(blocks))
    return nn.Sequential(Embedding(width), *layers, nn.LayerNorm(width), nn.Linear(width, 256))


def next_byte_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def language_reference() -> bytes:
    from pydoc_data.topics import topics

    return "\n".join(topics.values()).encode()


def as_tokens(text: bytes) -> Tensor:
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def sample(tokens: Tensor, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return random windows of the text, and the same windows one byte later."""
    starts = torch.randint(len(tokens) - CONTEXT, (rows, 1), generator=generator)
    windows = tokens[starts + torch.arange(CONTEXT + 1)].long()
    return windows[:, :-1], windows[:, 1:]
