"""A recall probe: facts planted through a long text and asked for at its end.

Perplexity hardly notices when a model loses sight of its distant context. This does.
"""

import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kattn.data.examples import IGNORED
from kattn.measuring.questions import NOUNS
from kattn.measuring.tasks import Tokens, no_cache

_NAMES = NOUNS[:20]
TOKENS_PER_FACT = 200  # of context, at least, so that the text stays mostly text
_FRAME, _ANSWER, _DIGITS = 5, 4, 10  # tokens of a made-up fact, and in the alphabet of one that is like a number


class Fact(NamedTuple):
    question: list[int]
    answer: list[int]
    stop: list[int]

    @property
    def tokens(self) -> list[int]:
        return self.question + self.answer + self.stop


class RecallProbe:
    def __init__(self, ids: Tensor, tokenizer: Any, count: int, beyond: int = 0) -> None:
        """Plant `count` numbers in all, in as many copies of the tokens `ids` [L] as that takes.

        At least `beyond` tokens of text follow the last. With no tokenizer, the facts are made up from `ids`.
        """
        if len(ids) < beyond + TOKENS_PER_FACT:
            raise ValueError(f"the recall probe needs at least {beyond + TOKENS_PER_FACT} tokens, not {len(ids)}")
        most = min(len(_NAMES), len(ids) // TOKENS_PER_FACT, 2 * (len(ids) - beyond) // TOKENS_PER_FACT)
        rng, text, self.rounds = random.Random(0), ids.tolist(), []
        for size in (min(most, count - done) for done in range(0, count, most)):
            facts = made_up_facts(text, size, rng) if tokenizer is None else _numbers(tokenizer, size, rng)
            tokens, targets, lengths = plant(text, facts, beyond, rng)
            batch = {"input_ids": ids.new_tensor([tokens])}
            self.rounds.append((Tokens(batch, ids.new_tensor([targets]), None), lengths))

    def run(self, model: Any) -> Tensor:
        """Whether each fact was recalled in full. Answers are scored in one pass, so nothing is decoded exactly."""
        recalled = []
        for task, lengths in self.rounds:
            task.batch = {"input_ids": task.batch["input_ids"]} | no_cache(model)
            recalled += [bool(digits.all()) for digits in (task.run(model)[0] == task.targets).split(lengths)]
        return torch.tensor(recalled)

    @staticmethod
    def score(recalled: Tensor, exact: Tensor) -> dict[str, float]:
        figures = {"planted": float(len(recalled)), "recalled": float(recalled.sum())}
        return figures | ({"recall_kept": float(recalled[exact].float().mean())} if exact.any() else {})


def _numbers(tokenizer: Any, count: int, rng: random.Random) -> list[Fact]:
    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    return [
        Fact(
            encode(f"\nThe secret number of the {name} is"), encode(f" {rng.randrange(10_000, 100_000)}"), encode(".\n")
        )
        for name in rng.sample(_NAMES, count)
    ]


def made_up_facts(text: list[int], count: int, rng: random.Random) -> list[Fact]:
    """From the tokens of `text`, in any language. Some questions differ in one token, and some answers share theirs."""
    vocabulary = sorted(set(text))
    facts: list[Fact] = []

    def some(most: int) -> list[int]:
        return rng.sample(vocabulary, min(most, len(vocabulary)))

    while len(facts) < count:
        start = rng.randrange(max(len(text) - _FRAME, 1))
        frame, alphabet = text[start : start + _FRAME], some(rng.choice([_DIGITS, len(vocabulary)]))
        facts += [
            Fact([*frame[:3], key, *frame[3:]], rng.choices(alphabet, k=_ANSWER), [])
            for key in some(rng.choice([1, 4, 12]))
        ]
    return rng.sample(facts[:count], count)


def plant(
    text: list[int], facts: list[Fact], beyond: int, rng: random.Random
) -> tuple[list[int], list[int], list[int]]:
    """As many tokens as `text` has, with the facts spread through them, and then asked for after `beyond` more.

    Also the token that each position should predict, if that is part of an answer, and the answers' lengths.
    """
    room = len(text) - 2 * sum(len(fact.tokens) for fact in facts) - beyond
    if room < len(facts) + 1:
        raise ValueError(
            f"{len(text):,} tokens leave no room to plant facts" + f" {beyond:,} tokens back" * (beyond > 0)
        )
    pieces = [piece.tolist() for piece in torch.tensor(text[:room]).tensor_split(len(facts) + 1)]
    tokens = [token for piece, fact in zip(pieces, facts) for token in piece + fact.tokens]
    tokens += pieces[-1] + text[room : room + beyond]
    targets, asked = [IGNORED] * len(tokens), rng.sample(facts, len(facts))
    for fact in asked:
        tokens += fact.tokens
        targets += [IGNORED] * len(fact.question) + fact.answer + [IGNORED] * len(fact.stop)
    return tokens, [*targets[1:], IGNORED], [len(fact.answer) for fact in asked]
