"""What every task turns into: rows of token ids with targets, in three splits."""

import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from kattn.data.spool import cut, lengths, take

IGNORED = -100
SPLITS = ("train", "validation", "test")


@dataclass
class Examples:
    rows: Any  # a sequence of integer arrays
    targets: Any  # [N] for whole rows, or a sequence of arrays like `rows` with IGNORED where nothing is asked
    pairs: Any = None  # a second text for each row
    spans: Any = None  # for each row [n, 2]: the first and last token of the stretches that n `targets` are about

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> "Examples":
        return Examples(*(None if x is None else take(x, indices) for x in vars(self).values()))

    def cut(self, length: int) -> "Examples":
        """The start of each row."""
        targets = cut(self.targets, length) if np.ndim(self.targets[0]) else self.targets
        return Examples(cut(self.rows, length), targets, self.pairs and cut(self.pairs, length))


@dataclass
class Data:
    head: str  # "sequence", "pair", "token" or "causal"
    vocab_size: int
    length: int
    labels: list[str]
    splits: dict[str, Examples]
    baseline: float  # the best trivial predictor's accuracy, or bits per token, on the test split
    tokenizer: Any = None
    notes: list[str] = field(default_factory=list)
    padding: int = 0  # the id that fills a batch
    most_judged: int = 0  # rows of validation or test; 0 for all
    relabel: Callable[[Examples], Examples] | None = None  # gives a training batch further targets

    def judged(self, name: str) -> Examples:
        """A held-out split, or evenly spaced rows of one that is too large."""
        rows = self.splits[name]
        return rows[range(0, len(rows), -(-len(rows) // (self.most_judged or len(rows))))]

    def fingerprint(self) -> int:
        """Tells a resumed run that its data has changed."""
        checksum = 0
        for split in self.splits.values():
            for column in (split.rows, split.targets, () if split.pairs is None else split.pairs):
                for row in column:
                    checksum = zlib.crc32(np.asarray(row).tobytes(), checksum)
        return checksum


class Task(ABC):
    """A dataclass of the `[task]` table's other keys."""

    name: ClassVar[str]

    @abstractmethod
    def load(self) -> Data: ...

    def load_for(self, tokenizer: Any, length: int) -> Data:
        """In a pretrained model's tokens, at most `length` a row."""
        raise ValueError(f"model.pretrained needs the task classification or language, not {self.name}")

    def shortened(self, train: Examples, length: int, wanted: int) -> Examples:
        """Rows of at most `length` tokens for a curriculum, which will use `wanted`."""
        return train.cut(length)


def carve(splits: dict[str, Examples]) -> dict[str, Examples]:
    """All three splits: each missing one is a fixed, random tenth of the training rows."""
    missing, train = [name for name in SPLITS if name not in splits], splits["train"]
    order, size = np.random.default_rng(0).permutation(len(train)), max(len(train) // 10, 1)
    if len(train) <= size * len(missing):
        raise ValueError(f"{len(train)} training rows are too few to set aside {' and '.join(missing)} rows")
    carved = {name: train[order[n * size : (n + 1) * size]] for n, name in enumerate(missing)}
    whole = splits | carved | {"train": train[np.sort(order[len(missing) * size :])]}
    return {name: whole[name] for name in SPLITS}


def trivial_accuracy(splits: dict[str, Examples]) -> float:
    """The better of always giving the commonest label, and the commonest for the row's first token."""
    by_first: dict[bytes, Counter[int]] = defaultdict(Counter)
    for row, label in zip(splits["train"].rows, splits["train"].targets):
        by_first[row[:1].tobytes()][label] += 1
    commonest, test = Counter(splits["train"].targets).most_common(1)[0][0], splits["test"]
    guesses = {first: counts.most_common(1)[0][0] for first, counts in by_first.items()}
    guessed = [guesses.get(row[:1].tobytes(), commonest) for row in test.rows]
    return max(float(np.mean(np.equal(test.targets, guess))) for guess in (commonest, guessed))


def truncate(splits: dict[str, Examples], length: int) -> list[str]:
    """Keep the start of each over-long row, in place. Returns a note for each split that had any."""
    notes = []
    for name, split in splits.items():
        longest = np.max([lengths(column) for column in (split.rows, split.pairs) if column is not None], 0)
        notes += cut_notes(name, int((longest > length).sum()), len(split), length)
        splits[name] = split.cut(length)
    return notes


def cut_notes(name: str, count: int, rows: int, length: int) -> list[str]:
    return [f"{name}: {count:,} of {rows:,} rows are longer than {length:,} tokens and keep their start"] * bool(count)
