"""The results of a measurement."""

import dataclasses
import io
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console

from kattn.measuring import scores, tables


@dataclass(frozen=True)
class LayerResult:
    """One method on one layer's exact inputs. Errors are ‖approximate - exact‖ / ‖exact‖ over real queries."""

    layer: str
    method: str
    error: float  # the mean over seeds
    head_errors: list[float]
    seed_errors: list[float]
    baseline: float  # the error of the plain mean of the values
    head_baselines: list[float]
    seconds: float
    exact_seconds: float
    peak_bytes: int
    exact_peak_bytes: int
    exact_share: float  # of the queries, that saw no approximation
    tail: float  # the error that all but one query in 10,000 stay within
    document: int


@dataclass(frozen=True)
class Summary:
    """One method over all the layers that it can approximate."""

    method: str
    layers: int
    error: float
    worst_error: float
    spread: float | None  # the range over seeds of the mean error; None without randomness
    baseline: float
    seconds: float
    exact_seconds: float
    peak_bytes: int
    exact_peak_bytes: int
    exact_share: float
    tail: float  # over the queries of all layers together
    needs_training: bool


@dataclass(frozen=True)
class Recommendation:
    """What to do with the model. Gains are speed-ups of the whole of it, on the input and the machine measured."""

    method: str | None  # a spelling, or None to leave the model alone
    reason: str
    code: str | None = None
    speedup: float | None = None
    speedup_over_exact: float | None = None  # what the approximation adds to a conversion to `Exact`
    loss: dict[str, float] = field(default_factory=dict)  # the figures that it was judged by
    pays_from: int | None = None  # tokens; an estimate


@dataclass
class Report:
    """Print it for a table. `outputs` maps "stock", "exact" and each method to its end-to-end figures."""

    subject: str
    hardware: str
    layers: list[LayerResult] = field(default_factory=list)
    outputs: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    documents: dict[str, list[dict[str, float]]] = field(default_factory=dict)  # as `outputs`, for each document
    tails: dict[str, float] = field(default_factory=dict)
    untrained: list[str] = field(default_factory=list)  # the methods that the model would have to be trained for
    answers: list[scores.Answer] = field(default_factory=list)
    recommendation: Recommendation | None = None

    @property
    def summaries(self) -> dict[str, Summary]:
        methods = dict.fromkeys(result.method for result in self.layers)
        return {method: _summarise(self, method) for method in methods}

    def to_dict(self) -> dict[str, Any]:
        summaries = {name: dataclasses.asdict(summary) for name, summary in self.summaries.items()}
        tasks = [
            {"task": task, "length": length, "band": band, **dataclasses.asdict(scores.score(answers, method))}
            for (task, length, band), answers in scores.groups(self.answers).items()
            for method in answers[0].right
        ]
        return {"format": 2, **dataclasses.asdict(self), "summaries": summaries, "tasks": tasks}

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Figures that are not finite become null."""
        plain = json.loads(json.dumps(self.to_dict()), parse_constant=lambda _: None)
        Path(path).write_text(json.dumps(plain, indent=1) + "\n", encoding="utf-8")

    def save_plots(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Error against size, error against time, a layer-by-head heat map, and one of the tasks' scores."""
        from kattn.measuring.plots import save_plots  # matplotlib is slow to import

        return save_plots(self, Path(folder))

    def __rich__(self) -> Any:
        return tables.overview(self)

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=120).print(self)
        return text.getvalue()


def _summarise(report: Report, method: str) -> Summary:
    results = [result for result in report.layers if result.method == method]
    by_seed = [fmean(errors) for errors in zip(*(result.seed_errors for result in results))]
    return Summary(
        method=method,
        layers=sum(result.document == results[0].document for result in results),
        error=fmean(result.error for result in results),
        worst_error=max((result.error for result in results), key=lambda e: math.inf if math.isnan(e) else e),
        spread=max(by_seed) - min(by_seed) if len(by_seed) > 1 else None,
        baseline=fmean(result.baseline for result in results),
        seconds=sum(result.seconds for result in results),
        exact_seconds=sum(result.exact_seconds for result in results),
        peak_bytes=max(result.peak_bytes for result in results),
        exact_peak_bytes=max(result.exact_peak_bytes for result in results),
        exact_share=fmean(result.exact_share for result in results),
        tail=report.tails[method],
        needs_training=method in report.untrained,
    )
