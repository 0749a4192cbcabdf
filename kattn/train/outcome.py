"""What a distillation has cost and gained, on held-out rows."""

import math
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from kattn.measuring.reading import Reader, cache_bytes, takes_cache
from kattn.measuring.recall import TOKENS_PER_FACT, RecallProbe
from kattn.measuring.tasks import choose_task

_PLANTED = 20

Figures = dict[str, dict[str, float]]


@torch.no_grad()
def outcome(models: dict[str, Any], rows: list[Any], tokenizer: Any, reach: int) -> Figures:
    """Each model's figures, against those of the first, which is "exact". `reach` is that of the widest window."""
    exact, scores = models["exact"], {name: list[dict[str, float]]() for name in models}
    tensors = [torch.from_numpy(row).long().to(exact.device) for row in rows]
    for ids in tensors:
        task = choose_task(exact, {"input_ids": ids[None]}, getattr(tokenizer, "mask_token_id", None))
        reference = task.run(exact)
        for name, model in models.items():
            scores[name].append(task.score(reference if model is exact else task.run(model), reference))
    report = {name: {figure: _mean(figure, found) for figure in found[0]} for name, found in scores.items()}
    if exact.can_generate():
        longest = max(tensors, key=len)
        for name, figures in _recall(models, longest, tokenizer, reach).items():
            report[name] |= figures
        for name, model in models.items() if takes_cache(exact) else ():
            report[name]["cache_mb"] = cache_bytes(Reader(model, longest.tolist()).cache) / 1e6
    return report


def _mean(figure: str, rows: list[dict[str, float]]) -> float:
    values = [row[figure] for row in rows]
    return math.exp(fmean(map(math.log, values))) if figure == "perplexity" else fmean(values)


def _recall(models: dict[str, Any], ids: Tensor, tokenizer: Any, reach: int) -> Figures:
    """Of facts beyond the window, if the row has room for any."""
    if len(ids) - reach < TOKENS_PER_FACT:
        return {}
    probe = RecallProbe(ids, tokenizer, _PLANTED, reach)
    recalled = {name: probe.run(model) for name, model in models.items()}
    return {name: probe.score(found, recalled["exact"]) for name, found in recalled.items()}
