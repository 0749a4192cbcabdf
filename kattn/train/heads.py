"""Which key heads need their distant keys: Xiao et al. 2024, "DuoAttention".

A gate on each head mixes its exact output with a window's. The gates are fitted to the exact model's predictions while
their sum is squeezed, and the longer a gate stays open, the more its head matters. Only the end of a row is gated,
after an exact cache of the rest, so a step costs a few hundred tokens.
"""

import copy
import functools
import random
import re
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.conversion.layers import Layer, LayerStatus
from kattn.conversion.plan import find_layers
from kattn.data.examples import IGNORED
from kattn.measuring.copies import exact_twin, observed_twin
from kattn.measuring.reading import Reader, cache_argument
from kattn.measuring.recall import Fact, made_up_facts, plant
from kattn.methods.functional import attention
from kattn.methods.hybrid import Hybrid
from kattn.methods.refined import Refined
from kattn.methods.window import Window
from kattn.runtime import widen

Head = tuple[int, int]
"""The number of a layer among the model's, and of a key head in it."""

# Tuned on SmolLM2-135M: heads from WikiText-2, judged on Frankenstein.
_ROWS, _STEPS, _RATE, _MEMORY = 6, 42, 0.15, 0.8
_LONG_EVERY, _SHORT = 3, 2048  # the other rows are short, or two windows long: enough for lookups, and cheaper
_FIRST_SHARE, _LAST_SHARE = 0.5, 0.1  # the mean gate
_WORDED, _MADE_UP = 10, 8  # facts to a row
_TEXT = 64  # tokens of plain text before the questions, which are predicted too
_ANSWER_WEIGHT = 0.5  # beside plain text's divergence
_LEAST_ROOM = 32  # tokens beyond a window
# The heads that tie a number to a word are not all those that copy. No measure of kattn's asks in these words.
_SENTENCES = (
    "The shelf marked {} holds box", "Our order for the {} was no.", "The price of one {} came to",
    "Everything about {} is on page", "The ticket labelled {} has serial", "The total for the {} stands at",
)  # fmt: skip


class _Probe(NamedTuple):
    cache: Any  # of the row's start
    ids: Tensor  # [1, L]: its end
    weights: Tensor  # [L]: of each position in the loss
    exact: Tensor  # what the exact model gives at those that have any


def splittable(layers: list[Layer], plan: list[LayerStatus]) -> dict[int, int]:
    """By number, how many key heads each layer has that would drop keys from its cache."""
    pairs = enumerate(zip(layers, plan))
    return {n: layer.heads[1] for n, (layer, status) in pairs if layer.is_causal and status.method.keeps_state}


def with_whole_heads(layers: list[Layer], plan: list[LayerStatus], heads: list[Head]) -> list[LayerStatus]:
    """The plan with these heads on `Refined`."""
    changed = list(plan)
    for n in {n for n, _ in heads}:
        own = tuple(head for layer, head in heads if layer == n)
        method = Refined() if len(own) == layers[n].heads[1] else Hybrid(own, Refined(), plan[n].method)
        changed[n] = plan[n]._replace(method=method)
    return changed


