"""Reads the log of a live, killed or resumed run into columns."""

import dataclasses
import functools
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

import surestep.formats as formats
from surestep.cli.errors import CommandError
from surestep.cli.log_extras import NUMBER, Extras, Layers, Series, WrongType
from surestep.engine.report import SCALARS

_COLUMNS = ("step", *SCALARS, "max_grad_norm")
_REQUIRED = frozenset(("step", "loss", "skipped"))
_RECORD = frozenset(("step", "record"))
_ROLLBACK = frozenset(("step", "rollback"))
_EXTRA_KEYS = frozenset(("metrics", "warnings", "record", "rollback", "status", "layers"))
_BLOCK_LINES = 1000
# No run writes more than these, and they bound the time and memory that another kind of file can take.
_LONGEST_LINE = 2**22
_LONGEST_GAP_LINES = 100_000
_LONGEST_GAP = 2**25
_MOST_CAUSES = 20
_REMEDY = "Give the file that TrainStep(..., log=FILE) wrote."
_TOO_EARLY = "If the run has just begun, try again after its first steps."
_OTHER_KINDS = {
    "PK": "a checkpoint or a zip archive",
    "\x1f": "gzip data",
    ".PNG": "a picture",
    ".*[\0-\b]": "a binary file",
}
_ARRAY = re.compile(r'\s*\[\s*(\{\s*["}]|\])')

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Run:
    """The steps that stand, in order. A value that was not finite, or not logged, is NaN."""

    columns: dict[str, np.ndarray]
    # For each cause that occurred, which steps it skipped.
    causes: dict[str, np.ndarray]
    # The steps that the run went back to, and how many rows that replaced.
    resumed_at: np.ndarray
    replaced: int
    ignored_lines: list[int]
    # Of the applied steps only.
    metrics: dict[str, Series]
    recorded: dict[str, Series]
    # The first step of each check and message.
    warnings: dict[tuple[str, str], int]
    # Each rollback's step, and the step that it went back to.
    rollbacks: list[tuple[int, int]]
    # The first step of each optimizer's phase.
    phases: dict[int, str]
    # Each step of a solver, with its status and evaluations.
    outcomes: list[tuple[int, str, int]]
    layers: Layers | None

    @property
    def skipped(self) -> np.ndarray:
        return self.columns["skipped"] > 0

    @property
    def has_loss(self) -> bool:
        return _has_loss(self.columns)


def _has_loss(columns: dict[str, np.ndarray]) -> bool:
    """If steps were applied and none has a loss, the guard was not shown one."""
    return bool((columns["skipped"] > 0).all() or not np.isnan(columns["loss"]).all())


class _Block(NamedTuple):
    values: np.ndarray  # A row for each of the columns.
    causes: list[str]  # One for each skipped step, empty if it names none.
    numbers: np.ndarray  # Of the steps' lines.
    records: np.ndarray  # The line numbers of the records, and their steps.


class _NotALog(Exception):
    """Its message completes a sentence that begins with the file's name."""


def read_log(path: Path) -> Run:
    try:
        with (
            path.open("rb") as file,
            io.TextIOWrapper(file, json.detect_encoding(file.peek()), errors="replace") as lines,
        ):
            return _read(lines)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}. {_REMEDY}") from error
    except (_NotALog, WrongType) as error:
        raise CommandError(f"{path} {error}") from error
    except MemoryError as error:
        raise CommandError(f"{path} does not fit in memory. Give a part of it, as `tail` makes.") from error


def _chunks(file: TextIO) -> Iterator[list[tuple[int, str]]]:
    """Yield the lines that are not blank, with their numbers, a bounded amount at a time."""
    chunk: list[tuple[int, str]] = []
    size = blank_lines = blank_size = 0
    for number, line in enumerate(iter(functools.partial(file.readline, _LONGEST_LINE), ""), start=1):
        if len(line) == _LONGEST_LINE:
            kind = _other_kind(line[:100]) if number == 1 else None
            problem = f"is {kind}" if kind else "is not a step log"
            raise _NotALog(f"{problem}: line {number} has over {_LONGEST_LINE - 1:,} characters. {_REMEDY}")
        if line.isspace():
            blank_lines += 1
            blank_size += len(line)
            _check_gap(blank_lines, blank_size, number)
            continue
        chunk.append((number, line))
        size += len(line)
        if len(chunk) == _BLOCK_LINES or size > _LONGEST_LINE:
            yield chunk
            chunk = []
            size = blank_lines = blank_size = 0
    if chunk:
        yield chunk


