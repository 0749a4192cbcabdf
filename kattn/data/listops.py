"""ListOps (Nangia and Bowman 2018), generated with the Long Range Arena's parameters (Tay et al. 2021)."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from huggingface_hub import cached_assets_path

from kattn.checks import require_integer
from kattn.data.examples import Data, Examples, Task, trivial_accuracy
from kattn.data.settings import MOST_GENERATED, number
from kattn.data.tokens import symbol_tokenizer

OPERATORS = ["[MIN", "[MAX", "[MED", "[SM"]
SYMBOLS = [*"0123456789", *OPERATORS, "]"]
_DEPTH, _MOST_ARGUMENTS, _OPERATOR_PROBABILITY = 10, 10, 0.25
_ABSENT = 10  # in a table of arguments; it sorts after every digit


@dataclass(frozen=True)
class ListOps(Task):
    """Expressions of `shortest` to `length` tokens, without parentheses. They are cached after the first use."""

    length: int = number(2000, 8, 4000)
    shortest: int = number(500, 4, 3000)
    train_rows: int = number(96_000)
    test_rows: int = number(2000)  # and as many for validation
    subexpressions: bool = False  # train on the value of each, and not only of the whole

    name = "listops"

    def load(self) -> Data:
        if self.length < 1.25 * self.shortest:
            raise ValueError("task.length must be at least 1.25 times task.shortest")
        count = self.train_rows + 2 * self.test_rows
        require_integer("the task's rows × task.length", count * self.length, 1, MOST_GENERATED)
        path = cached_assets_path("kattn", "listops") / f"1-{self.shortest}-{self.length}-{count}.npz"
        if not path.exists():
            scratch = path.with_name(f"{os.getpid()}-{path.name}")
            np.savez(scratch, *generate(count, self.shortest, self.length))
            scratch.replace(path)
        with np.load(path) as file:
            tokens, lengths, values = file.values()
        whole = Examples(np.split(tokens, lengths.cumsum()[:-1]), values)
        parts = np.split(np.arange(count), [self.test_rows, 2 * self.test_rows])
        splits = {"train": whole[parts[2]], "validation": whole[parts[1]], "test": whole[parts[0]]}
        return Data(
            "sequence",
            len(SYMBOLS) + 1,
            self.length,
            SYMBOLS[:10],
            splits,
            trivial_accuracy(splits),
            symbol_tokenizer(SYMBOLS),
            relabel=with_subexpressions if self.subexpressions else None,
        )

    def shortened(self, train: Examples, length: int, wanted: int) -> Examples:
        """Fresh expressions, from another seed than the splits'."""
        tokens, lengths, values = generate(wanted, max(length // 4, 4), length, seed=length)
        return Examples(np.split(tokens, lengths.cumsum()[:-1]), values)


def _apply(operators: Any, arguments: Any) -> Any:
    """Each of `operators` [n], by its index, on a row of `arguments` [n, m]."""
    ordered, rows = np.sort(arguments, 1), np.arange(len(arguments))
    counts = (ordered != _ABSENT).sum(1)
    median = (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) // 2
    return np.choose(operators, [ordered[:, 0], ordered[rows, counts - 1], median, ordered.sum(1) % 10])


def evaluate(expression: str) -> int:
    """The value of a written expression. Parentheses are ignored."""
    stack: list[list[int]] = [[]]
    for symbol in expression.replace("(", " ").replace(")", " ").split():
        if symbol in OPERATORS:
            stack.append([OPERATORS.index(symbol)])
        elif symbol == "]":
            operator, *arguments = stack.pop()
            stack[-1].append(int(_apply([operator], np.array([arguments]))[0]))
        else:
            stack[-1].append(int(symbol))
    ((value,),) = stack
    return value


def with_subexpressions(batch: Examples) -> Examples:
    """The same rows, with the place and the value of every expression in them."""
    symbols, edges = np.concatenate(batch.rows).astype(np.int64) - 1, np.cumsum([0, *map(len, batch.rows)])
    closes = symbols == SYMBOLS.index("]")
    opens = (symbols >= 10) & ~closes
    around = (
        np.cumsum(opens) - np.cumsum(closes) - opens
    )  # the expressions around each digit, and around each bracket's own
    values, partners = symbols.copy(), np.zeros_like(symbols)
    for depth in range(around.max() - 1, -1, -1):
        firsts, inner = np.flatnonzero(opens & (around == depth)), np.flatnonzero(~closes & (around == depth + 1))
        owners = np.searchsorted(firsts, inner) - 1
        arguments = np.full((len(firsts), _MOST_ARGUMENTS), _ABSENT)
        arguments[owners, np.arange(len(inner)) - np.searchsorted(owners, owners)] = values[inner]
        values[firsts] = _apply(symbols[firsts] - 10, arguments)
        partners[firsts] = np.flatnonzero(closes & (around == depth))
    firsts = np.flatnonzero(opens)
    parts = np.split(firsts, np.searchsorted(firsts, edges[1:-1]))
    spans = [np.stack([part, partners[part]], 1) - edge for part, edge in zip(parts, edges)]
    return Examples(batch.rows, [values[part] for part in parts], spans=spans)


def generate(count: int, shortest: int, longest: int, seed: int = 0) -> tuple[Any, Any, Any]:
    """All the tokens end to end, and the length and value of each expression. No expression comes twice."""
    rng = np.random.default_rng(seed)
    found: dict[bytes, int] = {}
    while len(found) < count:
        before = len(found)
        found |= _forest(rng, 2000, shortest, longest)
        if len(found) == before:
            raise ValueError(f"there are too few expressions of {shortest} to {longest} tokens for {count:,} rows")
    rows = list(found)[:count]
    return (
        np.frombuffer(b"".join(rows), np.uint8),
        np.array([len(row) for row in rows]),
        np.array([found[row] for row in rows]),
    )


def _forest(rng: Any, trees: int, shortest: int, longest: int) -> dict[bytes, int]:
    """Grow many trees at once, a level at a time; a tree at a time takes minutes."""
    # levels[d] is [operators at depth d, 10]: 0 for no argument, 1 for a digit, 2 for an operator. Roots are operators.
    levels, owners, lengths = [], [np.arange(trees)], np.zeros(trees, np.int64)
    for depth in range(2, _DEPTH + 1):
        arguments = rng.integers(2, _MOST_ARGUMENTS + 1, (len(owners[-1]), 1))
        present = np.arange(_MOST_ARGUMENTS) < arguments
        nested = present & (rng.random(present.shape, np.float32) < _OPERATOR_PROBABILITY * (depth < _DEPTH))
        lengths += np.bincount(owners[-1], 2 + arguments[:, 0] - nested.sum(1), trees).astype(np.int64)
        levels.append(present.astype(np.int8) + nested)
        owners.append(np.repeat(owners[-1], nested.sum(1)))
    kept = (lengths >= shortest) & (lengths <= longest)
    levels = [level[kept[owner]] for level, owner in zip(levels, owners)]

    values, sizes, drawn = np.zeros(0, np.int64), np.zeros(0, np.int64), []
    for level in reversed(levels):
        operators, digits = (
            rng.integers(4, size=len(level)),
            np.where(level > 0, rng.integers(10, size=level.shape), _ABSENT),
        )
        widths = (level > 0).astype(np.int64)
        digits[level == 2], widths[level == 2] = values, sizes
        values, sizes = _apply(operators, digits), widths.sum(1) + 2
        drawn.append((operators, digits, widths))

    tokens, starts = np.full(sizes.sum(), len(SYMBOLS), np.uint8), sizes.cumsum() - sizes  # what stays unwritten closes
    for level, (operators, digits, widths) in zip(levels, reversed(drawn)):
        places = starts[:, None] + 1 + widths.cumsum(1) - widths
        tokens[starts], tokens[places[level == 1]] = operators + 11, digits[level == 1] + 1
        starts = places[level == 2]
    return {row.tobytes(): int(value) for row, value in zip(np.split(tokens, sizes.cumsum()[:-1]), values)}
