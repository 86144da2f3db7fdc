"""Draws each tensor's gradient and update over a run, so that one that stands out shows among thousands."""

import itertools
from collections.abc import Callable, Sequence

import matplotlib
import numpy as np
from matplotlib import colors, ticker
from matplotlib.axes import Axes

from surestep.cli.layers import EXPLODING, standing_out, update_ratios
from surestep.cli.log_extras import Layers

_BANDS = 60  # Each is then several pixels high.
_COLUMNS = 300
_LABELS = 16
_LONGEST_LABEL = 34
_DECADES = 3  # To each side of the median.
_ALARM = "#B2182B"


def layout(layers: Layers) -> list[tuple[str, float]]:
    """Return each panel's title and height."""
    height = 0.5 + 0.13 * min(len(layers.names), _LABELS)
    clipping = [("Share of clipped steps", 0.6)] * bool((layers.clipped_shares > 0).any())
    return [*clipping, ("Gradient norm by tensor (black is zero)", height), ("Update over weight, by tensor", height)]


def _starts(count: int, most: int) -> np.ndarray:
    return np.unique(np.arange(most) * count // most)


def _most_unusual(decades: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return for each cell its value that is farthest from 0. A mean would hide the one tensor that matters."""
    low, high = (pick.reduceat(pick.reduceat(decades, rows), columns, axis=1) for pick in (np.fmin, np.fmax))
    return np.where((high > _DECADES) | (high > -low), high, low)


def _labelled_rows(layers: Layers) -> dict[int, str | None]:
    """Return rows whose labels do not overlap, with their verdicts. Those that have one come first."""
    count = len(layers.names)
    found = [[(row, verdict) for row in rows] for verdict, rows in standing_out(layers).items()]
    candidates: list[tuple[int, str | None]] = [each for turn in itertools.zip_longest(*found) for each in turn if each]
    candidates += [(row, None) for row in _starts(count, _LABELS).tolist()]
    chosen: dict[int, str | None] = {}
    for row, verdict in candidates:
        if all(abs(row - other) >= max(1, count // (_LABELS + 2)) for other in chosen):
            chosen[row] = verdict
    return chosen


def _draw_map(axes: Axes, values: np.ndarray, edges: np.ndarray) -> None:
    positive = values[values > 0]
    middle = float(np.clip(np.median(positive), 1e-100, 1e100)) if len(positive) else 1.0
    with np.errstate(all="ignore"):
        decades = np.log10(values / middle)
    rows = _starts(len(values), _BANDS)
    columns = _starts(values.shape[1], _COLUMNS)
    cells = _most_unusual(decades, rows, columns)
    shown = np.where(cells == -np.inf, -_DECADES - 1, cells.clip(-_DECADES + 1e-6, _DECADES - 1e-6))
    mesh = axes.pcolormesh(
        np.append(edges[columns], edges[-1]),
        np.append(rows, len(values)) - 0.5,
        middle * 10**shown,
        cmap=matplotlib.colormaps["RdYlBu_r"].with_extremes(under="black"),
        norm=colors.LogNorm(middle / 10**_DECADES, middle * 10**_DECADES),
        rasterized=True,
    )
    axes.figure.colorbar(mesh, axes.inset_axes((1.01, 0, 0.015, 1))).minorticks_off()
    axes.set_ylim(len(values) - 0.5, -0.5)


def draw(panels: Sequence[Axes], layers: Layers, drawable: Callable[[str], str], last_step: int) -> None:
    """`drawable` escapes what the font cannot show."""
    *clipping, gradients, updates = panels
    for axes in clipping:
        axes.plot(layers.steps, layers.clipped_shares.clip(0, 1), color="#0B5C94", drawstyle="steps-pre", marker=".")
        axes.set_ylim(-0.05, 1.05)
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    edges = np.append(layers.steps, last_step + 1) - 0.5
    labelled = _labelled_rows(layers)
    labels = []
    for row, verdict in labelled.items():
        name = layers.names[row]
        name = drawable(name if len(name) <= _LONGEST_LABEL else f"...{name[3 - _LONGEST_LABEL :]}")
        labels.append(name if verdict is None else f"{name} ({verdict})")
    for axes, values in ((gradients, layers.grad_norms), (updates, update_ratios(layers))):
        _draw_map(axes, values, edges)
        axes.set_yticks(list(labelled), labels, fontsize=7.5, parse_math=False)
        for label, verdict in zip(axes.get_yticklabels(), labelled.values(), strict=True):
            if verdict is not None:
                label.set(fontweight="bold", color=_ALARM if verdict == EXPLODING else "black")
