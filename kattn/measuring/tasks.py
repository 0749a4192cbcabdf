"""A model's end-to-end figures, by the kind of model."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.data.examples import IGNORED
from kattn.measuring.copies import call


class Task(ABC):
    def __init__(self, batch: dict[str, Any]) -> None:
        self.batch = batch

    @abstractmethod
    def run(self, model: Any) -> Any:
        """One full pass, reduced to what `score` needs."""

    @abstractmethod
    def score(self, result: Any, exact: Any) -> dict[str, float]: ...

    def extras(self, model: Any) -> dict[str, float]:
        """Figures that need more than the one pass."""
        return {}


def choose_task(model: Any, batch: dict[str, Any], mask_token_id: int | None) -> Task:
    batch = dict(batch)
    labels = batch.pop("labels", None)
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        return Features(batch)
    if "use_cache" in inspect.signature(model.forward).parameters:
        batch["use_cache"] = False
    if model.config.is_encoder_decoder:
        return Transduction(model, batch)
    if "input_ids" not in batch:
        return Features(batch)
    ids = batch["input_ids"]
    real = (
        batch["attention_mask"].bool()
        if getattr(batch.get("attention_mask"), "ndim", 0) == 2
        else torch.ones_like(ids).bool()
    )
    if model.can_generate():
        known = real & real.roll(1, 1)
        if "position_ids" in batch:  # nothing predicts the start of a packed document
            known &= F.pad(batch["position_ids"].diff() > 0, (1, 0))
        targets = (ids if labels is None else labels).masked_fill(~known, IGNORED)
        return Tokens(batch, F.pad(targets[:, 1:], (0, 1), value=IGNORED), "perplexity")
    if labels is not None:
        return Tokens(batch, labels, "masked_accuracy")
    if mask_token_id is None:
        return Tokens(batch, ids.masked_fill(~real, IGNORED), None)
    ranks = real.cumsum(1)
    hidden = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)).to(ids.device) < 0.15
    hidden &= (ranks > 1) & (ranks < ranks[:, -1:]) & real  # not the special tokens at either end
    batch["input_ids"] = ids.masked_fill(hidden, mask_token_id)
    return Tokens(batch, ids.masked_fill(~hidden, IGNORED), "masked_accuracy")


class Features(Task):
    """The mean cosine between output vectors, and for a classifier how often the class agrees."""

    def run(self, model: Any) -> tuple[Tensor, bool]:
        out, is_logits = call(model, self.batch), False
        if isinstance(out, Mapping):
            name = next((n for n in ("last_hidden_state", "logits", "image_embeds") if n in out), next(iter(out)))
            out, is_logits = out[name], name == "logits"
        out = out[0] if isinstance(out, tuple) else out
        mask = self.batch.get("attention_mask")
        return (
            out[mask.bool()] if mask is not None and out.ndim == 3 and out.shape[:2] == mask.shape else out
        ).float(), is_logits

    def score(self, result: tuple[Tensor, bool], exact: tuple[Tensor, bool]) -> dict[str, float]:
        figures = {"cosine": float(F.cosine_similarity(result[0], exact[0], dim=-1).mean())}
        if result[1]:
            figures["top1_agreement"] = float((result[0].argmax(-1) == exact[0].argmax(-1)).float().mean())
        return figures


class Tokens(Task):
    """Predictions of `targets`, wherever they are not IGNORED."""

    def __init__(self, batch: dict[str, Any], targets: Tensor, figure: str | None) -> None:
        super().__init__(batch)
        self.scored, self.figure = targets != IGNORED, figure
        self.targets = targets[self.scored]
        if len(self.targets) == 0:
            raise ValueError("the input is too short: it leaves no token to predict")

    def run(self, model: Any) -> tuple[Tensor, Tensor]:
        """The likeliest token and the loss at each scored position.

        All the logits of a long text take gigabytes. So the pass stops short of the output layer, whose input is then
        fed to it in parts, inside one-token passes that apply whatever the model does to its logits.
        """
        kept: list[Tensor] = []

        def intercept(_: Any, inputs: tuple[Tensor]) -> Tensor:
            if not kept:
                kept.append(inputs[0][self.scored])
                return inputs[0][:, :1]
            return kept.pop()[None]

        handle = model.get_output_embeddings().register_forward_pre_hook(intercept)
        try:
            logits = call(model, self.batch).logits
            return self._predict(model, logits, kept)
        finally:
            handle.remove()

    def _predict(self, model: Any, logits: Tensor, kept: list[Tensor]) -> tuple[Tensor, Tensor]:
        if not kept:  # the model applies its output layer's weights without calling it
            return self._reduce(logits[self.scored], self.targets)
        results, one_token = [], {"input_ids": self.targets[None, :1]}
        for hidden, targets in zip(kept[0].split(1024), self.targets.split(1024)):
            kept.append(hidden)
            results.append(self._reduce(model(**one_token).logits[0], targets))
        return torch.cat([best for best, _ in results]), torch.cat([loss for _, loss in results])

    @staticmethod
    def _reduce(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        losses = [F.cross_entropy(x.float(), y, reduction="none") for x, y in zip(logits.split(32), targets.split(32))]
        return logits.argmax(-1), torch.cat(losses)

    def score(self, result: tuple[Tensor, Tensor], exact: tuple[Tensor, Tensor]) -> dict[str, float]:
        best, losses = result
        figures = {"top1_agreement": float((best == exact[0]).float().mean())}
        if self.figure == "perplexity":
            figures["perplexity"] = math.exp(min(float(losses.mean()), 700))
        elif self.figure == "masked_accuracy":
            figures["masked_accuracy"] = float((best == self.targets).float().mean())
        return figures


class Transduction(Task):
    """An encoder-decoder, fed the exact model's own greedy output, and then left to generate."""

    def __init__(self, model: Any, batch: dict[str, Any]) -> None:
        self.source = {name: x for name, x in batch.items() if name != "use_cache" and not name.startswith("decoder_")}
        self.generated = self._generate(model)
        super().__init__({"decoder_input_ids": self.generated, **batch})

    def _generate(self, model: Any) -> Tensor:
        limit = getattr(model.config, "max_target_positions", None) or getattr(
            model.config, "max_position_embeddings", 512
        )
        options = {"do_sample": False, "num_beams": 1, "max_length": min(limit, 200), "return_dict_in_generate": True}
        return model.generate(**self.source, **options)["sequences"]

    def run(self, model: Any) -> Tensor:
        return call(model, self.batch).logits.argmax(-1)

    def score(self, result: Tensor, exact: Tensor) -> dict[str, float]:
        return {"top1_agreement": float((result == exact).float().mean())}

    def extras(self, model: Any) -> dict[str, float]:
        return {"same_output": float(self._generate(model).equal(self.generated))}
