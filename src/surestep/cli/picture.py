"""Draws a run: its skips and warnings, then loss, gradient norm, loss scale, rate, the user's figures and layers."""

import io
from typing import Any

import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from surestep.cli import layer_picture
from surestep.cli.log_extras import Series
from surestep.cli.log_reader import Run
from surestep.cli.summary import CAUSES
from surestep.runtime.text import printable

# Colours that the colour-blind can tell apart, and a shape for each besides.
_STYLES = {
    "loss": ("#D55E00", "X"),
    "gradient": ("#E69F00", "v"),
    "buffer": ("#009E73", "s"),
    "update": ("#56B4E9", "P"),
    "weights": ("#882255", "p"),
    "spike": ("#CC79A7", "^"),
    "empty": ("#666666", "o"),
}
_OTHER_STYLE = ("#000000", "D")
_EVENT_STYLES = {"rollback": ("#B2182B", "<"), "warning": ("#000000", "*"), "new optimizer": ("#0B5C94", "d")}
_CURVE = "#0B5C94"
_BINS = 1000  # About one for each column of pixels.
_MOST_GUIDES = 60
_MOST_FIGURES = 8
_MOST_LARGE_MARKERS = 100
_LONGEST_NAME = 60
_LIMIT = 1e100  # matplotlib's margins and ticks overflow near the ends of float64.


class _Timeline:
    """Sorts steps into bins, so that a million of them draw as quickly as a thousand."""

    def __init__(self, steps: np.ndarray) -> None:
        self.steps = steps
        self._bins = (steps - steps[0]) // ((steps[-1] - steps[0]) // _BINS + 1)

    def draw(self, axes: Axes, values: np.ndarray, **style: Any) -> None:
        """Draw each bin's mean, and its range as a band, so that no outlier is lost."""
        known = ~np.isnan(values)
        steps = self.steps[known]
        values = values[known]
        if not len(values):
            return
        starts = np.flatnonzero(np.diff(self._bins[known], prepend=-1))
        sizes = np.diff(starts, append=len(values))
        x, y = (np.add.reduceat(series, starts) / sizes for series in (steps, values))
        style.setdefault("color", _CURVE)
        style.setdefault("linewidth", 1.1)
        style.setdefault("marker", "." if len(self.steps) < 30 or len(x) == 1 else "")
        axes.plot(x, y, **style)
        if len(starts) < len(values):
            low = np.minimum.reduceat(values, starts)
            high = np.maximum.reduceat(values, starts)
            axes.fill_between(x, low, high, color=style["color"], alpha=0.25, linewidth=0.5)

    def thinned(self, mask: np.ndarray) -> np.ndarray:
        """Return the position of one marked step in each bin that has any."""
        positions = np.flatnonzero(mask)
        return positions[np.diff(self._bins[positions], prepend=-1) > 0]


def _positive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values.clip(1 / _LIMIT), np.nan)


def _logarithmic(axes: Axes, *series: np.ndarray, base: int = 10) -> None:
    if np.isnan(series).all():
        return
    low = np.nanmin(series)
    high = np.nanmax(series)
    if base == 10 and high < 4 * low:
        return
    axes.set_yscale("log", base=base)
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    if base == 10 and high < 200 * low:
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5), numticks=10))
    else:
        axes.yaxis.set_major_locator(ticker.LogLocator(base, numticks=6))
    if base == 10:
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    else:
        axes.set_ylim(low / 2, high * 2)


def _draw_loss(axes: Axes, timeline: _Timeline, loss: np.ndarray, **style: Any) -> None:
    known = loss[~np.isnan(loss)]
    if len(known) and 0 < 50 * known.min() < known.max():
        loss = _positive(loss)
        _logarithmic(axes, loss)
    timeline.draw(axes, loss, **style)


def _draw_figure(axes: Axes, series: Series) -> None:
    size = 3.5 if np.sum(~np.isnan(series.values)) <= _MOST_LARGE_MARKERS else 1.2
    _draw_loss(axes, _Timeline(series.steps), series.values.clip(-_LIMIT, _LIMIT), marker="o", markersize=size)


def _title(name: str) -> str:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(weight="bold")))
    title = "".join(letter if font.get_char_index(ord(letter)) else ascii(letter)[1:-1] for letter in printable(name))
    return title if len(title) <= _LONGEST_NAME else f"{title[: _LONGEST_NAME - 3]}..."


