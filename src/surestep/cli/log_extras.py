"""Collects what only some lines of a log have: metrics, recorded figures, warnings, rollbacks, phases and outcomes."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

NUMBER = "a number, true, false or null"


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
        self._warnings: list[tuple[int, int, str, str]] = []
        self._outcomes: list[tuple[int, int, str, int]] = []

    def add_row(self, row: dict[str, Any], number: int) -> None:
        self.metrics.add(row, number)
        warnings = row.get("warnings", [])
        if type(warnings) is not list or not all(map(_is_warning, warnings)):
            raise WrongType(warnings, "warnings", number, "a list of objects with the texts 'check' and 'message'")
        self._warnings += [(number, int(float(row["step"])), each["check"], each["message"]) for each in warnings]
        if row.get("status") is not None and type(row.get("evaluations")) is int:
            self._outcomes.append((number, int(float(row["step"])), str(row["status"]), row["evaluations"]))

    def add_other(self, row: dict[str, Any], number: int) -> None:
        """Take a record or a rollback."""
        self.recorded.add(row, number)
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
