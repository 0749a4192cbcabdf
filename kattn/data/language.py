"""Byte-level language modelling."""

from dataclasses import dataclass

import numpy as np

from kattn.data.examples import SPLITS, Data, Examples, Task
from kattn.data.files import matching_files
from kattn.data.settings import MOST_LENGTH, number
from kattn.data.sources import read_corpus
from kattn.data.tokens import BYTE_VOCABULARY, byte_ids, byte_tokenizer


@dataclass(frozen=True)
class Language(Task):
    """Of each file, the first 90% trains, the next 5% validates and the rest tests."""

    files: list[str]  # paths or glob patterns
    length: int = number(1024, 2, MOST_LENGTH)
    column: str = ""  # of the files that are tables; by default their text column

    name = "language"

    def load(self) -> Data:
        splits = {name: Examples([], []) for name in SPLITS}
        for path in matching_files(self.files):
            ids = byte_ids(read_corpus(path, column=self.column).encode())
            for split, part in zip(splits.values(), np.split(ids, [len(ids) * 18 // 20, len(ids) * 19 // 20])):
                windows = [part[start : start + self.length + 1] for start in range(0, len(part) - 1, self.length)]
                split.rows += [window[:-1] for window in windows]
                split.targets += [window[1:] for window in windows]
        if not all(splits.values()):
            raise ValueError("task.files hold too little text for three splits")
        train, test = (
            np.bincount(np.concatenate(splits[name].targets), minlength=BYTE_VOCABULARY) for name in ("train", "test")
        )
        unigram = -(test * np.log2((train + 1) / (train + 1).sum())).sum() / test.sum()
        return Data("causal", BYTE_VOCABULARY, self.length, [], splits, float(unigram), byte_tokenizer())
