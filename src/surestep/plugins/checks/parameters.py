"""Parameters that the loss depends on, and that do not train."""

import functools
import gc
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep._torch import nodes
from surestep._torch.autograd import parents_of
from surestep._torch.fsdp import is_fsdp
from surestep._torch.modules import all_modules, own_parameters
from surestep._torch.tensors import is_dtensor, versions
from surestep.distributed.checksums import has_plain_bits
from surestep.engine.state import TrainingState
from surestep.plugins.checks.base import Check, sample
from surestep.plugins.checks.graph import LossGraph
from surestep.runtime.flags import Flag, all_of, any_of, none_of
from surestep.runtime.text import listing, place_of
from surestep.runtime.trees import reachable, tensors_in
from surestep.runtime.wrappers import trained_parameters

_UNTRAINED_FOR = 20
_NEVER_AFTER = 190
_SHORTEST_RUN = 3
_COEFFICIENTS = 16  # A larger tensor that is no `nn.Parameter` is taken for an input.
_WEIGHT_POSITIONS = {"Mm": 1, "Addmm": 2, "Convolution": 1, "Embedding": 0}
_SELECTIVE = 0.1  # Whoever trains less than this share of the weights has picked them.


class AsTheyWere:
    """Tells whether some tensors have kept their values, whatever could have written to them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._samples = [sample(tensor).clone() for tensor in tensors]
        self._versions = versions(tensors)

    def keep_only(self, is_wanted: Callable[[Tensor], bool]) -> None:
        """Those that the host knows to have been written to go too."""
        marks = zip(self.tensors, self._versions, versions(self.tensors), strict=True)
        kept = [then == now and is_wanted(tensor) for tensor, then, now in marks]
        self.tensors = list(itertools.compress(self.tensors, kept))
        self._samples = list(itertools.compress(self._samples, kept))
        self._versions = list(itertools.compress(self._versions, kept))

    def are_unchanged(self) -> Flag:
        pairs = [(old, sample(tensor)) for old, tensor in zip(self._samples, self.tensors, strict=True)]
        return all_of(old.shape == new.shape and (old.to(new) == new).all() for old, new in pairs)


def _held_by_any_optimizer() -> set[int]:
    """A tensor does not know its optimizer, so this searches all objects."""
    found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
    return set(map(id, trained_parameters([each for each in found if "param_groups" in vars(each)])))


def _unregistered(modules: Sequence[nn.Module]) -> list[Tensor]:
    """Return what `parameters()` misses: tensors and layers that a module keeps as they are, or in a list or dict."""
    values = [value for module in modules for name, value in vars(module).items() if not name.startswith("_")]
    values = [value for value in values if type(value) in (list, dict, tuple, Tensor)]
    layers = set(tensors_in(values, nn.Module)) - set(modules)
    found = own_parameters(all_modules(list(layers))) + list(tensors_in(values))
    registered = set(map(id, own_parameters(modules)))
    return [tensor for tensor in found if id(tensor) not in registered]


def _are_as_initialised(params: Sequence[Tensor]) -> Flag:
    """Training takes weights out of the ±1/√fan_in that torch draws them from, and leaves no bias or gain constant."""
    matrices = [param for param in params if param.dim() > 1]
    vectors = [sample(param) for param in params if param.dim() == 1 and len(param) > 1]
    are_inside = all_of(sample(each).abs().max() <= (each.numel() / len(each)) ** -0.5 for each in matrices)
    return any_of([are_inside, bool(vectors) and all_of((each == each[0]).all() for each in vectors)])


def _meets_an_operand(node: Any) -> bool:
    return len(node.next_functions) > 1 or nodes.takes_data(node)


def _first_meetings(graph: LossGraph, leaf: Any) -> list[Any]:
    """Return the nodes in which a leaf first meets another operand."""
    found = reachable([leaf], lambda node: [] if _meets_an_operand(node) else graph.users[node])
    return list(filter(_meets_an_operand, found))


def _is_a_weight(graph: LossGraph, node: Any) -> bool:
    """Whether a leaf is a parameter, or stands where a layer's weights do. Points of a PDE need gradients too."""
    if isinstance(graph.leaves[node], nn.Parameter):
        return True
    for user in _first_meetings(graph, node):
        kind = nodes.kind_of(user)
        if kind in _WEIGHT_POSITIONS and node in _sources(user.next_functions[_WEIGHT_POSITIONS[kind]][0]):
            return True
    return False


def _sources(node: Any) -> list[Any]:
    """Return a node and those behind it, as far as each has one operand."""
    found = [node]
    while found[-1] is not None and len(found[-1].next_functions) == 1:
        found.append(found[-1].next_functions[0][0])
    return found


