"""What every task turns into: rows of token ids with targets, in three splits."""

import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

IGNORED = -100
SPLITS = ("train", "validation", "test")


@dataclass
class Examples:
    rows: Any  # a sequence of integer arrays; id 0 is padding
    targets: Any  # [N] for whole rows, or a sequence of arrays like `rows` with IGNORED where nothing is asked
    pairs: Any = None  # a second text for each row

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> "Examples":
        return Examples(
            *(None if x is None else [x[i] for i in indices] for x in (self.rows, self.targets, self.pairs))
        )


@dataclass
class Data:
    head: str  # "sequence", "pair", "token" or "causal"
    vocab_size: int
    length: int
    labels: list[str]
    splits: dict[str, Examples]
    baseline: float  # the best trivial predictor's accuracy, or bits per byte, on the test split
    tokenizer: Any = None
    notes: list[str] = field(default_factory=list)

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
        columns = [column for column in (split.rows, split.pairs) if column is not None]
        if count := sum(any(len(text) > length for text in texts) for texts in zip(*columns)):
            notes.append(
                f"{name}: {count:,} of {len(split):,} rows are longer than {length:,} tokens and keep their start"
            )
            for column in columns:
                column[:] = [row[:length].copy() for row in column]
    return notes
