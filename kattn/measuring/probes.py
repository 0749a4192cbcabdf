"""The checks of a causal language model that go beyond one pass: recall, the tasks, and decoding."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kattn.checks import require_integer
from kattn.measuring.questions import make_context, task_names
from kattn.measuring.reading import Reader, decoding_figures
from kattn.measuring.recall import RecallProbe
from kattn.measuring.report import Report
from kattn.measuring.scores import Answer, score
from kattn.measuring.tasks import Task

_MOST_PLANTED, _MOST_CONTEXTS = 10_000, 100


class Wanted(NamedTuple):
    """`kattn.measure`'s arguments of the same names."""

    recall: int
    tasks: bool | str | Iterable[str]
    task_lengths: Iterable[int] | None
    contexts: int
    decode: int


class Probes:
    """Everything is checked and planted up front, so that a bad request fails before anything is measured."""

    def __init__(self, task: Task, tokenizer: Any, wanted: Wanted) -> None:
        require_integer("recall", wanted.recall, 0, _MOST_PLANTED)
        require_integer("contexts", wanted.contexts, 1, _MOST_CONTEXTS)
        require_integer("decode", wanted.decode, 0)
        names, self.decode = task_names(wanted.tasks), wanted.decode
        if not names and (wanted.task_lengths is not None or wanted.contexts != 1):
            raise ValueError("task_lengths and contexts go with tasks")
        self.recall, self.contexts = None, []
        if not (wanted.recall or names or self.decode):
            return
        if getattr(task, "figure", None) != "perplexity" or (tokenizer is None and (wanted.recall or names)):
            raise ValueError("the recall probe, tasks and decoding need a causal language model and its tokenizer")
        ids, mask = task.batch["input_ids"][0], task.batch.get("attention_mask")
        ids = ids if mask is None else ids[mask[0].bool()]
        self.text = ids.tolist()
        if self.decode >= len(ids):
            raise ValueError(f"decoding {self.decode:,} tokens leaves no prompt: the input has {len(ids):,}")
        self.recall = RecallProbe(ids, tokenizer, wanted.recall) if wanted.recall else None
        lengths = sorted(set(wanted.task_lengths or (len(ids) // 2, len(ids)))) if names else []
        for length in lengths:
            require_integer(f"a task's length, on an input of {len(ids):,} tokens,", length, 1, len(ids))
        self.contexts = [
            (name, length, make_context(name, self.text, length, tokenizer, seed))
            for name in names
            for length in lengths
            for seed in range(wanted.contexts)
        ]

    def run(self, stock: Any, models: Mapping[str, Any], report: Report, progress: Callable[[str], None]) -> None:
        """Add to `report`. Here "exact" is the stock model, which shares no code with what it checks."""
        everyone = {"exact": stock, **models}
        if self.recall is not None:
            recalled = {}
            for label, model in everyone.items():
                progress(f"{label}: recall")
                recalled[label] = self.recall.run(model)
                report.outputs[label] |= self.recall.score(recalled[label], recalled["exact"])
        for number, (name, length, context) in enumerate(self.contexts, 1):
            right = {}
            for label, model in everyone.items():
                progress(f"{label}: {name} at {length:,} tokens, context {number} of {len(self.contexts)}")
                right[label] = list(map(Reader(model, context.tokens).answers, context.questions))
            for n, question in enumerate(context.questions):
                report.answers.append(Answer(name, length, question.depth, {x: right[x][n] for x in right}))
        self._conclude(report, models)
        if self.decode and models:
            progress("decoding")
            for label, figures in decoding_figures(stock, models, self.text, self.decode).items():
                report.outputs[label] |= figures

    @staticmethod
    def _conclude(report: Report, labels: Iterable[str]) -> None:
        for total in (score(report.answers, label) for label in labels):
            if total.exact_right:
                report.outputs[total.method]["tasks_kept"] = total.kept / total.exact_right
        solved = {answer.task for answer in report.answers if answer.right["exact"]}
        for name in dict.fromkeys(answer.task for answer in report.answers if answer.task not in solved):
            report.notes.append(f"{name}: exact attention answers no question, so this task says nothing of a method")