def probe_texts(rows: list[Any], length: int, reach: int) -> list[list[int]]:
    """Stretches of `length` tokens from all over the rows, joined if need be, with room for facts beyond a window."""
    stream = np.concatenate([row[1:] for row in rows])  # a first token is often special, and belongs only there
    room = min(length - 1, len(stream))
    if room + 1 < reach + max(reach // 2, _LEAST_ROOM):
        raise ValueError(
            f"{room + 1:,} tokens are too few to tell which heads look beyond a window of {reach:,}; "
            "give more text, a greater length or a narrower window, or set keep to 0"
        )
    starts = np.linspace(0, len(stream) - room, _ROWS, dtype=int)
    texts = [[int(rows[0][0]), *stream[start : start + room].tolist()] for start in starts]
    return [text[: max(2 * reach, _SHORT)] if n % _LONG_EVERY else text for n, text in enumerate(texts)]


def rank_heads(model: Any, plan: list[LayerStatus], texts: list[list[int]], tokenizer: Any, seed: int) -> list[Head]:
    """The heads of the `splittable` layers, those that the plan's windows would harm most first."""
    layers = find_layers(model)
    counts, numbers = splittable(layers, plan), {layer.path: n for n, layer in enumerate(layers)}
    heads = [(n, head) for n, count in counts.items() for head in range(count)]
    gates = torch.full((len(heads),), _FIRST_SHARE, device=model.device, requires_grad=True)

    def gated(layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], exact: Any) -> Tensor:
        if (n := numbers[layer.path]) not in counts:
            return exact()
        first, run = heads.index((n, 0)), functools.partial(attention, widen(query), widen(key), widen(value))
        with torch.autocast(query.device.type, enabled=False):
            near, whole = run(Window(plan[n].method.reach or 1), **options), run("exact", **options)
        own = gates[first : first + counts[n]].repeat_interleave(query.shape[1] // key.shape[1])
        return torch.lerp(near, whole, own[:, None, None].to(near)).to(value.dtype)

    reach, rng, stock = max(plan[n].method.reach for n in counts), random.Random(seed), exact_twin(model)
    probes = [_probe(stock, text, _facts(text, tokenizer, reach, rng), reach, rng) for text in texts]
    student, squares, score = observed_twin(model, gated), torch.zeros_like(gates), torch.zeros_like(gates)
    for step in range(1, _STEPS + 1):
        (grad,) = torch.autograd.grad(_mismatch(student, probes[step % len(probes)]), gates)
        if not grad.isfinite().all():
            raise ValueError("the model's gradients are not finite, so its heads cannot be ranked; load it in float32")
        with torch.no_grad():
            squares.lerp_(grad.square(), 1 - _MEMORY)
            size = (squares / (1 - _MEMORY**step)).sqrt()
            share = _FIRST_SHARE * (_LAST_SHARE / _FIRST_SHARE) ** (step / _STEPS)
            gates.copy_(_squeezed(gates - _RATE * grad / (size + size.mean() + 1e-30), share))
            score += gates
    return [heads[n] for n in score.argsort(descending=True, stable=True).tolist()]


def _facts(text: list[int], tokenizer: Any, reach: int, rng: random.Random) -> list[Fact]:
    """As many as fit: numbers for some of the text's words, if it has any, and facts of arbitrary tokens."""

    def encode(words: str) -> list[int]:
        return tokenizer(words, add_special_tokens=False)["input_ids"]

    plain = "" if tokenizer is None else tokenizer.decode(text)
    nouns = re.findall(r"\bthe ([a-z]{4,9})\b", plain)  # mostly; in another language, any words will do
    words = sorted(set(nouns if len(nouns) > _WORDED else re.findall(r"\w{2,9}", plain)))
    sentence = rng.choice(_SENTENCES)
    worded = [
        Fact(encode("\n" + sentence.format(word)), encode(f" {rng.randrange(1000, 10_000)}"), encode("."))
        for word in rng.sample(words, min(_WORDED, len(words)))
    ]
    room = (len(text) - reach) // 3  # each is said twice, among some text
    worded = [fact for fact in worded if len(fact.tokens) <= room]
    facts = made_up_facts(text, _WORDED + _MADE_UP - len(worded), rng) + worded
    while len(facts) > 1 and sum(len(fact.tokens) for fact in facts) > room:
        del facts[0]
    return rng.sample(facts, len(facts))


@torch.no_grad()
def _probe(stock: Any, text: list[int], facts: list[Fact], reach: int, rng: random.Random) -> _Probe:
    plain = min(_TEXT, len(text) // 8)
    tokens, targets, _ = plant(text, facts, max(reach, plain), rng)
    start = len(tokens) - sum(len(fact.tokens) for fact in facts) - plain
    is_answer = torch.tensor(targets[start:], device=stock.device) != IGNORED
    weights = is_answer * _ANSWER_WEIGHT / is_answer.sum()
    weights[:plain] = 1 / plain
    cache, ids = Reader(stock, tokens[:start]).cache, torch.tensor([tokens[start:]], device=stock.device)
    return _Probe(cache, ids, weights, _output(stock, cache, ids, weights))


def _output(model: Any, cache: Any, ids: Tensor, weights: Tensor) -> Tensor:
    """Logits, or a bare decoder's hidden states."""
    return model(input_ids=ids, use_cache=True, **{cache_argument(model): copy.deepcopy(cache)})[0][0, weights > 0]


def _mismatch(student: Any, probe: _Probe) -> Tensor:
    found, exact = _output(student, *probe[:3]).float(), probe.exact.float()
    if student.get_output_embeddings() is None:
        each = (found - exact).square().sum(1) / exact.square().sum(1).mean()
    else:
        each = F.kl_div(found.log_softmax(1), exact.softmax(1), reduction="none").sum(1)
    return (each * probe.weights[probe.weights > 0]).sum()


def _squeezed(gates: Tensor, mean: float) -> Tensor:
    """The nearest gates from 0 to 1 with this mean."""
    low, high = float(gates.min()) - 1, float(gates.max())
    for _ in range(30):
        shift = (low + high) / 2
        low, high = (shift, high) if (gates - shift).clamp(0, 1).mean() > mean else (low, shift)
    return (gates - low).clamp(0, 1)
