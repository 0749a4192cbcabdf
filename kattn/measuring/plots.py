"""Reports as pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from kattn.measuring import scores
from kattn.methods.spelling import METHODS, parse_method

SIZES = {name: method.size for name, method in METHODS.items() if method.size}
_COLOURS = {"refined": "C3", "performer": "C0", "nystrom": "C2"}


def save_plots(report: Any, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    by_layer = {"error_by_size": _by_size, "error_by_time": _by_time, "error_by_head": _by_head}
    drawn = (by_layer if report.layers else {}) | ({"tasks": _by_depth} if report.answers else {})
    figures = {name: draw(report) for name, draw in drawn.items()}
    for name, figure in figures.items():
        figure.suptitle(report.subject, parse_math=False)
        figure.savefig(folder / f"{name}.png", dpi=120)
    return [folder / f"{name}.png" for name in figures]


def draw_tradeoff(axes: Axes, curves: Mapping[str, Sequence[tuple[str, float, float]]], baseline: float) -> None:
    """Curves of (label, time as a share of SDPA's, error). Those that are not kattn's methods are dashed."""
    for index, (name, points) in enumerate(curves.items()):
        style: dict[str, Any] = (
            {"color": _COLOURS[name]}
            if name in _COLOURS
            else {"color": f"C{4 + index}", "linestyle": "--", "marker": "s"}
        )
        axes.plot([p[1] for p in points], [p[2] for p in points], label=name, **{"marker": "o", **style})
        for label, share, error in points:
            offset = (4, 5) if name in _COLOURS else (4, -11)
            axes.annotate(
                label, (share, error), xytext=offset, textcoords="offset points", fontsize=8, color=style["color"]
            )
    axes.axvline(1, color="black", linewidth=1, label="exact (SDPA)")
    _finish(axes, "time, as a share of SDPA's", baseline)


def _finish(axes: Axes, xlabel: str, baseline: float) -> None:
    axes.axhline(baseline, color="grey", linestyle=":", label="mean of the values")
    axes.set(xscale="log", yscale="log", xlabel=xlabel, ylabel="relative error")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.legend(fontsize=8)


def _families(report: Any) -> dict[str, list[tuple[float, Any]]]:
    """Summaries by method name, in order of size. Exact results have no place on a log scale."""
    families: dict[str, list[tuple[float, Any]]] = {}
    for spelling, summary in report.summaries.items():
        name = spelling.partition(":")[0]
        size = getattr(parse_method(spelling), SIZES.get(name, ""), 1) if name in METHODS else 1
        if summary.exact_share < 1:
            families.setdefault(name, []).append((size, summary))
    return {name: sorted(points, key=lambda point: point[0]) for name, points in families.items()}


def _baseline(report: Any) -> float:
    return float(np.mean([result.baseline for result in report.layers]))


def _by_size(report: Any) -> Figure:
    families = _families(report) or {"every method ran exactly": []}
    figure = Figure(figsize=(max(4 * len(families), 7), 4), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(families), sharey=True, squeeze=False)[0], families.items()):
        sizes, colour = [size for size, _ in points], _COLOURS.get(name, "C4")
        spreads = [(s.spread or 0) / 2 for _, s in points]
        axes.errorbar(sizes, [s.error for _, s in points], spreads, marker="o", color=colour, label="mean of layers")
        axes.plot(sizes, [s.worst_error for _, s in points], "x--", color=colour, label="worst layer")
        _finish(axes, f"{name}: {SIZES.get(name, 'size')}", _baseline(report))
        if not sizes:
            axes.set_xlim(1, 10)  # a log scale cannot be drawn with no data
        axes.set_xticks(sizes)
    return figure


def _by_time(report: Any) -> Figure:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    curves = {
        name: [(f"{size:g}", s.seconds / s.exact_seconds, s.error) for size, s in points]
        for name, points in _families(report).items()
    }
    draw_tradeoff(figure.subplots(), curves, _baseline(report))
    return figure


def _by_head(report: Any) -> Figure:
    # The first setting of each method, which in a sweep is the one that was asked for.
    firsts = {spelling.partition(":")[0]: spelling for spelling in reversed(report.summaries)}
    results = [result for result in report.layers if result.document == report.layers[0].document]
    layers = list({result.layer: result for result in results}.values())
    panels = {
        name: {r.layer: r.head_errors for r in results if r.method == name}
        for name in report.summaries
        if name in firsts.values() and name != "exact"
    }
    panels["mean of the values"] = {result.layer: result.head_baselines for result in layers}
    figure = Figure(figsize=(3 + 2.6 * len(panels), max(2 + 0.16 * len(layers), 3.5)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (name, errors) in zip(row, panels.items()):
        grid = np.full((len(layers), max(len(result.head_errors) for result in layers)), np.nan)
        for cells, result in zip(grid, layers):
            cells[: len(errors.get(result.layer, []))] = errors.get(result.layer, [])
        image = axes.imshow(grid.clip(min=1e-3), norm=LogNorm(1e-3, 2), aspect="auto", cmap="magma_r")
        axes.set(title=name, xlabel="head")
        axes.xaxis.get_major_locator().set_params(integer=True)
    row[0].set_yticks(range(len(layers)), [result.layer for result in layers], fontsize=7, parse_math=False)
    figure.colorbar(image, ax=row, label="relative error")
    return figure


def _by_depth(report: Any) -> Figure:
    rows = {
        f"{task}, {n:,}": found for (task, n, _), found in scores.groups(report.answers).items() if task != scores.ALL
    }
    methods = list(report.answers[0].right)
    figure = Figure(figsize=(3 + 3.2 * len(methods), max(1.6 + 0.35 * len(rows), 3)), layout="constrained")
    panels = figure.subplots(1, len(methods), sharey=True, squeeze=False)[0]
    for axes, method in zip(panels, methods):
        grid = np.full((len(rows), scores.DEPTHS), np.nan)
        for y, answers in enumerate(rows.values()):
            for x in {answer.band for answer in answers}:
                cell = scores.score([answer for answer in answers if answer.band == x], method)
                grid[y, x] = cell.right / cell.asked
                colour = "black" if grid[y, x] > 0.5 else "white"
                axes.text(x, y, f"{cell.right}/{cell.asked}", ha="center", va="center", fontsize=8, color=colour)
        image = axes.imshow(grid, vmin=0, vmax=1, aspect="auto", cmap="viridis")
        axes.set(title=method, xlabel="depth in the context")
        axes.set_xticks(range(scores.DEPTHS), map(scores.band_name, range(scores.DEPTHS)), fontsize=8)
    panels[0].set_yticks(range(len(rows)), rows)
    panels[0].set_ylabel("task, tokens")
    figure.colorbar(image, ax=panels, label="share answered")
    return figure
