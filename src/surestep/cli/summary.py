"""A run in a few lines of text."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from surestep.cli.layers import standing_out, update_ratios
from surestep.cli.log_extras import Series
from surestep.cli.log_reader import Run
from surestep.runtime.text import printable

CAUSES = {
    "loss": "non-finite loss",
    "gradient": "non-finite gradient",
    "buffer": "non-finite buffer",
    "update": "non-finite update",
    "weights": "non-finite weights",
    "spike": "gradient spike",
    "empty": "nothing counted",
}
_MOST_LISTED = 5


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _listed(noun: str, numbers: np.ndarray | Sequence[object]) -> str:
    more = f" and {len(numbers) - _MOST_LISTED:,} more" if len(numbers) > _MOST_LISTED else ""
    return f"{noun}{'' if len(numbers) == 1 else 's'} {', '.join(map(str, numbers[:_MOST_LISTED]))}{more}"


def _skips(run: Run) -> Iterator[tuple[str, str]]:
    steps = run.columns["step"]
    skipped = run.skipped
    starts, ends = np.flatnonzero(np.diff(skipped, prepend=False, append=False)).reshape(-1, 2).T
    if not len(starts):
        yield "Skipped", "0"
        return
    total = f"{skipped.sum():,} ({100 * skipped.mean():.3g}%), at most {(ends - starts).max():,} in a row"
    yield "Skipped", total + (f"; the log ends on {_count(ends[-1] - starts[-1], 'skip')}" if skipped[-1] else "")
    for cause, mask in run.causes.items():
        yield "", f"{CAUSES.get(cause, cause)}: {mask.sum():,}, at {_listed('step', steps[mask])}"


def _known(run: Run, name: str, among: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
    known = ~np.isnan(run.columns[name]) & among
    return run.columns["step"][known], run.columns[name][known]


def _course(values: np.ndarray, digits: int) -> str:
    first, last, low, high = (f"{value:.{digits}g}" for value in (values[0], values[-1], values.min(), values.max()))
    return f"{first} throughout" if low == high else f"first {first}, last {last}, range {low} to {high}"


def _measures(run: Run) -> Iterator[tuple[str, str]]:
    steps, losses = _known(run, "loss", ~run.skipped)
    if len(losses):
        lowest = f"lowest {losses.min():.5g} at step {steps[losses.argmin()]}"
        yield "Loss", f"first {losses[0]:.5g}, last {losses[-1]:.5g}, {lowest}"
    elif not run.has_loss:
        yield "Loss", "not logged"
    steps, norms = _known(run, "grad_norm", ~run.skipped)
    if len(norms):
        yield (
            "Gradient norm",
            f"median {np.quantile(norms, 0.5):.4g}, highest {norms.max():.4g} at step {steps[norms.argmax()]}",
        )
        _, limits = _known(run, "max_grad_norm")
        if len(limits):
            clipped = np.sum(~run.skipped & (run.columns["grad_norm"] > run.columns["max_grad_norm"]))
            yield "Clipped", f"{clipped:,} of {_count(len(norms), 'applied step')}; limit {_course(limits, 4)}"
    for title, name, digits in (("Loss scale", "loss_scale", 8), ("Learning rate", "lr", 4)):
        _, values = _known(run, name)
        if len(values):
            yield title, _course(values, digits)


def _solver(run: Run) -> Iterator[str]:
    if run.outcomes:
        step, status, _ = run.outcomes[-1]
        evaluations = _count(sum(count for *_, count in run.outcomes), "evaluation")
        yield f"{evaluations} in {_count(len(run.outcomes), 'step')}; {status} at step {step}"
    if stalls := [step for step, status, _ in run.outcomes if status == "stalled"]:
        yield f"stalled: {len(stalls):,}, at {_listed('step', stalls)}"


def _figure(name: str, series: Series, is_recorded: bool) -> str:
    known = ~np.isnan(series.values)
    steps = series.steps[known]
    values = series.values[known]
    if not len(values):
        return f"{name}: no finite value"
    course = _course(values, 5) if len(values) > 1 else f"{values[0]:.5g} at step {steps[0]}"
    if is_recorded and name.endswith("loss") and values.min() < values[-1]:  # That is the checkpoint to keep.
        course += f"; lowest at step {steps[values.argmin()]}"
    return f"{name}: {course}" + ("" if known.all() else f"; {len(known) - len(values):,} not finite")


def _layers(run: Run) -> Iterator[str]:
    if (layers := run.layers) is None:
        return
    ratios = update_ratios(layers)
    moving = ratios[ratios > 0]
    usual = f"; the median update is {np.median(moving):.2g} of its weight" if len(moving) else ""
    yield f"{_count(len(layers.names), 'tensor')} at {_count(len(layers.steps), 'step')}{usual}"
    for verdict, rows in standing_out(layers).items():
        if rows:
            yield f"{verdict}: {_listed('tensor', [layers.names[row] for row in rows])}"


def _section(title: str, texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    for index, text in enumerate(texts):
        yield "" if index else title, printable(text)


def _lines(run: Run) -> Iterator[tuple[str, str]]:
    steps = run.columns["step"]
    absent = int(steps[-1] - steps[0]) + 1 - len(steps)
    gaps = f"; {absent:,} between them not in the log" if absent else ""
    yield "Steps", f"{len(steps):,} ({steps[0]} to {steps[-1]}){gaps}"
    if len(run.phases) > 1:
        phases = [f"{name} from step {step}" for step, name in run.phases.items()]
        yield "Phases", printable(", ".join(phases[:_MOST_LISTED]) + ", ..." * (len(phases) > _MOST_LISTED))
    yield from _skips(run)
    if run.rollbacks:
        yield "Rollbacks", f"{len(run.rollbacks):,}, at {_listed('step', [f'{a} (to {b})' for a, b in run.rollbacks])}"
    yield from _section("Solver", _solver(run))
    yield from _measures(run)
    yield from _section("Layers", _layers(run))
    for title, figures in (("Metrics", run.metrics), ("Recorded", run.recorded)):
        yield from _section(title, (_figure(*item, figures is run.recorded) for item in figures.items()))
    warnings = (f"{check} at step {step}: {message}" for (check, message), step in run.warnings.items())
    yield from _section("Warnings", warnings)
    if len(run.resumed_at):
        yield "Resumed", f"at {_listed('step', run.resumed_at)}, replacing {_count(run.replaced, 'earlier row')}"
    if run.ignored_lines:
        yield "Ignored", f"torn or foreign text on {_listed('line', run.ignored_lines)}"


def summary(run: Run) -> str:
    return "\n".join(f"{title:<15}{text}" for title, text in _lines(run))
