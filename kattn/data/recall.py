"""Multi-query associative recall, after Arora et al. 2023."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from kattn.checks import require_integer
from kattn.data.examples import IGNORED, SPLITS, Data, Examples, Task
from kattn.data.settings import MOST_GENERATED, MOST_LENGTH, number


@dataclass(frozen=True)
class Recall(Task):
    """Key-value pairs lie scattered through filler in the first half; in the second, each key asks for its value.

    The answers never follow the questions, so bidirectional methods can take part.
    """

    length: int = number(256, 4, MOST_LENGTH)
    pairs: int = number(16)
    symbols: int = number(64, 2, 10_000)  # how many keys there are, and as many values and fillers
    train_rows: int = number(40_000)
    test_rows: int = number(500)  # and as many for validation

    name = "recall"

    def load(self) -> Data:
        if self.pairs > min(self.symbols, self.length // 4):
            raise ValueError("task.pairs must be at most task.symbols, and a quarter of task.length")
        counts = (self.train_rows, self.test_rows, self.test_rows)
        size = sum(counts) * max(self.length, self.symbols)
        require_integer("the task's rows × the greater of task.length and task.symbols", size, 1, MOST_GENERATED)
        splits = {name: self._generate(count, seed) for seed, (name, count) in enumerate(zip(SPLITS, counts))}
        # Ignoring the key, the best answer is the row's commonest value.
        baseline = np.mean([np.bincount(row[row != IGNORED]).max() for row in splits["test"].targets]) / self.pairs
        vocabulary = 1 + 3 * self.symbols
        return Data("token", vocabulary, self.length, [str(n) for n in range(vocabulary)], splits, float(baseline))

    def shortened(self, train: Examples, length: int, wanted: int) -> Examples:
        """Fresh rows, with fewer pairs where not all fit. The seeds below the shortest length are the splits'."""
        return dataclasses.replace(self, length=length, pairs=min(self.pairs, length // 4))._generate(wanted, length)

    def _generate(self, count: int, seed: int) -> Examples:
        rng, n, rows = np.random.default_rng(seed), self.symbols, np.arange(count)[:, None]

        def distinct(options: int) -> np.ndarray:
            return rng.permuted(np.tile(np.arange(options, dtype=np.int32), (count, 1)), axis=1)[:, : self.pairs]

        tokens = rng.integers(1 + 2 * n, 1 + 3 * n, (count, self.length), np.int16)
        targets = np.full_like(tokens, IGNORED)
        keys, values = 1 + distinct(n), rng.integers(1 + n, 1 + 2 * n, (count, self.pairs))
        told, asked = 2 * distinct(self.length // 4), self.length - 1 - distinct(self.length // 2)
        tokens[rows, told], tokens[rows, told + 1] = keys, values
        tokens[rows, asked], targets[rows, asked] = keys, values
        return Examples(tokens, targets)
