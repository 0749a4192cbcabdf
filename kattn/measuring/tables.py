"""Reports as terminal tables. Every cell is plain text: a user's names are never read as markup."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

_FIGURES = {
    "perplexity": ("perplexity", "{:.3f}"),
    "masked_accuracy": ("masked-token accuracy", "{:.2%}"),
    "cosine": ("cosine of features", "{:.4f}"),
    "top1_agreement": ("top-1 agreement", "{:.1%}"),
    "same_output": ("same generated text", "{:.0%}"),
    "planted": ("numbers planted", "{:.0f}"),
    "recalled": ("recalled", "{:.0f}"),
    "recall_kept": ("of exact's recalled", "{:.1%}"),
    "seconds": ("seconds", "{:.2f}"),
    "speedup": ("speed-up", "{:.2f}x"),
}


def table(title: str, headers: Iterable[str], rows: Iterable[Iterable[str]], *, left: int = 1) -> Table:
    result = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for index, header in enumerate(headers):
        result.add_column(header, justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def overview(report: Any) -> Group:
    rows = [
        [
            s.method,
            str(s.layers),
            f"{s.error:.3f}" + ("" if s.spread is None else f" ±{s.spread / 2:.3f}"),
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
        "worst\nlayer",
        "mean of\nvalues",
        "ran\nexactly",
        "speed\nvs SDPA",
        "peak MB\n/SDPA's",
    ]
    parts: list[Any] = [Text(f"{report.subject}\n{report.hardware}\n")]
    parts.append(table("Attention: relative error against exact, by layer", headers, rows))
    if report.outputs:
        shown = [name for name in _FIGURES if any(name in figures for figures in report.outputs.values())]
        rows = [
            [method, *(_FIGURES[name][1].format(figures[name]) if name in figures else "" for name in shown)]
            for method, figures in report.outputs.items()
        ]
        parts.append(table("Whole model", ["method", *(_FIGURES[name][0] for name in shown)], rows))
    return Group(*parts, *map(Text, report.notes))


def by_layer(report: Any) -> Table:
    rows = [
        [
            r.layer,
            r.method,
            f"{r.error:.3f}",
            f"{max(r.head_errors):.3f}",
            f"{r.baseline:.3f}",
            f"{r.exact_seconds / r.seconds:.2f}x",
        ]
        for r in report.layers
    ]
    return table(
        "Each layer", ["layer", "method", "error", "worst\nhead", "mean of\nvalues", "speed\nvs SDPA"], rows, left=2
    )