def _check_gap(lines: int, size: int, number: int) -> None:
    if lines > _LONGEST_GAP_LINES or size > _LONGEST_GAP:
        raise _NotALog(f"is not a step log: {lines:,} lines before line {number + 1:,} hold no row. {_REMEDY}")


def _read(file: TextIO) -> Run:
    blocks: list[_Block] = []
    ignored: list[int] = []
    extras = Extras()
    last_row = gap_size = 0
    for chunk in _chunks(file):
        rows = _parse_together([line for _, line in chunk])
        numbers = [number for number, _ in chunk]
        if rows is None:
            rows, numbers = _parse_apart(chunk, ignored)
        if not blocks and _ARRAY.match("".join(line for _, line in chunk[:2])):
            raise _NotALog(f"is a JSON array, not a log with one JSON object a line. {_REMEDY}")
        if rows:
            blocks.append(_as_block(rows, numbers, extras))
            last_row = numbers[-1]
            gap_size = 0
        elif not blocks:
            raise _NotALog(_diagnosis(chunk))
        else:
            gap_size += sum(len(line) for _, line in chunk)
            _check_gap(chunk[-1][0] - last_row, gap_size, chunk[-1][0])
    if not blocks:
        raise _NotALog(f"is empty. {_TOO_EARLY}")
    if not any(len(block.numbers) for block in blocks):
        raise _NotALog(f"has no complete row. {_TOO_EARLY}")
    return _standing(blocks, ignored, extras)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_row(value: Any) -> bool:
    """A step's row, a record or a rollback."""
    return type(value) is dict and (value.keys() >= _REQUIRED or value.keys() >= _RECORD or value.keys() >= _ROLLBACK)


def _parse_together(lines: Sequence[str]) -> list[Row] | None:
    """One call of the decoder for many lines takes half as long as one for each."""
    rows = _decoded(f"[{','.join(lines)}]")
    return rows if rows is not None and len(rows) == len(lines) and all(map(_is_row, rows)) else None


def _parse_apart(chunk: Sequence[tuple[int, str]], ignored: list[int]) -> tuple[list[Row], list[int]]:
    rows = []
    numbers = []
    for number, line in chunk:
        if "{" not in line:  # The decoder's errors are slow.
            ignored.append(number)
            continue
        row = _decoded(line.strip().lstrip("\ufeff"))
        if not _is_row(row):
            if isinstance(row, dict) and "step" in row:
                _check_version(row, number)
            ignored.append(number)
            if row is None:  # A resumed run may have written straight on from a torn row.
                row = _after_tear(line)
        if _is_row(row):
            rows.append(row)
            numbers.append(number)
    return rows, numbers


def _after_tear(line: str) -> Row | None:
    """A row begins with its step, and so may the metrics or the record inside it."""
    last = line.rfind('{"step"')
    starts = (line.rfind('{"step"', 0, last), last, line.rfind("{"))
    return next(filter(_is_row, (_decoded(line[start:]) for start in starts)), None)


def _check_version(row: Row, number: int) -> None:
    try:
        if isinstance(row.get("version"), int | float):
            formats.check_version(formats.LOG, row, f" on line {number}")
    except ValueError as error:
        raise _NotALog(f"cannot be read. {error}") from None


def _other_kind(line: str) -> str | None:
    return next((name for pattern, name in _OTHER_KINDS.items() if re.match(pattern, line)), None)


def _diagnosis(chunk: Sequence[tuple[int, str]]) -> str:
    number, line = chunk[0]
    if kind := _other_kind(line):
        return f"is {kind}, not a log with one JSON object a line. {_REMEDY}"
    row = _decoded(line)
    if isinstance(row, dict):
        _check_version(row, number)
        missing = " or ".join(map(repr, sorted(_REQUIRED - row.keys())))
        return f"is not a step log: line {number} has no {missing}. {_REMEDY}"
    if len(chunk) == 1 and line.lstrip().startswith("{"):
        return f"has no complete row. {_TOO_EARLY}"
    return f"is not a step log: line {number} is not a JSON object, but {line.strip()[:40]!r}. {_REMEDY}"


def _column(rows: Sequence[Row], numbers: Sequence[int], name: str) -> np.ndarray:
    values = [row.get(name) for row in rows]
    try:
        return np.fromiter(values, np.float64, len(values))
    except (TypeError, ValueError, OverflowError) as error:
        if len(rows) == 1:
            raise WrongType(values[0], name, numbers[0], NUMBER) from error
    return np.concatenate([_column([row], [number], name) for row, number in zip(rows, numbers, strict=True)])


