"""The picture of one run's history, or of several."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot_curves(histories: Mapping[str, list[dict[str, Any]]], metric: str, baseline: float, path: Path) -> None:
    panels = {
        "train_loss": "training loss",
        metric: f"validation {metric.replace('_', ' ')}",
        "attention_error": "attention's error against softmax",
    }
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    row = figure.subplots(1, 3)
    for axes, (key, title) in zip(row, panels.items()):
        for name, history in histories.items():
            axes.plot(
                [point["step"] for point in history],
                [point[key] for point in history],
                marker=".",
                label=name.replace("$", r"\$"),
            )
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.25)
    row[1].axhline(baseline, color="grey", linestyle=":", label="trivial baseline (test)")
    row[1].legend(fontsize=8)
    figure.savefig(path, dpi=100, format="png")
