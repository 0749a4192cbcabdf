"""Reports as terminal tables. Every cell is plain text: a user's names are never read as markup."""

from collections.abc import Iterable
from statistics import median
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from kattn.measuring import scores

_FIGURES = {
    "perplexity": ("perplexity", "{:.3f}"),
    "masked_accuracy": ("masked-token accuracy", "{:.2%}"),
    "cosine": ("cosine of features", "{:.4f}"),
    "pooled_cosine": ("pooled cosine", "{:.4f}"),
    "top10_agreement": ("same top ten", "{:.1%}"),
    "kl": ("mean KL", "{:.4f}"),
    "worst_kl": ("worst KL", "{:.3f}"),
    "top1_agreement": ("top-1 agreement", "{:.1%}"),
    "same_output": ("same generated text", "{:.0%}"),
    "seconds": ("seconds", "{:.2f}"),
    "speedup": ("speed-up", "{:.2f}x"),
    "speedup_over_exact": ("over exact", "{:.2f}x"),
}
_PROBES = {
    "planted": ("numbers planted", "{:.0f}"),
    "recalled": ("recalled", "{:.0f}"),
    "recall_kept": ("of exact's recalled", "{:.1%}"),
    "tasks_kept": ("of exact's answers", "{:.1%}"),
    "decoded_kl": ("mean KL in decoding", "{:.4f}"),
    "decoded_worst_kl": ("worst KL in decoding", "{:.3f}"),
}


def table(title: str, headers: Iterable[str], rows: Iterable[Iterable[str]], *, left: int = 1) -> Table:
    result = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, header in enumerate(headers):
        result.add_column(Text(header), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def overview(report: Any) -> Group:
    parts = [_attention(report), _whole(report, "Whole model", _FIGURES), _spread(report), _tasks(report)]
    parts.append(_whole(report, "Distant context", _PROBES))
    notes = ["* needs training: these are its figures on a model that has had none"] if report.untrained else []
    return Group(
        Text(f"{report.subject}\n{report.hardware}\n"),
        *(part for part in parts if part.row_count),
        *map(Text, notes + report.notes),
        *_verdict(report.recommendation),
    )


def _name(report: Any, method: str) -> str:
    return method + "*" * (method in report.untrained)


def _attention(report: Any) -> Table:
    rows = [
        [
            _name(report, s.method),
            str(s.layers),
            f"{s.error:.3f}" + ("" if s.spread is None else f" ±{s.spread / 2:.3f}"),
            f"{s.tail:.3f}",
            f"{s.worst_error:.3f}",
            f"{s.baseline:.3f}",
            f"{s.exact_share:.0%}",
            f"{s.exact_seconds / s.seconds:.2f}x",
            f"{s.peak_bytes / 1e6:.0f}/{s.exact_peak_bytes / 1e6:.0f}",
        ]
        for s in report.summaries.values()
    ]
    headers = [
        "method",
        "layers",
        "error",
        "tail",
        "worst\nlayer",
        "mean of\nvalues",
        "ran\nexactly",
        "speed\nvs SDPA",
        "peak MB\n/SDPA's",
    ]
    return table("Attention: relative error against exact, by layer", headers, rows)


def _whole(report: Any, title: str, known: dict[str, tuple[str, str]]) -> Table:
    """A column for each method, since there are more figures than fit across a terminal."""
    outputs = {method: figures for method, figures in report.outputs.items() if figures.keys() & known}
    rows = [
        [header, *(form.format(figures[name]) if name in figures else "" for figures in outputs.values())]
        for name, (header, form) in known.items()
        if any(name in figures for figures in outputs.values())
    ]
    return table(title, ["", *(_name(report, method) for method in outputs)], rows)


def _spread(report: Any) -> Table:
    rows = []
    for name, (header, form) in _FIGURES.items():
        for method, documents in report.documents.items():
            values = [figures[name] for figures in documents if name in figures]
            is_telling = len(set(map(form.format, values))) > 1 or method not in ("stock", "exact")
            if len(values) > 1 and is_telling and name != "seconds" and method not in report.untrained:
                rows.append([header, method, *map(form.format, (min(values), median(values), max(values)))])
    return table("Spread over the documents", ["", "method", "least", "median", "most"], rows, left=2)


def _tasks(report: Any) -> Table:
    def cell(count: int, of: int, interval: tuple[float, float]) -> str:
        return f"{count}/{of} ({100 * interval[0]:.0f}-{interval[1]:.0%})" if of else ""

    methods, rows = list(report.answers[0].right) if report.answers else [], []
    for (task, length, band), answers in scores.groups(report.answers).items():
        row = [task if band is None else f"depth {scores.band_name(band)}", f"{length:,}" if length else ""]
        for s in (scores.score(answers, method) for method in methods):
            row.append(cell(s.right, s.asked, s.interval))
            row += [] if s.method == "exact" else [cell(s.kept, s.exact_right, s.kept_interval)]
        rows.append(row)
    headers = [x for method in methods[1:] for x in (_name(report, method), "of exact's")]
    return table("Tasks: right answers, with 95% intervals", ["task", "tokens", "exact", *headers], rows)


def _verdict(recommendation: Any) -> list[Text]:
    if recommendation is None:
        return []
    lines = [Text.assemble(("\nRecommendation: ", "bold"), recommendation.reason)]
    return lines + ([Text(f"\n    {recommendation.code}")] if recommendation.code else [])


def by_layer(report: Any) -> Table:
    rows = [
        [
            r.layer + (f" (document {r.document + 1})" if report.layers[-1].document else ""),
            r.method,
            f"{r.error:.3f}",
            f"{max(r.head_errors):.3f}",
            f"{r.baseline:.3f}",
            f"{r.exact_seconds / r.seconds:.2f}x",
        ]
        for r in report.layers
    ]
    return table(
        "Each layer",
        ["layer", "method", "error", "worst\nhead", "mean of\nvalues", "speed\nvs SDPA"],
        rows,
        left=2,
    )
