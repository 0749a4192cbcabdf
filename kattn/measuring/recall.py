"""A recall probe: numbers planted through a long text and asked for at its end.

Perplexity hardly notices when a model loses sight of its distant context. This does.
"""

import random
from typing import Any

import torch
from torch import Tensor

from kattn.data.examples import IGNORED
from kattn.measuring.questions import NOUNS
from kattn.measuring.tasks import Tokens

_NAMES = NOUNS[:20]
_TOKENS_PER_NUMBER = 200  # of context, at least, so that the text stays mostly text


class RecallProbe:
    def __init__(self, ids: Tensor, tokenizer: Any, count: int) -> None:
        """Plant `count` numbers in all, in as many copies of the tokens `ids` [L] as that takes."""
        most = min(len(_NAMES), len(ids) // _TOKENS_PER_NUMBER)
        if most == 0:
            raise ValueError(f"the recall probe needs at least {_TOKENS_PER_NUMBER} tokens, not {len(ids)}")
        rng = random.Random(0)
        self.rounds = [_plant(ids, tokenizer, min(most, count - done), rng) for done in range(0, count, most)]

    def run(self, model: Any) -> Tensor:
        """Whether each number was recalled in full. Answers are scored in one pass, so nothing is decoded exactly."""
        recalled = []
        for task, lengths in self.rounds:
            recalled += [bool(digits.all()) for digits in (task.run(model)[0] == task.targets).split(lengths)]
        return torch.tensor(recalled)

    @staticmethod
    def score(recalled: Tensor, exact: Tensor) -> dict[str, float]:
        figures = {"planted": float(len(recalled)), "recalled": float(recalled.sum())}
        return figures | ({"recall_kept": float(recalled[exact].float().mean())} if exact.any() else {})


def _plant(ids: Tensor, tokenizer: Any, count: int, rng: random.Random) -> tuple[Tokens, list[int]]:
    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    facts = [
        (encode(f"\nThe secret number of the {name} is"), encode(f" {rng.randrange(10_000, 100_000)}"))
        for name in rng.sample(_NAMES, count)
    ]
    stop = encode(".\n")
    room = len(ids) - 2 * sum(len(question + answer + stop) for question, answer in facts)
    if room < count + 1:
        raise ValueError(f"{len(ids)} tokens leave no room to plant numbers with this tokenizer")
    pieces = [piece.tolist() for piece in ids[:room].tensor_split(count + 1)]
    tokens = [t for piece, (question, answer) in zip(pieces, facts) for t in piece + question + answer + stop] + pieces[
        -1
    ]
    targets = [IGNORED] * len(tokens)
    asked = rng.sample(facts, count)
    for question, answer in asked:
        tokens += question + answer + stop
        targets += [IGNORED] * len(question) + answer + [IGNORED] * len(stop)
    batch = {"input_ids": ids.new_tensor([tokens]), "use_cache": False}
    return Tokens(batch, ids.new_tensor([[*targets[1:], IGNORED]]), None), [len(answer) for _, answer in asked]
