"""Classifying the user's own texts, pairs of texts or images."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kattn.data.examples import SPLITS, Data, Examples, Task, carve, trivial_accuracy, truncate
from kattn.data.files import read_image
from kattn.data.labels import Classes
from kattn.data.rows import Row
from kattn.data.settings import MOST_LENGTH, choice, number
from kattn.data.sources import names_file, read_splits
from kattn.data.tables import read_table
from kattn.data.tokens import BYTE_VOCABULARY, byte_ids, byte_tokenizer, pixel_ids, word_tokenizer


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
        found = self._read([self.label, self.input, *filter(None, [self.pair])])
        for name, rows in found.items():
            if not rows:
                raise ValueError(f"the {name} split of {self.source} has no rows")
        classes = Classes(found["train"], self.label, self.classes)
        splits = carve({name: self._examples(rows, classes) for name, rows in found.items()})
        tokenizer = None if self.tokens == "pixels" else byte_tokenizer()
        if self.tokens == "words":
            tokenizer = word_tokenizer(splits["train"].rows + (splits["train"].pairs or []), self.words)
        for split in splits.values():
            split.rows, split.pairs = (
                self._encode(split.rows, tokenizer),
                split.pairs and self._encode(split.pairs, tokenizer),
            )
        notes = truncate(splits, self.length)
        for name, split in splits.items():
            if empty := sum(len(row) == 0 for row in split.rows):
                notes.append(f"{name}: {empty:,} of {len(split):,} rows have no text and are kept")
        notes.append(classes.summary())
        size = BYTE_VOCABULARY if tokenizer is None else len(tokenizer)
        head = "pair" if self.pair else "sequence"
        return Data(head, size, self.length, classes.names, splits, trivial_accuracy(splits), tokenizer, notes)

    def _read(self, columns: list[str]) -> dict[str, list[Row]]:
        others = {name: Path(path) for name, path in zip(SPLITS[1:], (self.validation, self.test)) if path}
        if others and not names_file(self.source):
            raise ValueError("task.validation and task.test are for files; a data set brings its own splits")
        splits = read_splits(self.source, columns) | {name: read_table(path, columns) for name, path in others.items()}
        if "train" not in splits:
            raise ValueError(f"{self.source} has no train split; it has {', '.join(splits)}")
        names = tuple(dict.fromkeys(columns))  # the other columns need not stay in memory
        return {
            name: [Row(row.where, names, [row.cell(column) for column in names]) for row in splits[name]]
            for name in SPLITS
            if name in splits
        }

    def _examples(self, rows: list[Row], classes: Classes) -> Examples:
        read = _image if self.tokens == "pixels" else Row.text
        pairs = [read(row, self.pair) for row in rows] if self.pair else None
        return Examples([read(row, self.input) for row in rows], [classes.index(row) for row in rows], pairs)

    def _encode(self, cells: list[Any], tokenizer: Any) -> list[Any]:
        if self.tokens == "words":
            return [np.array(tokenizer.backend_tokenizer.encode(text).ids, np.int32) for text in cells]
        return [pixel_ids(cell) if self.tokens == "pixels" else byte_ids(cell.encode()) for cell in cells]


def _image(row: Row, column: str) -> Any:
    cell = row.cell(column)
    if isinstance(cell, dict) and (cell.get("bytes") or cell.get("path")):  # as `datasets` writes one to Parquet
        return read_image(cell.get("bytes") or Path(cell["path"]))
    if not hasattr(cell, "convert"):
        raise ValueError(f"{row.where} holds a {type(cell).__name__}, which task.tokens = 'pixels' cannot read")
    return cell
