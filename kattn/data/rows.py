"""A row of a table in any format, and its cells by their columns' names."""

import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    where: str  # for messages: the file, and the line or row
    names: tuple[str, ...]
    cells: Sequence[Any]

    def cell(self, column: str) -> Any:
        """Names match in any letter case."""
        found = _places(self.names, column)
        if len(found) != 1:
            problem = "more than one column" if found else "no column"
            raise ValueError(f"{self.where} has {problem} {column!r}; {self._listing()}")
        if found[0] >= len(self.cells):
            raise ValueError(f"{self.where} has {len(self.cells)} cells, but the header has {len(self.names)}")
        cell = self.cells[found[0]]
        if isinstance(cell, str) and not cell.isascii() and (half := _SURROGATE.search(cell)):
            raise ValueError(f"{self.where} has half of a character, the lone surrogate {half[0]!a}, in {column!r}")
        return cell

    def text(self, column: str) -> str:
        if not isinstance(cell := self.cell(column), str | None):
            raise ValueError(f"{self.where} holds a value of type {type(cell).__name__} in {column!r}, and no text")
        return cell or ""

    def text_column(self) -> str:
        """The one called text, or else the only one that holds text in this row."""
        if _places(self.names, "text"):
            return "text"
        texts = [n for n, x in zip(self.names, self.cells) if isinstance(x, str) and not NUMBER.fullmatch(x.strip())]
        if len(texts) != 1:
            raise ValueError(
                f"name the text column with --column, or task.column in a config: at {self.where}, {self._listing()}"
            )
        return texts[0]

    def _listing(self) -> str:
        return f"its columns are {', '.join(name if name.isprintable() else repr(name) for name in self.names)[:200]}"


def mapping_row(where: str, record: Mapping[str, Any]) -> Row:
    return Row(where, tuple(record), list(record.values()))


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


@functools.lru_cache(maxsize=64)
def _places(names: tuple[str, ...], column: str) -> list[int]:
    exact = [n for n, name in enumerate(names) if name == column]
    return exact or [n for n, name in enumerate(names) if plain_name(name) == plain_name(column)]
