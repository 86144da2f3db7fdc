"""Collects what only some lines of a log have: metrics, figures, layers, warnings, rollbacks, phases and outcomes."""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

NUMBER = "a number, true, false or null"
_LAYER_FIELDS = ("grad_norm", "weight_norm", "update_norm")
_MOST_CELLS = 2**22  # Beyond so many tensors times looks, looks are left out evenly.


class WrongType(Exception):
    """Its message completes a sentence that begins with the file's name."""

    def __init__(self, value: Any, name: str, number: int, wanted: str) -> None:
        super().__init__(f"has {repr(value)[:40]} as {name[:40]!r} on line {number}. Make it {wanted}.")


class Series(NamedTuple):
    """One figure's values, in the order of their steps. A value that was not finite is NaN."""

    steps: np.ndarray
    values: np.ndarray


class Figures:
    """Holds only the values that are there: a column for each name would be quadratic if names do not repeat."""

    def __init__(self, key: str) -> None:
        self._key = key
        # For each name, a line number, a step and a value, then the next three.
        self._found: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, row: dict[str, Any], number: int) -> None:
        values = row.get(self._key, {})
        if type(values) is not dict:
            raise WrongType(values, self._key, number, "an object of names and numbers")
        step = float(row["step"])
        for name, value in values.items():
            try:
                self._found[name].extend((number, step, math.nan if value is None else value))
            except (TypeError, OverflowError) as error:
                raise WrongType(value, name, number, NUMBER) from error

    def on_lines(self, wanted: np.ndarray) -> dict[str, Series]:
        """Return the figures of the lines whose numbers `wanted` marks."""
        figures = {}
        for name, flat in self._found.items():
            table = np.frombuffer(flat).reshape(-1, 3)
            table = table[wanted[table[:, 0].astype(np.int64)]]
            if len(table):
                _, steps, values = table[table[:, 1].argsort(kind="stable")].T
                figures[name] = Series(steps.astype(np.int64), np.where(np.isfinite(values), values, np.nan))
        return figures


class Layers(NamedTuple):
    """Each table has a row for each name and a column for each step. A value that was not logged is NaN."""

    names: list[str]
    steps: np.ndarray
    grad_norms: np.ndarray
    weight_norms: np.ndarray
    update_norms: np.ndarray
    clipped_shares: np.ndarray


class LayerLooks:
    def __init__(self) -> None:
        self._names: dict[str, int] = {}
        self._looks: list[tuple[int, int, float, np.ndarray]] = []  # A line number, a step, a share, and the rows.

    def add(self, row: dict[str, Any], number: int) -> None:
        if not (layers := row.get("layers")):
            return
        try:
            values = [
                (self._names.setdefault(name, len(self._names)), *map(each.get, _LAYER_FIELDS))
                for name, each in layers.items()
            ]
            table = np.array(values, np.float64)
            share = float(np.float64(row.get("clipped_share")))
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise WrongType(layers, "layers", number, "an object of names, each with an object of numbers") from error
        self._looks.append((number, int(float(row["step"])), share, table))

    def on_lines(self, wanted: np.ndarray) -> Layers | None:
        if not (looks := [look for look in self._looks if wanted[look[0]]]):
            return None
        room = max(2, _MOST_CELLS // len(self._names))
        if len(looks) > room:
            looks = [looks[index] for index in np.linspace(0, len(looks) - 1, room).astype(int)]
        _, steps, shares, tables = zip(*looks, strict=True)
        values = np.full((len(self._names), len(looks), len(_LAYER_FIELDS)), np.nan)
        for column, table in enumerate(tables):
            values[table[:, 0].astype(int), column] = table[:, 1:]
        values[~(np.isfinite(values) & (values >= 0))] = np.nan
        is_known = ~np.isnan(values).all((1, 2))
        names = list(itertools.compress(self._names, is_known))
        grads, weights, updates = values[is_known].transpose(2, 0, 1)
        return Layers(names, np.array(steps), grads, weights, updates, np.array(shares)) if names else None


class Phases:
    """Another optimizer counts from 1 again, which is no resume. Its steps are numbered on from the last one's."""

    def __init__(self) -> None:
        self.starts: dict[int, str] = {}
        self._name: Any = None
        self._offset = self._last = 0

    def renumber(self, rows: Sequence[dict[str, Any]], steps: np.ndarray) -> None:
        names = [row.get("optimizer") for row in rows]
        if not self._offset and names.count(self._name) == len(names):
            self._last = int(steps[-1])
            return
        for index, (row, name) in enumerate(zip(rows, names, strict=True)):
            if name is not None and name != self._name:
                first = int(steps[index]) + ("record" in row)  # A record follows its step.
                self._offset = max(0, self._last + 1 - first) if self._name is not None else 0
                self._name = name
                self.starts[first + self._offset] = str(name)
            row["step"] = steps[index] = self._last = int(steps[index]) + self._offset


class Extras:
    def __init__(self) -> None:
        self.phases = Phases()
        self._rollbacks: list[tuple[int, int, int]] = []
        self.metrics = Figures("metrics")
        self.recorded = Figures("record")
        self.layers = LayerLooks()
        self._warnings: list[tuple[int, int, str, str]] = []
        self._outcomes: list[tuple[int, int, str, int]] = []

    def add_row(self, row: dict[str, Any], number: int) -> None:
        self.metrics.add(row, number)
        self.layers.add(row, number)
        self._add_warnings(row, number)
        if row.get("status") is not None and type(row.get("evaluations")) is int:
            self._outcomes.append((number, int(float(row["step"])), str(row["status"]), row["evaluations"]))

    def _add_warnings(self, row: dict[str, Any], number: int) -> None:
        warnings = row.get("warnings", [])
        if type(warnings) is not list or not all(map(_is_warning, warnings)):
            raise WrongType(warnings, "warnings", number, "a list of objects with the texts 'check' and 'message'")
        self._warnings += [(number, int(float(row["step"])), each["check"], each["message"]) for each in warnings]

    def add_other(self, row: dict[str, Any], number: int) -> None:
        """Take a record or a rollback."""
        self.recorded.add(row, number)
        self._add_warnings(row, number)
        if "rollback" in row:
            found = row["rollback"]
            if type(found) is not dict or type(found.get("back")) is not int:
                raise WrongType(found, "rollback", number, "an object with the whole number 'back'")
            step = int(float(row["step"]))
            self._rollbacks.append((number, step, step - found["back"]))

    def rollbacks_on_lines(self, wanted: np.ndarray) -> list[tuple[int, int]]:
        return [(step, to_step) for number, step, to_step in self._rollbacks if wanted[number]]

    def outcomes_on_lines(self, wanted: np.ndarray) -> list[tuple[int, str, int]]:
        return [(step, status, evaluations) for number, step, status, evaluations in self._outcomes if wanted[number]]

    def warnings_on_lines(self, wanted: np.ndarray) -> dict[tuple[str, str], int]:
        first: dict[tuple[str, str], int] = {}
        for number, step, check, message in self._warnings:
            if wanted[number]:
                first.setdefault((check, message), step)
        return first


def _is_warning(value: Any) -> bool:
    return type(value) is dict and type(value.get("check")) is type(value.get("message")) is str
