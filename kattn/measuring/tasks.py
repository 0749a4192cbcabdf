"""A model's end-to-end figures, by the kind of model."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.data.examples import IGNORED
from kattn.measuring.copies import call

_PART, _ROWS = 512, 32  # positions whose logits are held at once, and widened at once
_MAIN_OUTPUTS = ("last_hidden_state", "token_embeddings", "logits", "image_embeds")


class Task(ABC):
    def __init__(self, batch: dict[str, Any]) -> None:
        self.batch = batch

    @abstractmethod
    def run(self, model: Any) -> Any:
        """One full pass, reduced to what `score` needs."""

    @abstractmethod
    def score(self, result: Any, exact: Any) -> dict[str, float]: ...

    def extras(self, model: Any, result: Any, exact: Any) -> dict[str, float]:
        """Figures that need more than the one pass."""
        return {}


def no_cache(model: Any) -> dict[str, Any]:
    return {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}


def choose_task(model: Any, batch: dict[str, Any], mask_token_id: int | None) -> Task:
    batch = dict(batch)
    labels = batch.pop("labels", None)
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        return Features(batch)
    batch |= no_cache(model)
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


class Vectors(NamedTuple):
    real: Tensor  # the main output, without padding
    is_logits: bool
    rows: list[Tensor]  # each row's [tokens, width], if the output has a vector for each token
    pooled: Tensor | None  # the model's own embedding of each row


class Features(Task):
    """The mean cosine between output vectors, and for a classifier how often the class agrees."""

    def run(self, model: Any) -> Vectors:
        out, is_logits, pooled = call(model, self.batch), False, None
        if isinstance(out, Mapping):
            # A text model's pooler is for a pretraining task, and often has no weights.
            pooled = out.get("sentence_embedding", None if "input_ids" in self.batch else out.get("pooler_output"))
            name = next((n for n in _MAIN_OUTPUTS if n in out), next(iter(out)))
            out, is_logits = out[name], name == "logits"
        out = (out[0] if isinstance(out, tuple) else out).float()
        mask = self.batch.get("attention_mask")
        if out.ndim != 3:
            return Vectors(out, is_logits, [], pooled)
        rows = [x[m.bool()] for x, m in zip(out, mask)] if mask is not None and out.shape[:2] == mask.shape else [*out]
        return Vectors(torch.cat(rows), is_logits, [] if is_logits else rows, pooled)

    def score(self, result: Vectors, exact: Vectors) -> dict[str, float]:
        figures = {"cosine": float(F.cosine_similarity(result.real, exact.real, dim=-1).mean())}
        if result.is_logits:
            figures["top1_agreement"] = float((result.real.argmax(-1) == exact.real.argmax(-1)).float().mean())
        return figures


def divergence(logits: Tensor, exact: Tensor) -> Tensor:
    """KL(exact ‖ approximate) in nats, for each row of logits."""
    found = []
    for rows in zip(logits.split(_ROWS), exact.split(_ROWS), strict=True):
        mine, wanted = (x.float().log_softmax(-1) for x in rows)
        found.append(torch.where(wanted.isneginf(), 0, wanted.exp() * (wanted - mine)).sum(-1))
    return torch.cat(found).clamp(min=0)


class Predictions(NamedTuple):
    """At each scored position."""

    best: Tensor
    losses: Tensor
    logits: Callable[[], Iterator[Tensor]]  # computes them anew, a part at a time


class Tokens(Task):
    """Predictions of `targets`, wherever they are not IGNORED."""

    def __init__(self, batch: dict[str, Any], targets: Tensor, figure: str | None) -> None:
        super().__init__(batch)
        self.scored, self.figure = targets != IGNORED, figure
        self.targets = targets[self.scored]
        if len(self.targets) == 0:
            raise ValueError("the input is too short: it leaves no token to predict")

    def run(self, model: Any) -> Predictions:
        """All the logits of a long text take gigabytes. So the pass stops short of the output layer, whose input is
        then fed to it in parts, inside one-token passes that apply whatever the model does to its logits.
        """
        kept: list[Tensor] = []

        def intercept(_: Any, inputs: tuple[Tensor]) -> Tensor:
            kept.append(inputs[0][self.scored])
            return inputs[0][:, :1]

        with model.get_output_embeddings().register_forward_pre_hook(intercept):
            logits = call(model, self.batch).logits
        if kept:
            parts = functools.partial(self._logits, model, kept[0])
        else:  # the model applies its output layer's weights without calling it
            parts = functools.partial(iter, logits[self.scored].split(_PART))
        best, losses = [], []
        for part, targets in zip(parts(), self.targets.split(_PART)):
            best.append(part.argmax(-1))
            pairs = zip(part.split(_ROWS), targets.split(_ROWS))
            losses += [F.cross_entropy(x.float(), y, reduction="none") for x, y in pairs]
        return Predictions(torch.cat(best), torch.cat(losses), parts)

    def _logits(self, model: Any, hidden: Tensor) -> Iterator[Tensor]:
        for part in hidden.split(_PART):
            with model.get_output_embeddings().register_forward_pre_hook(lambda *_, part=part: part[None]):
                logits = model(input_ids=self.targets[None, :1]).logits[0]
            yield logits

    def extras(self, model: Any, result: Predictions, exact: Predictions) -> dict[str, float]:
        if self.figure != "perplexity":
            return {}
        found = torch.cat([divergence(*pair) for pair in zip(result.logits(), exact.logits())])
        return {"kl": float(found.mean()), "worst_kl": float(found.max())}

    def score(self, result: Predictions, exact: Predictions) -> dict[str, float]:
        best, losses, _ = result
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

    def extras(self, model: Any, result: Tensor, exact: Tensor) -> dict[str, float]:
        return {"same_output": float(self._generate(model).equal(self.generated))}
