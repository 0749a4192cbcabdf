"""Classifying the user's own texts, pairs of texts or images."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kattn.data.examples import SPLITS, Data, Examples, Task, carve, cut_notes, trivial_accuracy, truncate
from kattn.data.files import read_image
from kattn.data.labels import Classes
from kattn.data.rows import Row
from kattn.data.settings import MOST_LENGTH, choice, number
from kattn.data.sources import names_file, read_splits
from kattn.data.spool import Spans, Spool, lengths
from kattn.data.tables import read_table
from kattn.data.tokens import BYTE_VOCABULARY, byte_ids, byte_tokenizer, grey_levels, row_ids, word_tokenizer


@dataclass(frozen=True)
class Classification(Task):
    """`source` is a file or a data set's name. With a file, `validation` and `test` may name further files."""

    source: str
    validation: str = ""
    test: str = ""
    input: str = "text"
    pair: str = ""
    label: str = "label"
    tokens: str = choice("bytes", "words", "pixels")
    words: int = number(20_000)
    length: int = number(4096, 1, MOST_LENGTH)
    classes: list[str] = field(default_factory=list)  # by default, the training rows' labels

    name = "classification"

    def load(self) -> Data:
        classes, splits = self._spooled()
        tokenizer = None if self.tokens == "pixels" else byte_tokenizer()
        if self.tokens == "words":
            texts = itertools.chain(splits["train"].rows, splits["train"].pairs or [])
            tokenizer = word_tokenizer(texts, self.words)

        def encoded(texts: Spans) -> Spans:
            if self.tokens != "words":
                return dataclasses.replace(texts, decode=byte_ids)
            spool, backend = Spool(np.int32), tokenizer.backend_tokenizer  # type: ignore[union-attr]
            for text in texts:
                spool.add([backend.encode(text).ids])
            return spool.close()

        for split in splits.values():
            split.rows, split.pairs = encoded(split.rows), split.pairs and encoded(split.pairs)
        return self._data(classes, splits, tokenizer, self.length, truncate(splits, self.length))

    def load_for(self, tokenizer: Any, length: int) -> Data:
        if self.pair or self.tokens == "pixels":
            raise ValueError("model.pretrained classifies one text a row, so it takes no task.pair and no pixels")
        (classes, splits), notes = self._spooled(), []
        for name, split in splits.items():
            spool, count = Spool(np.int32), 0
            for text in split.rows:
                ids, is_cut = row_ids(tokenizer, text, length)
                spool.add([ids])
                count += is_cut
            split.rows = spool.close()
            notes += cut_notes(name, count, len(split), length)
        return self._data(classes, splits, tokenizer, length, notes)

    def _data(
        self, classes: Classes, splits: dict[str, Examples], tokenizer: Any, length: int, notes: list[str]
    ) -> Data:
        for name, split in splits.items():
            if empty := int((lengths(split.rows) == 0).sum()):
                notes.append(f"{name}: {empty:,} of {len(split):,} rows have no text and are kept")
        notes.append(classes.summary())
        size = BYTE_VOCABULARY if tokenizer is None else len(tokenizer)
        head = "pair" if self.pair else "sequence"
        return Data(head, size, length, classes.names, splits, trivial_accuracy(splits), tokenizer, notes)

    def _spooled(self) -> tuple[Classes, dict[str, Examples]]:
        """The three splits, as texts or grey levels. The training rows are read twice, first for their classes."""
        classes = Classes(self._read()["train"], self.label, self.classes)
        return classes, carve({name: self._examples(rows, classes) for name, rows in self._read().items()})

    def _read(self) -> dict[str, Iterator[Row]]:
        columns = [self.label, self.input, *filter(None, [self.pair])]
        others = {name: Path(path) for name, path in zip(SPLITS[1:], (self.validation, self.test)) if path}
        if others and not names_file(self.source):
            raise ValueError("task.validation and task.test are for files; a data set brings its own splits")
        splits = read_splits(self.source, columns) | {name: read_table(path, columns) for name, path in others.items()}
        if "train" not in splits:
            raise ValueError(f"{self.source} has no train split; it has {', '.join(splits)}")

        def checked(name: str) -> Iterator[Row]:
            if (first := next(rows := iter(splits[name]), None)) is None:
                raise ValueError(f"the {name} split of {self.source} has no rows")
            for column in columns:  # before a long pass, and not after it
                first.cell(column)
            return itertools.chain([first], rows)

        return {name: checked(name) for name in SPLITS if name in splits}

    def _examples(self, rows: Iterator[Row], classes: Classes) -> Examples:
        spools, targets = [(column, Spool(np.uint8)) for column in [self.input, *filter(None, [self.pair])]], []
        for row in rows:
            for column, spool in spools:
                cell = grey_levels(image_cell(row, column)) if self.tokens == "pixels" else row.text(column).encode()
                spool.add([np.frombuffer(cell, np.uint8)])
            targets.append(classes.index(row))
        texts, *pairs = (spool.close(lambda cell: cell.tobytes().decode()) for _, spool in spools)
        return Examples(texts, targets, *pairs)


def image_cell(row: Row, column: str) -> Any:
    cell = row.cell(column)
    if isinstance(cell, dict) and (cell.get("bytes") or cell.get("path")):  # as `datasets` writes one to Parquet
        return read_image(cell.get("bytes") or Path(cell["path"]))
    if not hasattr(cell, "convert"):
        raise ValueError(f"{row.where} holds a {type(cell).__name__}, which task.tokens = 'pixels' cannot read")
    return cell
