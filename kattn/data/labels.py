"""Which classes a column of labels holds. What only looks like a class is refused, with its place."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from kattn.data.rows import NUMBER, Row, plain_name

_MISSING = re.compile(r"#?n/?a|<na>|null|-?nan|\\n|#(value!|ref!|div/0!|name\?|num!|null!)")
_MISSING_AMONG_NUMBERS = ("none", "?", "-", "", "inf", "-inf")  # as `_meaning` spells them
_LIST = re.compile(r"""\[\s*(["'\d].*)?\]""")
_WHOLE = re.compile(r"(-?\d+)\.0*")
_FEWEST_TO_JUDGE = 20  # rows, before labels that never repeat are taken for ids or scores
_LISTED = 100  # classes in a summary
_DECLARE = "or list the classes in task.classes"


class Classes:
    """Those of the training rows: numbers in order, then words. `declared` ones are taken as they are."""

    def __init__(self, rows: Iterable[Row], column: str, declared: Sequence[str] = ()) -> None:
        self.column, self.declared = column, set(map(_key, declared))
        spellings: dict[str, str] = {}
        places: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        for row in rows:
            key = _key(text := self._text(row))
            spellings[key] = min(spellings.get(key, text), text, key=len)
            places.setdefault(key, row.where)
            self.counts[key] += 1
        self.meanings: dict[Any, str] = {}
        for key, where in places.items():
            if self.meanings.setdefault(_meaning(key), key) != key and not self.declared:
                self._refuse_spelling(key, where)
        if not self.declared:
            self._refuse_strays(places)
        if len(places) < 2:
            raise ValueError(f"every training row has the label {text!r}" if places else "there are no training rows")
        self.indices = {key: n for n, key in enumerate(sorted(places, key=lambda key: (_meaning(key), key)))}
        self.names = [spellings[key] for key in self.indices]

    def index(self, row: Row) -> int:
        key = _key(text := self._text(row))
        if key not in self.indices:
            if _meaning(key) in self.meanings:
                self._refuse_spelling(key, row.where)
            raise ValueError(f"{row.where} has the label {text!r}, which no training row has")
        return self.indices[key]

    def summary(self) -> str:
        counts = [f"{name!r} {self.counts[key]:,}" for name, key in zip(self.names, self.indices)]
        rest = [f"and {len(counts) - _LISTED:,} more"] * (len(counts) > _LISTED)
        return f"{len(counts):,} classes, with their rows: {', '.join(counts[:_LISTED] + rest)}"

    def _text(self, row: Row) -> str:
        cell = row.cell(self.column)
        text = "" if cell is None or cell != cell else unicodedata.normalize("NFC", str(cell)).strip()
        if not text:
            raise ValueError(f"{row.where} has no label")
        if _key(text) in self.declared:
            return text
        found = f"{row.where} has the label {text[:80]!r}"
        if isinstance(cell, list | dict) or _LIST.fullmatch(text):
            raise ValueError(f"{found}, which is a list or an object; a row takes one label")
        if self.declared:
            raise ValueError(f"{found}, which is not in task.classes")
        if _MISSING.fullmatch(text.lower()):
            raise ValueError(f"{found}, which marks a missing value; label or remove the row, {_DECLARE}")
        if NUMBER.fullmatch(text) and not float(text).is_integer():
            raise ValueError(f"{found}, which is a score and not a class; round the scores, {_DECLARE}")
        return text

    def _refuse_spelling(self, key: str, where: str) -> None:
        other = self.meanings[_meaning(key)]
        raise ValueError(f"{where} has the label {key!r}, but others have {other!r}; use one spelling, {_DECLARE}")

    def _refuse_strays(self, places: dict[str, str]) -> None:
        words = [key for key in places if not NUMBER.fullmatch(key)]
        if words and len(places) - len(words) > 1 and all(_meaning(x)[1] in _MISSING_AMONG_NUMBERS for x in words):
            raise ValueError(
                f"{places[words[0]]} has the label {words[0]!r} among numbers; label or remove the row, {_DECLARE}"
            )
        lone, total = sum(count == 1 for count in self.counts.values()), self.counts.total()
        if total >= _FEWEST_TO_JUDGE and lone > total / 2:
            raise ValueError(
                f"{lone:,} of {total:,} training rows have a label in {self.column!r} that no other has, so these are "
                f"ids or scores; name another task.label, {_DECLARE}"
            )


def _key(text: str) -> str:
    """The same for the spellings that programs give one value: 1 and 1.0, or true and TRUE."""
    text = unicodedata.normalize("NFC", text).strip()
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text


def _meaning(key: str) -> tuple[int, Any]:
    """The same for labels that a person may have meant as one."""
    visible = "".join(character for character in key if unicodedata.category(character) != "Cf")
    plain = " ".join(plain_name(visible).split()).rstrip(".")
    return (0, float(plain)) if NUMBER.fullmatch(plain) else (1, plain)
