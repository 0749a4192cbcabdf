"""Language modelling, on bytes or on a pretrained model's tokens."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kattn.data.examples import SPLITS, Data, Examples, Task
from kattn.data.files import matching_files
from kattn.data.settings import MOST_LENGTH, number
from kattn.data.sources import column_pieces, corpus_pieces
from kattn.data.spool import Spans, Spool
from kattn.data.tokens import BYTE_VOCABULARY, byte_ids, byte_tokenizer, plain_ids

_COUNTED = 2**20  # tokens at a time
_MOST_JUDGED = 2**21  # tokens of validation or test, or a large corpus would take hours over each


@dataclass(frozen=True)
class Language(Task):
    """Of each file or data set, the first 90% trains, the next 5% validates and the rest tests."""

    files: list[str] = field(default_factory=list)  # paths or glob patterns
    length: int = number(1024, 2, MOST_LENGTH)
    column: str = ""  # of the tables and data sets; by default their text column
    dataset: str = ""  # a folder, or a name on the hub; only its train split is read

    name = "language"

    def load(self) -> Data:
        spool = Spool(np.uint8)
        for pieces in self._texts():
            spool.add(np.frombuffer(piece.encode(), np.uint8) for piece in pieces)
        return self._windows(spool.close(byte_ids), byte_tokenizer(), BYTE_VOCABULARY, self.length)

    def load_for(self, tokenizer: Any, length: int) -> Data:
        spool = Spool(np.int32)
        for pieces in self._texts():
            spool.add(ids for piece in pieces for ids in plain_ids(tokenizer, piece))
        return self._windows(spool.close(), tokenizer, len(tokenizer), length)

    def _texts(self) -> Iterator[Iterator[str]]:
        if not self.files and not self.dataset:
            raise ValueError("task.files is required, or else task.dataset")
        yield from (corpus_pieces(path, self.column) for path in matching_files(self.files))
        if self.dataset:
            yield column_pieces(self.dataset, split="train", column=self.column, streaming=False)

    def _windows(self, texts: Spans, tokenizer: Any, vocabulary: int, length: int) -> Data:
        sizes = texts.stops - texts.starts
        edges = [texts.starts + sizes * twentieths // 20 for twentieths in (0, 18, 19, 20)]
        splits, counts = {}, {name: np.zeros(vocabulary, np.int64) for name in SPLITS}
        for name, (firsts, ends) in zip(SPLITS, itertools.pairwise(edges)):
            parts = [np.arange(first, end - 1, length) for first, end in zip(firsts, ends)]
            if not sum(map(len, parts)):
                raise ValueError("there is too little text for three splits")
            starts = np.concatenate(parts)
            stops = np.minimum(starts + length, np.repeat(ends - 1, [len(part) for part in parts]))
            splits[name] = Examples(texts.between(starts, stops), texts.between(starts + 1, stops + 1))
            for first, end in zip(firsts, ends):
                for start in range(first + 1, end, _COUNTED):
                    ids = texts.decode(texts.items[start : min(start + _COUNTED, end)])
                    counts[name] += np.bincount(ids, minlength=vocabulary)
        train, test = counts["train"] + 1, counts["test"]
        unigram = -(test * np.log2(train / train.sum())).sum() / test.sum()
        data = Data("causal", vocabulary, length, [], splits, float(unigram), tokenizer)
        data.most_judged = _MOST_JUDGED // length
        for name in SPLITS[1:]:
            if (count := len(data.judged(name))) < len(splits[name]):
                data.notes.append(f"{name}: {count:,} evenly spaced rows of {len(splits[name]):,} are used")
        return data
