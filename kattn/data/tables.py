"""Named columns from CSV, TSV, JSON Lines, Parquet or a data set."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kattn.data.files import load_splits, read_text

SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_TITLE_LINES = 20  # a header is looked for this far down

Cells = tuple[str, list[Any]]
"""Where a row is, for messages, and its cells."""


def read_table(path: Path, columns: list[str]) -> list[Cells]:
    """Column names match in any letter case. Empty rows are skipped."""
    if path.suffix.lower() == ".parquet":
        if not path.is_file():
            raise FileNotFoundError(f"no such file: {path}")
        return read_rows(load_splits("parquet", data_files=str(path))["train"], columns, str(path))
    text = read_text(path)
    if path.suffix.lower() == ".jsonl":
        return [(where, _pick(row, columns, where)) for where, row in _json_lines(text, path)]
    return _delimited(text, columns, path)


def read_rows(rows: Iterable[Mapping[str, Any]], columns: list[str], name: str) -> list[Cells]:
    return [(f"{name}, row {n}", _pick(row, columns, name)) for n, row in enumerate(rows, 1)]


def _find(names: list[str], columns: list[str], where: str) -> list[int]:
    found = []
    for column in columns:
        exact = [n for n, name in enumerate(names) if name == column]
        alike = exact or [n for n, name in enumerate(names) if name.strip().casefold() == column.casefold()]
        if len(alike) != 1:
            problem = "more than one column" if alike else "no column"
            raise ValueError(f"{where} has {problem} {column!r}; its columns are {', '.join(names)[:200]}")
        found += alike
    return found


def _pick(row: Mapping[str, Any], columns: list[str], where: str) -> list[Any]:
    cells = list(row.values())
    return [cells[n] for n in _find(list(row), columns, where)]


def _json_lines(text: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for n, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"{path}, line {n} is not JSON: {error.msg}") from None
            if not isinstance(row, dict):
                raise ValueError(f"{path}, line {n} is not a JSON object")
            yield f"{path}, line {n}", row


def _delimited(text: str, columns: list[str], path: Path) -> list[Cells]:
    """The header is the first line that holds the wanted columns, under whichever separator shows them."""
    csv.field_size_limit(2**31 - 1)
    lines, wanted = io.StringIO(text).readlines(), {column.casefold() for column in columns}
    candidates = [
        (n, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for (n, line), separator in itertools.product(enumerate(lines[:_TITLE_LINES]), ",\t;|")
    ]
    skip, separator, header = max(
        candidates, key=lambda c: (len(wanted & {name.strip().casefold() for name in c[2]}), -c[0], len(c[2]))
    )
    places = _find(header, columns, str(path))

    def parse(quoting: Any) -> list[Cells]:
        spaced = any(separator + " " + name in lines[skip] for name in header)
        reader = csv.reader(
            lines[skip + 1 :], delimiter=separator, quoting=quoting, strict=True, skipinitialspace=spaced
        )
        rows = []
        try:
            for cells in reader:
                where = f"{path}, line {skip + 1 + reader.line_num}"
                if not any(cell.strip() for cell in cells):
                    continue
                if len(cells) <= max(places) or any(cell.strip() for cell in cells[len(header) :]):
                    raise ValueError(f"{where} has {len(cells)} cells, but the header has {len(header)}")
                rows.append((where, [cells[n] for n in places]))
        except csv.Error as error:
            raise ValueError(f"{path}, line {skip + 1 + reader.line_num} has a stray quote ({error})") from None
        return rows

    # In a TSV whose every line is a whole row, a quote that does not wrap its cell is just a character.
    split = [line.rstrip("\n").split("\t") for line in lines[skip + 1 :] if line.strip()] if separator == "\t" else [[]]
    whole = all(len(cells) == len(header) for cells in split)
    bare = whole and any(cell.startswith('"') and not cell.endswith('"') for cells in split for cell in cells)
    return parse(csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL)
