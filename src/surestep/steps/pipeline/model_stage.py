"""A stage of a Hugging Face language model.

It runs the model's own forward, so masks, positions, scales and the loss are the model's. Zeros stand in for the
weights before its share, earlier stages' blocks are passed over, and the forward is left where its share ends.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from surestep._torch.module_copies import children_of, own_tensors, put_tensor, share_contents, tree_copy
from surestep.loss.labels import pretrained_model
from surestep.steps.pipeline.anatomy import Anatomy, pieces
from surestep.steps.pipeline.blocks import hidden_state, intercepted

LABELS = ("labels", "shift_labels")
_TEXT = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids", *LABELS)
_FROM_ALL_BLOCKS = ("output_router_logits", "output_hidden_states", "output_attentions")


class _StageEnds(Exception):
    """Carries the hidden state out of the model's forward."""


def refuse_outputs_of_all_blocks(model: nn.Module, options: dict[str, Any]) -> None:
    for name in _FROM_ALL_BLOCKS:
        if getattr(pretrained_model(model).config, name, False) if options.get(name) is None else options[name]:
            raise ValueError(f"{name}=True needs all blocks on one rank. Set it to False, in the config and the batch.")


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


class ModelStage(nn.Module):
    """Runs a model from one boundary to another. None stands for the model's own start or end.

    Attributes:
        whole: The model with only this stage's weights. It is no child, but has the same children.
    """

    whole: nn.Module

    def __init__(self, model: nn.Module, anatomy: Anatomy, start: int | None, stop: int | None) -> None:
        super().__init__()
        self._path = anatomy.path
        self._lengths = anatomy.lengths
        self._start = start
        self._stop = stop
        self.training = model.training
        whole = tree_copy(model)
        # The modules and names under which the forward finds zeros in the place of the first stage's weights.
        self._zeroed: list[tuple[nn.Module, str, Tensor]] = []
        for path, piece in pieces(whole, anatomy.path).items():
            if (stop if path in anatomy.after else start) is not None:
                self._leave_out(whole, path, piece, is_run=path in anatomy.before)
        blocks = children_of(model.get_submodule(anatomy.path))
        own = range(len(anatomy.lengths))[start:stop]
        kept = nn.Sequential(OrderedDict((str(index), blocks[str(index)]) for index in own))
        kept.training = model.training
        whole.set_submodule(anatomy.path, kept)
        self._others = {int(name): tree_copy(block, _on_meta) for name, block in blocks.items() if int(name) not in own}
        vars(self)["whole"] = whole
        share_contents(self, whole)

    def _leave_out(self, whole: nn.Module, path: str, piece: nn.Module | Tensor, *, is_run: bool) -> None:
        """Replace another stage's piece by a meta copy, which gets zeros later if the forward runs it."""
        prefix, _, name = path.rpartition(".")
        parent = whole.get_submodule(prefix)
        delattr(parent, name)
        if isinstance(piece, Tensor):
            outline = _on_meta(piece)
            vars(parent)[name] = outline
            if is_run:
                self._zeroed.append((parent, name, outline))
        else:
            hollow = tree_copy(piece, _on_meta).eval()
            vars(parent)[name] = hollow
            if is_run:
                self._zeroed += [(m, key, held) for m in hollow.modules() for key, held, _ in own_tensors(m)]

    @property
    def config(self) -> Any:
        return pretrained_model(self.whole).config

    def get_output_embeddings(self) -> nn.Module | None:
        return pretrained_model(self.whole).get_output_embeddings() if self._stop is None else None

    def forward(self, hidden: Tensor | None = None, /, **batch: Any) -> Any:
        """Return the hidden state for the next stage or, from the last, the model's output."""
        if (hidden is None) != (self._start is None):
            raise TypeError("Call the first stage as stage(**batch), and each later one as stage(hidden, **batch).")
        if unknown := [name for name, value in batch.items() if isinstance(value, Tensor) and name not in _TEXT]:
            raise ValueError(f"A model that was cut takes {', '.join(_TEXT)}, but not {unknown[0]}. Leave it out.")
        refuse_outputs_of_all_blocks(self.whole, batch)
        if hidden is not None:
            self._put_zeros(hidden)
        own = children_of(self.get_submodule(self._path))
        blocks = [self._others[i] if i in self._others else own[str(i)] for i in range(len(self._lengths))]

        def call(index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if index not in self._others:
                return blocks[index](*args, **kwargs)
            passed = hidden_state(args, kwargs)
            length = self._lengths[index]
            return passed if length is None else (passed, *[None] * (length - 1))

        def at_boundary(number: int, found: Tensor) -> Tensor:
            if number == self._stop:
                raise _StageEnds(found)
            return hidden if number == self._start and hidden is not None else found

        self.whole.training = self.training
        try:
            with intercepted(self.whole, self._path, blocks, call, at_boundary):
                return self.whole(**batch | {"use_cache": False, "return_dict": True})
        except _StageEnds as end:
            return end.args[0]

    def _put_zeros(self, like: Tensor) -> None:
        """Put zeros in the place of the first stage's weights.

        Masks and rotary tables take the embeddings' dtype and device, which are the hidden state's.
        """
        for module, name, outline in self._zeroed:
            dtype = None if outline.is_floating_point() else outline.dtype
            zeros = like.new_zeros((), dtype=dtype).expand(outline.shape)
            if name in vars(module):
                vars(module)[name] = zeros
            else:
                put_tensor(module, name, zeros)
