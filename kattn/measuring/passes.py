"""Documents through the whole model: the stock one, watched layer by layer, and then each conversion."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from kattn import backends
from kattn.conversion.layers import Layer
from kattn.measuring.comparison import Comparison, Rivals, require_finite
from kattn.measuring.copies import observed_twin
from kattn.measuring.resources import timed, work_clock
from kattn.measuring.retrieval import Embeddings
from kattn.measuring.tasks import Task, Vectors

STOCK = "stock"
_LEAST_SECONDS = 0.25  # a quicker pass is repeated
Figures = dict[str, float]
Progress = Callable[[str], None]


class Passes:
    def __init__(
        self,
        model: nn.Module,
        stock: Any,
        device: torch.device,
        comparison: Comparison,
        rivals: Callable[[Layer, bool], Rivals],
        progress: Progress,
    ) -> None:
        """`rivals` gives the methods to compare in a layer, given whether its call is causal."""
        self.stock, self.comparison, self.rivals, self.progress = stock, comparison, rivals, progress
        self.device, self.overhead = device, 0.0
        self.observed = observed_twin(model, self._observe)
        for weight in model.parameters():
            weight.sum()  # brings mapped weights into memory, or the first pass would pay for it

    def _observe(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], exact: Any
    ) -> Tensor:
        if query.shape[2] == key.shape[2] == 1:
            return exact()
        self.progress(layer.path)
        start = work_clock(self.device)
        require_finite(f"in the exact model's {layer.path}, the ", query, key, value)
        rivals = self.rivals(layer, options["is_causal"])
        out, seconds = self.comparison.add(layer.path, (query, key, value), options, exact, rivals)
        self.overhead += work_clock(self.device) - start - seconds
        return out

    def reference(self, task: Task) -> tuple[Any, float]:
        """The stock model's result and time. On the way, every layer's methods are compared."""
        self.overhead = 0.0
        exact, seconds = timed(lambda: task.run(self.observed), self.device, at_least=0)
        seconds -= self.overhead
        if seconds < 2 or self.device.type != "cpu":  # one cold run would not be fair
            with backends.backend("torch"):
                seconds = timed(lambda: task.run(self.stock), self.device, at_least=_LEAST_SECONDS)[1]
        self.comparison.document += 1
        return exact, seconds

    def compare(
        self, task: Task, reference: tuple[Any, float], models: Mapping[str, Any], embeddings: Embeddings
    ) -> dict[str, Figures]:
        exact, seconds = reference
        found = {STOCK: task.score(exact, exact) | {"seconds": seconds}}
        if isinstance(exact, Vectors):
            found[STOCK] |= embeddings.add(STOCK, exact, exact)
        for label, model in models.items():
            self.progress(f"{label}: whole model")
            if self.device.type != "cpu":
                task.run(model)  # a GPU picks or builds a kernel for each new shape
            result, seconds = timed(lambda model=model: task.run(model), self.device, at_least=_LEAST_SECONDS)  # type: ignore[misc]
            found[label] = task.score(result, exact) | task.extras(model, result, exact) | {"seconds": seconds}
            if isinstance(result, Vectors):
                found[label] |= embeddings.add(label, result, exact)
        return with_speeds(found)


def with_speeds(outputs: dict[str, Figures]) -> dict[str, Figures]:
    for label, figures in outputs.items():
        figures["speedup"] = outputs[STOCK]["seconds"] / figures["seconds"]
        if label not in (STOCK, "exact"):
            figures["speedup_over_exact"] = outputs["exact"]["seconds"] / figures["seconds"]
    return outputs


def over_documents(documents: Sequence[Figures]) -> Figures:
    """Each document counts alike."""
    rules: dict[str, Callable[[list[float]], float]] = {
        "perplexity": lambda values: math.exp(fmean(map(math.log, values))),
        "worst_kl": max,
        "seconds": sum,
    }
    return {name: rules.get(name, fmean)([x[name] for x in documents if name in x]) for name in documents[0]}