def _is_an_anchor(graph: LossGraph, leaf: Any, own: set[Any]) -> bool:
    """Whether a leaf is only compared with trained weights, as a copy is that they should stay near."""
    operands = (user.next_functions for user in graph.users[leaf] if nodes.kind_of(user) in ("Sub", "MseLoss", "Dist"))
    return sum(any(up in own for up, _ in each) for each in operands) == len(graph.users[leaf])


def _has_a_term_of_its_own(graph: LossGraph, leaves: set[Any], after_trained: set[Any]) -> bool:
    """Whether what is computed from these leaves meets the trained weights only as a number, in the loss's sum."""
    after = graph.nodes_after(leaves)
    joined = after & after_trained
    shapes = [shape for node in joined for up, shape in nodes.inputs_of(node) if up in after and up not in joined]
    return bool(joined) and joined <= graph.only_added and all(math.prod(shape) == 1 for shape in shapes)


class Untrained(Check):
    """Looks for a trainable leaf of the loss that no optimizer holds, and that nothing else changes.

    A fixed network that runs on data alone, such as a backbone or a teacher, is taken to be left out on purpose.
    """

    name = "untrained_parameter"
    other_names = ("replaced_layer",)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        # Parameters go by their ids: a weak reference would keep `module.to` from swapping one.
        self._at_first = set(map(id, own_parameters(all_modules(training.modules))))
        self._judged_parameters: set[int] = set()
        self._judged: dict[int, weakref.ref[Tensor]] = {}
        self._suspects: AsTheyWere | None = None
        self._doubt: Flag = True
        self._seen_again: set[int] = set()  # An input that needs a gradient is mostly new in each step.
        self._replaced: set[int] = set()
        self._steps_with_new: set[int] = set()
        self._where = ""
        self._since = 0

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        self._look_for_replaced()
        if self.training.by_closure or step >= self._since + _UNTRAINED_FOR:
            self._judge()

    def on_end(self, steps: int) -> None:
        self._judge()

    def _look_for_replaced(self) -> None:
        """These are told at once, since the optimizer can be seen to be older than they are."""
        owned = own_parameters(all_modules(self.training.modules))
        trained = self.training.parameters()
        trained_ids = set(map(id, trained))
        if not (left_out := [param for param in owned if id(param) not in trained_ids and param.grad is not None]):
            return
        owned_ids = set(map(id, owned))
        if not any(id(param) not in owned_ids and param.grad is None and param.requires_grad for param in trained):
            left_out = [param for param in left_out if id(param) not in self._at_first]
        if left_out := [param for param in left_out if id(param) not in self._replaced]:
            self._replaced.update(map(id, left_out))
            held = _held_by_any_optimizer()
            if names := self.training.names.of([param for param in left_out if id(param) not in held]):
                self.report(
                    f"These parameters have gradients but are in no optimizer, so they never train: {listing(names)}. "
                    "They were put in after the optimizer was built, by a new layer or by "
                    "load_state_dict(assign=True). Build the optimizer and the step after that.",
                    name="replaced_layer",
                )

    def on_loss(self, graph: LossGraph) -> None:
        trained = self.training.parameters()
        known = set(map(id, trained))
        others = {node: leaf for node, leaf in graph.leaves.items() if id(leaf) not in known}
        self._look_for_new_layers(graph, others)
        if self._suspects is not None:
            if self.training.steps > self._since:
                self._seen_again.update(map(id, others.values()))
            return
        others = {node: leaf for node, leaf in others.items() if self._is_candidate(graph, node)}
        if not others or any(map(is_dtensor, trained)) or any(map(is_fsdp, all_modules(self.training.modules))):
            return
        self._judged = {key: known for key, known in self._judged.items() if known() is not None}
        for leaf in others.values():
            if isinstance(leaf, nn.Parameter):
                self._judged_parameters.add(id(leaf))
            else:
                self._judged[id(leaf)] = weakref.ref(leaf)
        if suspects := self._unexplained(graph, others, known):
            self._suspects = AsTheyWere(suspects)
            self._seen_again = set()
            self._since = self.training.steps
            self._where = graph.where

    def _look_for_new_layers(self, graph: LossGraph, others: dict[Any, Tensor]) -> None:
        """A random layer on the data alone may be an augmentation."""
        drawn = set() if graph.trace is None else graph.trace.initialised
        if not (new := [node for node, leaf in others.items() if id(leaf) in drawn and leaf.dim() > 1]):
            return
        after_trained = graph.nodes_after(graph.leaves.keys() - others.keys())
        if new := [node for node in new if after_trained.issuperset(_first_meetings(graph, node))]:
            self._steps_with_new.add(self.training.steps)
            self.report(
                f"The loss ({graph.where}) depends on weights of shape {tuple(others[new[0]].shape)} that are drawn "
                "anew in every step, so they never train. Build the layer in __init__, not in forward.",
                len(self._steps_with_new) > 1,
            )

    def _is_candidate(self, graph: LossGraph, node: Any) -> bool:
        leaf = graph.leaves[node]
        if isinstance(leaf, nn.Parameter) and id(leaf) in self._judged_parameters:
            return False
        if (judged := self._judged.get(id(leaf))) is not None and judged() is leaf:
            return False
        return has_plain_bits(leaf) and (leaf.numel() <= _COEFFICIENTS or _is_a_weight(graph, node))

    def _unexplained(self, graph: LossGraph, others: dict[Any, Tensor], trained: set[int]) -> list[Tensor]:
        self._doubt = True
        modules = all_modules(self.training.modules)
        hidden = set(map(id, _unregistered(modules)))
        if found := [leaf for node, leaf in others.items() if id(leaf) in hidden and _is_a_weight(graph, node)]:
            return found
        own = {node for node, leaf in graph.leaves.items() if id(leaf) in trained}
        others = {node: leaf for node, leaf in others.items() if not _is_an_anchor(graph, node, own)}
        weights = {node: leaf for node, leaf in others.items() if isinstance(leaf, nn.Parameter)}
        size = sum(graph.leaves[node].numel() for node in own)
        trains_an_input = not modules and any(leaf.dim() > 1 for leaf in weights.values())
        if trains_an_input or size < _SELECTIVE * sum(map(torch.numel, weights.values())):
            weights = {}
        after_trained = graph.nodes_after(own)
        on_data = {node for node in weights if not after_trained.issuperset(_first_meetings(graph, node))}
        is_a_network = any(weights[node].dim() > 1 for node in on_data)
        fixed = on_data if is_a_network and not _has_a_term_of_its_own(graph, on_data, after_trained) else set()
        found = [leaf for node, leaf in weights.items() if node not in fixed]
        # Some sums start from a zero that needs a gradient.
        small = {node for node, leaf in others.items() if leaf.numel() <= _COEFFICIENTS}
        bare = {node for node in small if not isinstance(others[node], nn.Parameter)} - graph.only_added
        found += [others[node] for node in bare if not any(map(nodes.takes_data, graph.nodes_after([node])))]
        if found or not self.training.is_watched:
            return found
        # Nobody has told us what to train, and a part that was never trained is hardly meant to stay so. Outside the
        # model, one that feeds no trained layer may be a teacher or a target.
        owned = set(map(id, own_parameters(modules)))
        layers = {meeting for node in own for meeting in _first_meetings(graph, node)}
        feeding = set(reachable(filter(nodes.takes_data, layers), parents_of))
        found = [leaf for node, leaf in weights.items() if leaf.numel() and (id(leaf) in owned or node in feeding)]
        self._doubt = _are_as_initialised(found)
        return found

    def _judge(self) -> None:
        suspects = self._suspects
        self._suspects = None
        if suspects is None or self.training.findings.has_told("replaced_layer"):
            return
        if not self.training.by_closure:
            suspects.keep_only(lambda leaf: id(leaf) in self._seen_again)
        held = functools.cache(_held_by_any_optimizer)
        suspects.keep_only(
            lambda leaf: leaf.requires_grad and id(leaf) not in self._replaced and id(leaf) not in held()
        )
        if left := suspects.tensors:
            names = {id(tensor): name for name, tensor in self.training.names.tensors().items()}
            ids = set(map(id, left))
            listed = [name for key, name in names.items() if key in ids]
            listed += [f"a tensor of shape {tuple(leaf.shape)}" for leaf in left if id(leaf) not in names]
            self.report(
                f"The loss ({self._where}) depends on trainable tensors that are in no optimizer and never change: "
                f"{listing(listed)}. Give them to the optimizer, or freeze them with requires_grad_(False). Layers in "
                "a plain list need an nn.ModuleList, and a module's own weights an nn.Parameter.",
                all_of([self._doubt, suspects.are_unchanged()]),
            )