def _as_block(rows: Sequence[Row], numbers: Sequence[int], extras: Extras) -> _Block:
    for index in np.flatnonzero(_column(rows, numbers, "version") > formats.LOG.version).tolist():
        _check_version(rows[index], numbers[index])
    values = np.stack([_column(rows, numbers, name) for name in _COLUMNS])
    values[~np.isfinite(values)] = np.nan
    columns = dict(zip(_COLUMNS, values, strict=True))
    for index in np.flatnonzero((columns["step"] % 1 != 0) | (np.abs(columns["step"]) > 2**53)).tolist():
        raise WrongType(rows[index]["step"], "step", numbers[index], "a whole number")
    extras.phases.renumber(rows, columns["step"])
    is_step = np.ones(len(rows), bool)
    for index in [i for i, row in enumerate(rows) if not _EXTRA_KEYS.isdisjoint(row)]:
        if rows[index].keys() >= _REQUIRED:
            extras.add_row(rows[index], numbers[index])
        else:
            extras.add_other(rows[index], numbers[index])
            is_step[index] = False
    skips = np.flatnonzero(is_step & (columns["skipped"] > 0)).tolist()
    causes = [str(rows[index].get("cause") or "") for index in skips]
    lines = np.array(numbers)
    records = np.stack([lines[~is_step], columns["step"][~is_step].astype(np.int64)])
    return _Block(values.compress(is_step, axis=1), causes, lines[is_step], records)


def _causes(blocks: Sequence[_Block], columns: dict[str, np.ndarray]) -> Iterator[str]:
    """Rows made from `StepReport.as_dict()` name no cause."""
    signs = [np.isnan(columns["loss"]) & _has_loss(columns), columns["overflow"] > 0, columns["grad_norm"] == 0]
    guesses = np.select([sign[columns["skipped"] > 0] for sign in signs], ["loss", "gradient", "empty"], "spike")
    named = (cause for block in blocks for cause in block.causes)
    return (cause or str(guesses[index]) for index, cause in enumerate(named))


def _standing(blocks: Sequence[_Block], ignored: list[int], extras: Extras) -> Run:
    """Going back to a step abandons its earlier row and all that followed it."""
    columns = dict(zip(_COLUMNS, np.concatenate([block.values for block in blocks], axis=1), strict=True))
    steps = columns["step"] = columns["step"].astype(np.int64)
    lowest_from_here = np.append(np.minimum.accumulate(steps[::-1])[::-1], np.iinfo(np.int64).max)
    stands = steps < lowest_from_here[1:]
    resumed = np.append(False, steps[1:] <= steps[:-1])
    skipped = columns["skipped"] > 0

    numbers = np.concatenate([block.numbers for block in blocks])
    record_numbers, record_steps = np.concatenate([block.records for block in blocks], axis=1)
    line_stands = np.zeros(record_numbers.max(initial=numbers[-1]) + 1, bool)
    line_stands[numbers] = stands
    line_stands[record_numbers] = record_steps < lowest_from_here[numbers.searchsorted(record_numbers)]
    recorded = extras.recorded.on_lines(line_stands)
    warnings = extras.warnings_on_lines(line_stands)
    rollbacks = extras.rollbacks_on_lines(line_stands)
    line_stands[numbers[skipped]] = False
    metrics = extras.metrics.on_lines(line_stands)

    codes: dict[str, int] = {}
    coded = np.full(len(steps), -1)
    coded[skipped] = [codes.setdefault(cause, len(codes)) for cause in _causes(blocks, columns)]
    if len(codes) > _MOST_CAUSES:
        raise _NotALog(f"is not a step log: its skips have {len(codes):,} different causes. {_REMEDY}")
    # A foreign cause may hold what no terminal or font can show.
    causes = {ascii(cause)[1:-1]: mask for cause, code in codes.items() if (mask := coded[stands] == code).any()}
    kept = {name: column[stands] for name, column in columns.items()}
    return Run(
        kept,
        causes,
        steps[resumed],
        int((~stands).sum()),
        ignored,
        metrics,
        recorded,
        warnings,
        rollbacks,
        extras.phases.starts,
        extras.outcomes_on_lines(line_stands),
        extras.layers.on_lines(line_stands),
    )
