"""A causal language model after a long prompt, through its cache."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kattn.measuring.questions import Question
from kattn.measuring.tasks import divergence
from kattn.methods.state import REWIND, CausalState
from kattn.models.cache import StateLayer, find_cache
from kattn.runtime import spans

_STRIDE = 64  # tokens whose logits are held at once
_CACHE_NAMES = ("cache", "past_key_values")  # by the version of transformers


def takes_cache(model: Any) -> bool:
    return not inspect.signature(model.forward).parameters.keys().isdisjoint(_CACHE_NAMES)


def cache_argument(model: Any) -> str:
    if not takes_cache(model):
        raise ValueError(
            f"tasks and decoding need a model that takes a cache of keys and values, unlike {type(model).__name__}"
        )
    return next(name for name in _CACHE_NAMES if name in inspect.signature(model.forward).parameters)


def cache_bytes(cache: Any) -> int:
    """Of its layers' tensors and states. Asking a layer for its keys would undo a state."""
    return sum(x.nbytes for layer in cache.layers for x in vars(layer).values() if isinstance(x, Tensor | CausalState))


class Reader:
    """A model that has read `prompt`."""

    def __init__(self, model: Any, prompt: list[int]) -> None:
        self.model, self.argument = model, cache_argument(model)
        self.cache: Any = None
        self.trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.feed(prompt, 1)

    def feed(self, tokens: list[int], last: int) -> Tensor:
        """Read on, and return the logits after each of the `last` tokens."""
        ids = torch.tensor([tokens], device=self.model.device)
        options = {self.argument: self.cache} | ({"logits_to_keep": last} if self.trims else {})
        out = self.model(input_ids=ids, use_cache=True, **options)
        self.cache = find_cache(out.values())
        if self.cache is None:
            raise ValueError(f"{type(self.model).__name__} returned no cache, which tasks and decoding need")
        return (out.logits if "logits" in out else out[0])[0, -last:]

    def answers(self, question: Question) -> bool:
        """Whether greedy decoding gives every answer. The cache is left as it was.

        Up to its first wrong token, greedy decoding reads the right answer, so that is fed in one call.
        """
        return all(
            self._glance(prompt + answer[:-1], len(answer)).argmax(-1).tolist() == answer
            for prompt, answer in question.steps
        )

    def _glance(self, tokens: list[int], last: int) -> Tensor:
        # A sliding window has dropped the keys that rewinding would bring back.
        is_too_far = len(tokens) > REWIND and any(isinstance(layer, StateLayer) for layer in self.cache.layers)
        if is_too_far or not getattr(self.cache, "is_croppable", False) or any(self.cache.is_sliding):
            other = copy.copy(self)
            other.cache = copy.deepcopy(self.cache)
            return other.feed(tokens, last)
        logits = self.feed(tokens, last)
        self.cache.crop(-len(tokens))
        return logits


def decoding_figures(exact: Any, models: Mapping[str, Any], text: list[int], count: int) -> dict[str, dict[str, float]]:
    """Each model's KL divergence from `exact`, as it reads the last `count` tokens of `text` one at a time."""
    prompt, rest = text[:-count], text[-count:]
    reference, readers = Reader(exact, prompt), {label: Reader(model, prompt) for label, model in models.items()}
    found: dict[str, list[Tensor]] = {label: [] for label in models}
    for tokens in (rest[span] for span in spans(count, _STRIDE)):
        wanted = reference.feed(tokens, len(tokens))
        for label, reader in readers.items():
            found[label].append(divergence(torch.cat([reader.feed([token], 1) for token in tokens]), wanted))
    joined = {label: torch.cat(parts) for label, parts in found.items()}
    return {label: {"decoded_kl": float(x.mean()), "decoded_worst_kl": float(x.max())} for label, x in joined.items()}