def _copies_among(idle: Sequence[Tensor], live: Sequence[Tensor]) -> dict[int, Flag]:
    """Return by its id, for each idle weight matrix, whether a live one has the same values."""
    idle, live = ([param for param in group if param.dim() > 1 and has_plain_bits(param)] for group in (idle, live))
    if not (idle and live):
        return {}
    sums = torch.stack([sample(param).abs().sum().float().to(live[0].device) for param in (*idle, *live)])
    return dict(zip(map(id, idle), (sums[: len(idle), None] == sums[len(idle) :]).any(1), strict=True))


class NeverAGradient(Check):
    """Looks for trained parameters whose values reach the loss, and that have had no gradient since the run began.

    One that the loss does not depend on, such as an unused head, is no mistake. Nor is a part in evaluation mode, or
    a target network, which starts as a copy of the trained one.
    """

    name = "never_a_gradient"
    follows_from = ("replaced_layer", "no_gradient")

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting = {id(param): param for param in training.parameters() if param.requires_grad}
        self._cut_off: dict[int, AsTheyWere] = {}
        self._copies: dict[int, Flag] = {}
        self._place = ""
        self._steps = 0

    def on_loss(self, graph: LossGraph) -> None:
        if graph.trace is None or not self._waiting:
            return
        trace = graph.trace
        bits_of = trace.ancestry.bits_of
        reached = bits_of(graph.leaves.values())
        # What leaves torch may come back as an input. From a model that this loss trains, it is only being logged.
        cuts = [cut for cut in trace.cuts_in(trace.exported) if not cut.leaves & reached]
        cuts += trace.cuts_in(trace.origin_of(graph.loss).cuts)
        behind = functools.reduce(operator.or_, (cut.leaves for cut in cuts), 0) & ~reached
        found = [param for param in self._waiting.values() if behind & bits_of([param])]
        if found := [param for param in found if id(param) not in self._cut_off and has_plain_bits(param)]:
            self._cut_off |= {id(param): AsTheyWere([param]) for param in found}
            self._place = next(cut.place for cut in cuts if cut.leaves & bits_of(found[:1]))

    def on_gradients(self, step: int, live: Sequence[Tensor]) -> None:
        if not (self._waiting and live):
            return
        for param in live:
            self._waiting.pop(id(param), None)
            self._cut_off.pop(id(param), None)
        if not self._steps:
            self._copies = _copies_among(list(self._waiting.values()), live)
        self._steps += 1
        self.needs_every_step = bool(self._cut_off)
        if step >= _NEVER_AFTER:
            self._judge(step if self._steps >= _NEVER_AFTER // 2 else 0)

    def on_end(self, steps: int) -> None:
        self._judge(steps)

    def _judge(self, steps: int) -> None:
        trained = [param for param in self.training.parameters() if id(param) in self._cut_off and param.requires_grad]
        never = [param for param in trained if not any(each.state.get(param) for each in self.training.optimizers)]
        modules = all_modules(self.training.modules)
        if any(module.training for module in modules):
            resting = set(map(id, own_parameters([module for module in modules if not module.training])))
            never = [param for param in never if id(param) not in resting]
        if never and steps >= _SHORTEST_RUN:
            is_target = all_of([self._copies[id(param)] for param in never if id(param) in self._copies] or [False])
            self.report(
                f"The loss depends on these trainable parameters, but they have had no gradient in {steps} steps: "
                f"{listing(self.training.names.of(never))}. The gradient is cut at {self._place}. Remove the detach(), "
                "no_grad() or rounding there, or freeze them with requires_grad_(False).",
                all_of([none_of([is_target]), *(self._cut_off[id(param)].are_unchanged() for param in never)]),
            )
        self._waiting = {}
        self._cut_off = {}
        self.needs_every_step = False


class UntiedWeights(Check):
    """Looks for a Hugging Face model that trains two copies of a weight which its config ties."""

    name = "untied_weights"

    def on_look(self, step: int, live: Sequence[Tensor]) -> None:
        for model in all_modules(self.training.modules):
            if hasattr(type(model), "can_generate") and getattr(model.config, "tie_word_embeddings", False):
                self._compare(model, set(map(id, live)))

    def _compare(self, model: Any, live: set[int]) -> None:
        params = dict(model.named_parameters(remove_duplicate=False))
        for first, second in (getattr(model, "all_tied_weights_keys", None) or {}).items():
            pair = {id(params.get(first)), id(params.get(second))}
            if len(pair) == 2 and pair <= live:
                self.report(
                    f"The model's config ties {first} to {second}, but the step at {place_of()} trains them apart, as "
                    "happens after to_empty() or load_state_dict(assign=True). Loading the model may tie them again, "
                    "and lose one. Call model.tie_weights() before you build the optimizer."
                )
