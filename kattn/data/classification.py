"""Classifying the user's own texts, pairs of texts or images."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kattn.data import tables
from kattn.data.examples import SPLITS, Data, Examples, Task, carve, trivial_accuracy, truncate
from kattn.data.files import load_splits
from kattn.data.settings import choice, number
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
    length: int = number(4096)

    name = "classification"

    def load(self) -> Data:
        found = self._read([self.label, self.input, *filter(None, [self.pair])])
        for name, rows in found.items():
            if not rows:
                raise ValueError(f"the {name} split of {self.source} has no rows")
        labels = _labels(found["train"])
        splits = carve({name: self._examples(rows, labels) for name, rows in found.items()})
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
        size = BYTE_VOCABULARY if tokenizer is None else len(tokenizer)
        head = "pair" if self.pair else "sequence"
        return Data(head, size, self.length, list(labels), splits, trivial_accuracy(splits), tokenizer, notes)

    def _read(self, columns: list[str]) -> dict[str, list[tables.Cells]]:
        if self.source.lower().endswith(tables.SUFFIXES) or Path(self.source).is_file():
            paths = dict(zip(SPLITS, (self.source, self.validation, self.test)))
            return {name: tables.read_table(Path(path), columns) for name, path in paths.items() if path}
        if self.validation or self.test:
            raise ValueError("task.validation and task.test are for files; a data set brings its own splits")
        splits = load_splits(self.source)
        if "train" not in splits:
            raise ValueError(f"{self.source} has no train split; it has {', '.join(splits)}")
        return {
            name: tables.read_rows(splits[name], columns, f"{self.source} {name}") for name in SPLITS if name in splits
        }

    def _examples(self, rows: list[tables.Cells], labels: dict[str, int]) -> Examples:
        for where, (label, *inputs) in rows:
            if _spell(label, where) not in labels:
                raise ValueError(f"{where} has the label {label!r}, which no training row has")
            for cell in inputs:
                if not (hasattr(cell, "convert") if self.tokens == "pixels" else isinstance(cell, str | None)):
                    raise ValueError(
                        f"{where} holds a {type(cell).__name__}, which task.tokens = {self.tokens!r} cannot read"
                    )
        inputs = [[cells[n] or "" for _, cells in rows] for n in range(1, len(rows[0][1]))]
        return Examples(inputs[0], [labels[_spell(cells[0], where)] for where, cells in rows], *inputs[1:])

    def _encode(self, cells: list[Any], tokenizer: Any) -> list[Any]:
        if self.tokens == "words":
            return [np.array(tokenizer.backend_tokenizer.encode(text).ids, np.int32) for text in cells]
        return [pixel_ids(cell) if self.tokens == "pixels" else byte_ids(cell.encode()) for cell in cells]


def _spell(label: Any, where: str) -> str:
    text = "" if label is None or (isinstance(label, float) and np.isnan(label)) else str(label).strip()
    if not text:
        raise ValueError(f"{where} has no label")
    return text


def _labels(rows: list[tables.Cells]) -> dict[str, int]:
    """Each label's index. Two spellings of what looks like one label are refused, not guessed at."""
    spellings: dict[Any, str] = {}
    for where, cells in rows:
        text = _spell(cells[0], where)
        meaning: tuple[int, Any] = (1, text.casefold())
        with contextlib.suppress(ValueError):
            meaning = (0, float(text)) if np.isfinite(float(text)) else meaning
        if spellings.setdefault(meaning, text) != text:
            raise ValueError(
                f"{where} has the label {text!r}, but others have {spellings[meaning]!r}; use one spelling"
            )
    if len(spellings) < 2:
        raise ValueError(f"every training row has the label {text!r}")
    return {spellings[meaning]: n for n, meaning in enumerate(sorted(spellings))}
