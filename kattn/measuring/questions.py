"""Questions about facts planted in a long text, in the manner of RULER (Hsieh et al. 2024).

A question is the start of a sentence and the answer its end, so a model needs no instruction tuning. The sizes are
small enough for a model of 135 million parameters. Many questions share a context, whose prefill is the main cost.
"""

import itertools
import random
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any, NamedTuple

NOUNS = (
    "apple", "bridge", "candle", "dragon", "engine", "forest", "guitar", "harbor", "island", "jacket",
    "kitten", "lemon", "mirror", "needle", "orange", "pencil", "rabbit", "silver", "tiger", "violin",
    "anchor", "barrel", "camel", "desert", "eagle", "feather", "garden", "hammer", "igloo", "jungle",
    "kettle", "ladder", "meadow", "napkin", "otter", "pillow", "quilt", "rocket", "saddle", "tunnel",
)  # fmt: skip
_UNLIKE = (
    "The night ferry weighs exactly", "Our safe opens with the combination", "Aunt Petra's lottery ticket reads",
    "Mount Orvel rises to a height of", "That telescope was sold for", "Flight attendants must dial",
    "Beekeepers counted a swarm of", "His motorcycle's odometer shows", "Last year the bakery's loaves totalled",
    "A password for the laboratory:", "Stadium attendance peaked at", "My library card carries the digits",
    "Volcano survey teams logged tremor", "Her winning pinball score was", "Parcels for Zanzibar go to postbox",
    "Chess club membership stands at", "This submarine can dive to", "Museum curators catalogued the vase as",
    "Penguins on the glacier now total", "Invoice from the plumber, in euros:", "Radio Lumen broadcasts on frequency",
    "Marathon officials gave Tomas bib", "Steps to the monastery roof:", "Every robot here runs firmware",
)  # fmt: skip
_MOST_PLANTED = 0.45  # of a context, so that it stays mostly text


class Item(NamedTuple):
    facts: list[str]  # planted in this order
    steps: list[tuple[str, str]]  # prompts and their answers, all of which must be right


class Question(NamedTuple):
    steps: list[tuple[list[int], list[int]]]
    depth: float  # the mean position of its facts, from 0 at the start of the context to 1 at its end


class Context(NamedTuple):
    tokens: list[int]
    questions: list[Question]


def _numbers(rng: random.Random, count: int) -> list[int]:
    return rng.sample(range(1000, 10_000), count)


def _stated(*pairs: tuple[str, Any]) -> Item:
    """Sentences that are planted whole, and asked for by their starts."""
    return Item([f"{start} {end}." for start, end in pairs], [(start, f" {end}") for start, end in pairs])


def _needle(rng: random.Random) -> list[Item]:
    """Each fact is the only sentence of its kind."""
    return [_stated(pair) for pair in zip(rng.sample(_UNLIKE, len(_UNLIKE)), _numbers(rng, len(_UNLIKE)))]


def _keys(rng: random.Random) -> list[Item]:
    """The facts differ in one word."""
    return [_stated((f"The code of the {noun} is", n)) for noun, n in zip(rng.sample(NOUNS, 32), _numbers(rng, 32))]


def _values(rng: random.Random) -> list[Item]:
    """Each key has two values, in different places, and both are wanted."""
    numbers = _numbers(rng, 24)
    return [
        _stated((f"The {noun} costs", price), (f"The {noun} weighs", weight))
        for noun, price, weight in zip(rng.sample(NOUNS, 12), numbers[:12], numbers[12:])
    ]


def _identifiers(rng: random.Random) -> list[Item]:
    """The rest of a random identifier, given its start."""
    starts = rng.sample(range(16**3, 16**4), 32)
    pairs = [(f"id {start:x}-", f"{rng.getrandbits(32):08x}") for start in starts]
    return [Item([start + rest], [(start, rest)]) for start, rest in pairs]


def _chain(rng: random.Random) -> list[Item]:
    """A variable is given another's value, and the model follows it to the number, a link at a time."""
    names = rng.sample(NOUNS, 24)
    links = [
        [(f"var {second} =", f" {first}"), (f"var {first} =", f" {n}")]
        for first, second, n in zip(names[:12], names[12:], _numbers(rng, 12))
    ]
    return [Item([f"{name}{value};" for name, value in reversed(steps)], steps) for steps in links]


def _words(rng: random.Random) -> list[Item]:
    """Each speaker says one word five times, and three others once. The commonest is wanted."""
    nouns, items = rng.sample(NOUNS, 24), []
    for n, name in enumerate(rng.sample(("Alice", "Boris", "Clara", "David", "Elena", "Felix"), 6)):
        common, *rare = nouns[4 * n : 4 * n + 4]
        said = rng.sample([common] * 5 + rare, 8)
        items.append(Item([f"{name}'s word is {word}." for word in said], [(f"{name}'s word is", f" {common}")]))
    return items


GENERATORS: dict[str, Callable[[random.Random], list[Item]]] = {
    "needle": _needle,
    "keys": _keys,
    "values": _values,
    "identifiers": _identifiers,
    "chain": _chain,
    "words": _words,
}


def task_names(tasks: bool | str | Iterable[str]) -> list[str]:
    if isinstance(tasks, bool):
        return list(GENERATORS) if tasks else []
    names = [tasks] if isinstance(tasks, str) else list(dict.fromkeys(tasks))
    for name in names:
        if name not in GENERATORS:
            raise ValueError(f"unknown task {name!r}; choose from {', '.join(GENERATORS)}")
    return names


def make_context(task: str, text: list[int], length: int, tokenizer: Any, seed: int) -> Context:
    """The start of `text` with as many of a task's facts as fit. With any one question, it has at most `length`."""

    def encode(words: str) -> list[int]:
        return tokenizer(words, add_special_tokens=False)["input_ids"]

    rng = random.Random(f"{task} {length} {seed}")
    items = GENERATORS[task](rng)
    facts = [[encode(f"\n{fact}\n") for fact in item.facts] for item in items]
    totals = itertools.accumulate(sum(map(len, own)) for own in facts)
    facts = [own for own, total in zip(facts, totals) if total <= _MOST_PLANTED * length]
    asked = [[_split(encode(f"\n{a}"), encode(f"\n{a}{b}")) for a, b in item.steps] for item in items[: len(facts)]]
    longest = max((len(prompt + answer) for steps in asked for prompt, answer in steps), default=length)
    room = length - longest - sum(len(fact) for own in facts for fact in own)
    owners = [owner for owner, own in enumerate(facts) for _ in own]
    if room <= len(owners):
        raise ValueError(f"{length:,} tokens leave no room for the task {task!r}")
    rng.shuffle(owners)
    edges = [round(room * (n + 0.5) / len(owners)) for n in range(len(owners))] + [room]
    tokens = text[: edges[0]]
    places: list[list[int]] = [[] for _ in facts]
    for owner, (start, stop) in zip(owners, itertools.pairwise(edges)):
        places[owner].append(len(tokens))
        tokens += facts[owner].pop(0) + text[start:stop]
    return Context(tokens, [Question(steps, fmean(own) / len(tokens)) for steps, own in zip(asked, places)])


def _split(prompt: list[int], whole: list[int]) -> tuple[list[int], list[int]]:
    """A prompt and its answer as they are tokenised together, where the last token of one may join the other."""
    while whole[: len(prompt)] != prompt:
        prompt = prompt[:-1]
    return prompt, whole[len(prompt) :]
