"""A distilled decoder's perplexity, recall and cache beside exact attention's; or their curves, with --plot."""

import argparse
import functools
import math
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from transformers import DynamicCache

import kattn
from bench.timing import heading, row
from kattn.conversion.plan import find_layers, install, make_plan
from kattn.data.windows import spread, token_rows
from kattn.measuring import samples
from kattn.measuring.copies import twin
from kattn.measuring.questions import GENERATORS, make_context
from kattn.measuring.reading import Reader, cache_argument, cache_bytes
from kattn.measuring.recall import RecallProbe
from kattn.measuring.tasks import choose_task
from kattn.train.distillation import copy_tables
from kattn.train.folder import Folder
from kattn.train.heads import with_whole_heads

_COLUMNS = ["model", "cache MB", "of stock", "perplexity", "over exact", "recalled", "of exact's"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, help="the output of kattn distill, without LoRA, so with the stock weights"
    )
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--recall", type=int, default=40, help="numbers to plant beyond the run's window")
    parser.add_argument("--tasks", action="store_true", help="ask the questions of kattn measure --tasks too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw curves, with the run's ranking of heads")
    parser.add_argument("--keep", nargs="+", type=float, default=[0, 0.1, 0.19], help="the curves' shares")
    parser.add_argument("--features", type=Path, metavar="RUN", help="a distilled Performer, for two more curves")
    parser.add_argument("--bf16-products", action="store_true", help="in the linear layers, which may be much faster")


class Point(NamedTuple):
    megabytes: float
    perplexity: float
    recalled: torch.Tensor


class Bench:
    def __init__(self, model: Any, arguments: argparse.Namespace) -> None:
        self.tokenizer = samples.load_tokenizer(str(arguments.folder / "model"))
        rows = spread(token_rows(arguments.texts, self.tokenizer, arguments.length), arguments.rows)
        self.rows = [torch.from_numpy(ids).long() for ids in rows]
        self.reach = max(status.method.reach for status in kattn.layer_status(model))
        self.probe = RecallProbe(self.rows[-1], self.tokenizer, arguments.recall, self.reach)
        self.exact_model = converted(model, kattn.Exact(), [])  # faster than the stock model, with the same answers
        layers = find_layers(model)
        self.stock_bytes = sum(2 * x.heads[1] * x.dim for x in layers) * arguments.length * model.dtype.itemsize
        self.exact = self._point(self.exact_model)._replace(megabytes=self.stock_bytes / 1e6)
        self._print("exact", self.exact)

    def measure(self, name: str, model: Any) -> Point:
        point = self._point(model)
        self._print(name, point)
        return point

    def excess(self, point: Point) -> float:
        return point.perplexity / self.exact.perplexity - 1

    def kept(self, point: Point) -> float:
        return float(point.recalled[self.exact.recalled].float().mean())

    def _point(self, model: Any) -> Point:
        losses = []
        for ids in self.rows:
            task, cache = choose_task(model, {"input_ids": ids[None]}, None), DynamicCache()
            task.batch |= {"use_cache": True, cache_argument(model): cache}
            losses.append(float(task.run(model).losses.mean()))
        return Point(cache_bytes(cache) / 1e6, math.exp(fmean(losses)), self.probe.run(model))

    def _print(self, name: str, point: Point) -> None:
        size = f"{point.megabytes:.1f}", f"1/{self.stock_bytes / 1e6 / point.megabytes:.2f}"
        recall = f"{int(point.recalled.sum())} of {len(point.recalled)}", f"{self.kept(point):.1%}"
        row([name, *size, f"{point.perplexity:.3f}", f"{self.excess(point):.2%}", *recall])

    def ask(self, model: Any) -> None:
        heading("Questions answered", model.device, ["task", "asked", "exact", "distilled", "both"])
        text, found = self.rows[0].tolist(), []
        for name in GENERATORS:
            tokens, questions = make_context(name, text, len(text), self.tokenizer, 0)
            exact, ours = (
                torch.tensor([*map(Reader(x, tokens).answers, questions)]) for x in (self.exact_model, model)
            )
            found.append([len(questions), *(int(x.sum()) for x in (exact, ours, exact & ours))])
            row([name, *found[-1]])
        row(["all", *map(sum, zip(*found))])


def converted(model: Any, method: kattn.Method, heads: list[Any]) -> Any:
    """A twin with these heads whole, and with what the model has learned."""
    other, layers = twin(model), find_layers(model)
    install(other, with_whole_heads(layers, make_plan(layers, method), heads))
    copy_tables(model, other, {layer.path for layer in layers})
    return other


def _curves(model: Any, bench: Bench, arguments: argparse.Namespace) -> dict[str, list[Point]]:
    ranked = Folder(arguments.folder).read("heads.json")["ranked"]
    families: dict[str, Any] = {f"whole heads, window of {bench.reach:,}": kattn.Window(bench.reach)}
    if arguments.features:
        model = samples.load_model(str(arguments.features / "model"))
        method = kattn.layer_status(model)[0].method
        name = f"whole heads, window of {method.reach:,}"
        families |= {name: kattn.Window(method.reach), f"{name}, features": method}

    @functools.cache
    def point(method: kattn.Method, keep: float) -> Point:
        return bench.measure(f"{method}, keep {keep}", converted(model, method, ranked[: round(keep * len(ranked))]))

    curves = {name: [point(method, keep) for keep in arguments.keep] for name, method in families.items()}
    return curves | {"window alone": [point(kattn.Window(bench.reach * n // 2), 0) for n in (1, 2, 4)]}


def _draw(curves: dict[str, list[Point]], bench: Bench, title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = {"exact attention's recalls kept, %": bench.kept, "perplexity over exact, %": bench.excess}
    for axes, (label, value) in zip(figure.subplots(1, 2), panels.items()):
        for name, points in curves.items():
            axes.plot([x.megabytes for x in points], [100 * value(x) for x in points], "o-", label=name)
        axes.set(xlabel=f"cache, MB (the stock model's is {bench.exact.megabytes:.0f})", ylabel=label, xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    if arguments.bf16_products:
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    model, title = samples.load_model(str(arguments.folder / "model")), f"{arguments.length:,} tokens"
    heading(title, model.device, _COLUMNS)
    bench = Bench(model, arguments)
    if arguments.plot:
        _draw(_curves(model, bench, arguments), bench, title, arguments.plot)
    else:
        bench.measure("distilled", model)
    if arguments.tasks:
        bench.ask(model)