def _chosen(run: Run) -> list[tuple[str, Series]]:
    """Take the first of each kind, so that neither crowds out the other."""
    metrics = list(run.metrics.items())[: max(_MOST_FIGURES // 2, _MOST_FIGURES - len(run.recorded))]
    recorded = list(run.recorded.items())[: _MOST_FIGURES - len(metrics)]
    kinds = (("Metric", metrics), ("Recorded", recorded))
    return [(f"{kind}: {_title(name)}", series) for kind, figures in kinds for name, series in figures]


def _draw_norm(axes: Axes, timeline: _Timeline, run: Run, columns: dict[str, np.ndarray]) -> None:
    norm = _positive(columns["grad_norm"])
    limit = _positive(columns["max_grad_norm"])
    _logarithmic(axes, norm, limit)
    timeline.draw(axes, np.where(run.skipped, np.nan, norm))
    timeline.draw(axes, limit, color="black", linestyle="--", linewidth=0.9, marker="", label="clip limit")
    for cause, mask in run.causes.items():
        color, marker = _STYLES.get(cause, _OTHER_STYLE)
        shown = timeline.thinned(mask & ~np.isnan(norm))
        axes.plot(timeline.steps[shown], norm[shown], marker, color=color, markersize=5.5)
    if not np.isnan(limit).all():
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderpad=0, borderaxespad=0.2)


def _events(run: Run) -> dict[str, list[int]]:
    steps = [step for step, _ in run.rollbacks], list(run.warnings.values()), list(run.phases)[1:]
    return {name: found for name, found in zip(_EVENT_STYLES, steps, strict=True) if found}


def _draw_strip(strip: Axes, panels: list[Axes], timeline: _Timeline, run: Run) -> None:
    marks = [(mask, _STYLES.get(cause, _OTHER_STYLE)) for cause, mask in run.causes.items()]
    names = [f"{CAUSES.get(cause, cause)[:24]} ({mask.sum():,})" for cause, mask in run.causes.items()]
    for name, found in _events(run).items():
        marks.append((np.isin(timeline.steps, found), _EVENT_STYLES[name]))
        names.append(f"{name} ({len(found):,})")
    for row, (mask, (color, marker)) in enumerate(marks):
        steps = timeline.steps[timeline.thinned(mask)]
        strip.plot(steps, np.full(len(steps), row), marker, color=color, markersize=6)
        if len(steps) <= _MOST_GUIDES:
            for axes in panels:
                axes.vlines(steps, 0, 1, color, transform=axes.get_xaxis_transform(), alpha=0.4, lw=0.8, zorder=1)
    strip.set_yticks(range(len(names)), names, parse_math=False)
    strip.set_ylim(max(len(names), 1) - 0.4, -0.6)
    strip.tick_params(axis="y", length=0)


def draw(run: Run) -> Figure:
    timeline = _Timeline(run.columns["step"])
    skipped = run.skipped
    columns = {name: values.clip(-_LIMIT, _LIMIT) for name, values in run.columns.items() if name != "step"}
    chosen = _chosen(run)
    layout = [
        (f"Skipped steps: {skipped.sum():,} of {len(skipped):,}", 0.2 * (len(run.causes) + len(_events(run))) + 0.1)
    ]
    layout += [("Loss", 1.6)] if run.has_loss else []
    layout += [("Gradient norm", 1.4), ("Loss scale", 0.9), ("Learning rate", 0.9)]
    layout += [(title, 0.9) for title, _ in chosen]
    layout += [] if run.layers is None else layer_picture.layout(run.layers)
    titles, heights = zip(*layout, strict=True)
    figure = Figure(figsize=(10, sum(heights) + 0.4 * len(heights)))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.05)
    strip, *panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    last_panel = panels[-1]
    if run.layers is not None:
        first_map = len(panels) - len(layer_picture.layout(run.layers))
        layer_picture.draw(panels[first_map:], run.layers, _title, timeline.steps[-1])
        panels = panels[:first_map]
    norm, scale, rate, *others = panels[run.has_loss :]

    if run.has_loss:
        _draw_loss(panels[0], timeline, np.where(skipped, np.nan, columns["loss"]))
    _draw_norm(norm, timeline, run, columns)
    _logarithmic(scale, _positive(columns["loss_scale"]), base=2)
    timeline.draw(scale, _positive(columns["loss_scale"]), drawstyle="steps-post")
    timeline.draw(rate, columns["lr"])
    for axes, (_, series) in zip(others, chosen, strict=True):
        _draw_figure(axes, series)
    if left_out := len(run.metrics) + len(run.recorded) - len(chosen):
        figure.supxlabel(f"{left_out:,} more not drawn: see the summary", color="gray", fontsize=10)
    for axes in panels:
        if not any(len(np.asarray(line.get_xdata())) for line in axes.lines):
            axes.set_yticks([])
            axes.text(0.5, 0.5, "no values", color="gray", ha="center", va="center", transform=axes.transAxes)
    _draw_strip(strip, panels, timeline, run)

    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set_title(title, loc="left", fontsize=10.5, fontweight="bold", pad=4, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#E8E8E8", linewidth=0.7)
        axes.set_axisbelow(True)
    spans = [timeline.steps, *(series.steps for _, series in chosen)]
    first = min(steps[0] for steps in spans)
    last = max(steps[-1] for steps in spans)
    margin = max((last - first) / 80, 0.5)
    last_panel.set(xlabel="step", xlim=(first - margin, last + margin))
    last_panel.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    last_panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    return figure


def render(run: Run, file_format: str) -> bytes:
    file = io.BytesIO()
    draw(run).savefig(file, format=file_format, dpi=120)
    return file.getvalue()
