"""What a forward pass shows and its autograd graph does not: where gradients were cut, and what went into a loss."""

import collections
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surestep._torch.dispatch import is_in_custom_function
from surestep.plugins.checks.ancestry import Ancestry
from surestep.runtime.outer_products import ACCIDENT, NEW_AXIS, PAIRS, TABLE, Table, is_square
from surestep.runtime.text import place_of

# The kinds of cut. Noise is dropout or batch statistics in a pass without gradients.
DETACHED, DERIVATIVE, ROUNDED, NOISE = range(4)

# Keys of a node's `metadata`: a loss function's `Call`; and the cuts that only a sum's operand without a gradient has.
CALL = "surestep.call"
ADDEND = "surestep.addend"
NUMBER = "surestep.number"  # A Python number in a sum, with the cuts that it may have been computed from.

_READS_NO_VALUES = re.compile(r".*_like$|new(_|$)")
_READS_ONLY_THE_FIRST = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_DETACHES = {"detach", "detach_", "data", "tensor"}
_DRAWS = re.compile(r"(rand(n|int|perm)?(_like)?|normal_?|uniform_|bernoulli_?|multinomial|poisson)$")
_SUMS = re.compile(r"(__[ri]?)?(add|sub)_*$")
_LOSSES = {"cross_entropy", "nll_loss", "kl_div", "ctc_loss", "binary_cross_entropy_with_logits"}
_CONTRACTIONS = {"matmul", "__matmul__", "mm", "outer", "ger", "einsum", "linear", "cdist", "kron", "tensordot"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_MOST_KEPT = 16
_REPEATS = 4


class Cut(NamedTuple):
    """A place where values go on without their gradient. `leaves` are those behind it, as `Ancestry` has them."""

    kind: int
    leaves: int
    module: nn.Module | None  # The latest that was called.
    resting: nn.Module | None  # The one before it, if that was in evaluation mode.
    place: str


class Origin(NamedTuple):
    """The cuts that a value depends on, a bit for each. `direct` has those from which a gradient could have flowed."""

    cuts: int = 0
    direct: int = 0
    table: Table | None = None  # For a table of data.
    has_new_axis: bool = False
    is_made_up: bool = False  # For a square that is no data: it may only have taken on an accident's shape.


class Call(NamedTuple):
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    place: str


_NOTHING = Origin()


def _tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


class Trace:
    def __init__(self) -> None:
        self.cuts: list[Cut] = []
        self.exported = 0  # The cuts whose values have left torch as arrays or lists.
        self.ancestry = Ancestry()
        self.has_losses = False
        self.initialised: set[int] = set()  # The ids of parameters that were filled with random numbers.
        self.tokens: list[Tensor] = []  # What embeddings have looked up.
        self.draws: list[Tensor] = []
        self.batch: Tensor | None = None  # The first data that met a parameter.
        self.tested = 0  # The cuts whose values have decided an `if`.
        self.has_repeats = False  # Whether a module got one input again and again, as when dropout is sampled.
        self.refits_statistics = False  # As `update_bn` does.
        self._has_causal_attention = False
        self._recurrences: list[bool] = []  # Whether each runs one way.
        self._input: weakref.ref[Tensor] | None = None
        self._takers: collections.Counter[int] = collections.Counter()
        self._latest_numbers = 0
        self._module: nn.Module | None = None
        self._resting: nn.Module | None = None
        self._derivatives = 0
        self._roundings = 0
        self._of_weights_alone = 0  # Such cuts leave torch for a log or a file.
        self._origins: dict[int, tuple[weakref.ref[Tensor], Origin]] = {}
        self._numbers: dict[int, tuple[float, Origin]] = {}  # From `item()`, kept so that their ids stay theirs.

    @property
    def is_causal(self) -> bool:
        """Two recurrent networks may be an encoder and a decoder."""
        return self._has_causal_attention or self._recurrences == [True]

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        if args and type(args[0]) is Tensor and not torch.is_grad_enabled():
            self._note_input(module, args[0])
        self._resting = None if self._module is None or self._module.training else self._module
        self._module = module
        self.refits_statistics |= vars(module).get("momentum", 0) is None and not torch.is_grad_enabled()

    def _note_input(self, module: nn.Module, tensor: Tensor) -> None:
        if self._input is None or self._input() is None:
            self._input = weakref.ref(tensor)
            self._takers.clear()
        if self._input() is tensor:
            self._takers[id(module)] += 1
            self.has_repeats |= self._takers[id(module)] >= _REPEATS

    def origin_of(self, value: Any) -> Origin:
        if type(value) is float:
            return self._numbers.get(id(value), (value, _NOTHING))[1]
        known = self._origins.get(id(value))
        return known[1] if known is not None and known[0]() is value else _NOTHING

    def cuts_in(self, bits: int) -> Iterator[Cut]:
        flags = reversed(f"{bits:b}")
        return (cut for cut, flag in zip(self.cuts, flags, strict=False) if flag == "1")

    def note(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        outputs = _tensors([args[0] if name == "__setitem__" else result])
        if not outputs:
            if name in ("item", "__float__", "numpy", "tolist", "__array__"):
                self._note_export(args[0], result)
            elif name == "__bool__":
                self.tested |= self.origin_of(args[0]).cuts
            return
        if name.endswith(("uniform_", "normal_")) and isinstance(outputs[0], nn.Parameter):
            self.initialised.add(id(outputs[0]))
            return
        is_draw = _DRAWS.match(name) is not None
        if is_draw and kwargs.get("generator") is None and len(self.draws) < _MOST_KEPT:
            self.draws.append(outputs[0].detach())
        if _READS_NO_VALUES.match(name):
            if is_square(outputs[0].shape):
                self._set(outputs[0], Origin(is_made_up=True))
            return
        if name == "broadcast_tensors":
            for tensor, output in zip(_tensors(args), outputs, strict=True):
                origin = self.origin_of(tensor)
                self._set(output, origin._replace(is_made_up=origin.is_made_up or tensor.shape != output.shape))
            return
        inputs = _tensors(args[:1] if name in _READS_ONLY_THE_FIRST else (*args, *kwargs.values()))
        is_layer = torch.is_grad_enabled() and any(isinstance(tensor, nn.Parameter) for tensor in inputs)
        self._note_call(name, args, kwargs, inputs, outputs[0], is_layer)
        cuts = direct = 0
        for value in (*inputs, *(args if self._numbers else ())):
            origin = self.origin_of(value)
            cuts |= origin.cuts
            direct |= origin.direct
        if "mul" in name and any(type(arg) in (int, float) and arg == 0 for arg in args):  # A term that is turned off.
            cuts &= ~self._roundings
            direct = 0
        elif is_layer:  # What goes into a layer is its input, whatever it was made from.
            direct = 0
        elif name in _DETACHES:  # The user does not want this derivative's gradient.
            direct &= ~self._derivatives
        cut = self._cut(name, args, kwargs, inputs, outputs)
        if cut and all(isinstance(tensor, nn.Parameter) for tensor in inputs):
            self._of_weights_alone |= cut
        table = self._table(name, inputs, outputs[0])
        is_made_up = is_square(outputs[0].shape) and not any(map(self._is_given_matrix, inputs))
        for output in outputs:
            is_smooth = output.is_floating_point() and not (is_draw or name == "sign")
            has_new_axis = name == "unsqueeze" or (name == "__getitem__" and output.dim() > inputs[0].dim())
            new = 0 if output.requires_grad and torch.is_grad_enabled() else cut
            self._set(output, Origin(cuts | new, (direct | new) * is_smooth, table, has_new_axis, is_made_up))

    def _set(self, tensor: Tensor, origin: Origin) -> None:
        if origin == _NOTHING:
            self._origins.pop(id(tensor), None)
        elif not isinstance(tensor, nn.Parameter):  # A weak reference would keep `module.to` from swapping it.
            self._origins[id(tensor)] = weakref.ref(tensor), origin

    def _new_cut(self, kind: int, sources: Sequence[Tensor]) -> int:
        bit = 1 << len(self.cuts)
        self.cuts.append(Cut(kind, self.ancestry.leaves_behind(sources), self._module, self._resting, place_of()))
        if kind == DETACHED:
            self.ancestry.mark_near(sources, bit)
        elif kind == ROUNDED:
            self._roundings |= bit
        return bit

    def _cut(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[Tensor], outputs: list[Tensor]
    ) -> int:
        """Return the bits of the cuts that this call makes."""
        sources = [tensor for tensor in inputs if tensor.requires_grad]
        if not torch.is_grad_enabled():
            if is_in_custom_function():
                return 0
            noise = self._new_cut(NOISE, []) if _is_noisy(name, args, kwargs) else 0
            return noise | (self._new_cut(DETACHED, sources) if sources else 0)
        if not sources or all(output.requires_grad for output in outputs):
            return 0
        if name in _DETACHES:
            return self._new_cut(DETACHED, sources)
        if name == "grad":
            if kwargs.get("create_graph") or any(isinstance(tensor, nn.Parameter) for tensor in inputs):
                return 0
            bit = self._new_cut(DERIVATIVE, sources)
            self._derivatives |= bit
            return bit
        return 0 if all(output.is_floating_point() for output in outputs) else self._new_cut(ROUNDED, sources)

    def _note_export(self, tensor: Tensor, result: Any) -> None:
        origin = self.origin_of(tensor)
        cut = self._new_cut(DETACHED, [tensor]) if tensor.requires_grad else 0
        if type(result) is not float:
            self.exported |= (origin.cuts | cut) & ~self._of_weights_alone if tensor.numel() > 1 else 0
        else:
            self._numbers[id(result)] = result, Origin(origin.cuts | cut, origin.direct | cut)
            if self.batch is not None:  # Before the first layer, it is the last step's log.
                self._latest_numbers |= origin.direct | cut

    def _note_call(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inputs: list[Tensor],
        output: Tensor,
        is_layer: bool,
    ) -> None:
        if is_layer and self.batch is None:
            self.batch = next((each.detach() for each in inputs if not isinstance(each, nn.Parameter)), None)
        if name == "embedding" and torch.is_grad_enabled() and len(self.tokens) < _MOST_KEPT:
            self.tokens.append(inputs[0])
        node: Any = output.grad_fn
        if node is None:
            return
        if name in _LOSSES:
            node.metadata[CALL] = Call(name, args, kwargs, place_of())
            self.has_losses = True
        elif kwargs.get("is_causal"):
            self._has_causal_attention = True
        elif name in _RECURRENT:
            self._recurrences.append(not getattr(self._module, "bidirectional", True))
        elif name == "stack" and output.dim() == 1:
            self._note_stack(inputs, node)
        elif len(args) == 2 and (match := _SUMS.match(name)):
            self._note_sum(args, output, is_difference=match[2] == "sub")

    def _note_sum(self, args: Sequence[Any], output: Tensor, *, is_difference: bool) -> None:
        if is_difference and output.dim():  # An error, or a baseline that is taken off.
            return
        node: Any = output.grad_fn
        for operand, other in (args, args[::-1]):
            # After `total += term`, the operand is the sum itself.
            has_none = node.next_functions[0][0] is None if operand is output else not _needs_gradient(operand)
            if has_none and (own := self._lost_by(operand) & ~self.origin_of(other).cuts):
                node.metadata[ADDEND] = own
            elif type(operand) is float and self._latest_numbers:
                node.metadata[NUMBER] = operand, self._latest_numbers

    def _note_stack(self, terms: list[Tensor], node: Any) -> None:
        lost = shared = 0
        for term in terms:
            if term.requires_grad:
                shared |= self.origin_of(term).cuts
            else:
                lost |= self._lost_by(term)
        if own := lost & ~shared:
            node.metadata[ADDEND] = own

    def _lost_by(self, term: Any) -> int:
        """Return the cuts that leave a term without a gradient. A single number may be a score of rounded outputs."""
        origin = self.origin_of(term)
        is_a_number = isinstance(term, Tensor) and not term.dim()
        return origin.direct | (origin.cuts & self._roundings & ~self.tested if is_a_number else 0)

    def _is_given_matrix(self, tensor: Tensor) -> bool:
        is_wide = tensor.dim() > 1 and min(tensor.shape[-2:]) > 1
        return is_wide and not (tensor.requires_grad or self.origin_of(tensor).is_made_up)

    def _table(self, name: str, inputs: list[Tensor], output: Tensor) -> Table | None:
        """Note a table of pairs under its autograd node. Return one that has none, to go on with the data."""
        is_loss = name.endswith("_loss")
        if not (is_square(output.shape[:2]) or is_loss) or name in _CONTRACTIONS or not output.is_floating_point():
            return None
        node: Any = output.grad_fn
        if node is not None and any(is_square(each.shape) and self._is_given_matrix(each) for each in inputs):
            node.metadata[TABLE] = Table(PAIRS, ())  # Data that is a square itself, such as an image.
            return None
        table = next(filter(None, (self.origin_of(tensor).table for tensor in inputs)), None)
        others = (tensor for tensor in inputs if self.origin_of(tensor).table is None and tensor is not output)
        if table is not None and any(is_square(tensor.shape) for tensor in others):  # The square was there anyway.
            return None
        columns = [tensor for tensor in inputs if tensor.dim() > 1 and tensor.size(1) == 1 < len(tensor)]
        if table is None and columns and not any(_is_a_table(tensor, columns[0]) for tensor in inputs):
            table = self._new_table(columns[0], inputs)
        if table is None or node is None:
            return table if table is None or table.origin == ACCIDENT else None
        node.metadata[TABLE] = table._replace(origin=ACCIDENT) if is_loss and table.origin != PAIRS else table
        return None

    def _new_table(self, column: Tensor, inputs: list[Tensor]) -> Table | None:
        rows = len(column)
        rest = column.shape[2:]
        shapes = [(rows, *rest)] if rest else [(rows,), (1, rows)]
        row = next((each for each in inputs if each.shape in shapes and not isinstance(each, nn.Parameter)), None)
        if row is None:
            return None
        origin = self._table_origin(column, row)
        return None if rest and origin == NEW_AXIS else Table(origin, tuple(column.shape), place_of())

    def _table_origin(self, column: Tensor, row: Tensor) -> int:
        if column.data_ptr() == row.data_ptr():
            return PAIRS
        if row.dim() == column.dim():
            return PAIRS if column.requires_grad and row.requires_grad else NEW_AXIS
        return NEW_AXIS if self.origin_of(column).has_new_axis else ACCIDENT


def _is_a_table(tensor: Tensor, column: Tensor) -> bool:
    return tensor.dim() == column.dim() and is_square(tensor.shape[:2])


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_noisy(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a batch of several rows goes through dropout, or moves running statistics."""
    if not kwargs.get("training") or args[0].dim() < 2 or len(args[0]) < 2:
        return False
    return ("dropout" in name and kwargs.get("p", 0) > 0) or (name == "batch_norm" and args[1] is not None)
