"""Writing a table a few rows at a time. It appears whole or not at all, and never in another file's place."""

import contextlib
import csv
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kattn.data.rows import NUMBER

Write = Callable[[list[str], list[list[Any]]], None]
"""Takes the header, which is the same every time, and further rows of texts and numbers."""

_FORMULA_STARTS = ("=", "+", "-", "@")


@contextlib.contextmanager
def table_writer(path: Path) -> Iterator[Write]:
    """In the format of the suffix."""
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise ValueError(f"the output's name must end in one of {', '.join(_WRITERS)}, unlike {path}")
    _require_new(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="kattn-unfinished-", dir=path.parent) as scratch:
        with writer(Path(scratch, path.name)) as write:
            yield write
        _require_new(path)
        Path(scratch, path.name).rename(path)


def _require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise ValueError(f"{path} already exists; choose another --output")


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_risky else cell


@contextlib.contextmanager
def _delimited(path: Path) -> Iterator[Write]:
    # Without the byte-order mark Excel misreads UTF-8, and without the quotes it may split a text at a semicolon.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        separator = "\t" if path.suffix.lower() == ".tsv" else ","
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        headed: list[bool] = []

        def write(header: list[str], rows: list[list[Any]]) -> None:
            writer.writerows(map(_inert, row) for row in (rows if headed else [header, *rows]))
            headed[:] = [True]

        yield write


@contextlib.contextmanager
def _json_lines(path: Path) -> Iterator[Write]:
    with path.open("w", encoding="utf-8") as file:
        yield lambda header, rows: file.writelines(
            json.dumps(dict(zip(header, row)), ensure_ascii=False) + "\n" for row in rows
        )


@contextlib.contextmanager
def _parquet(path: Path) -> Iterator[Write]:
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        writers: list[Any] = []

        def write(header: list[str], rows: list[list[Any]]) -> None:
            table = pyarrow.table([list(column) for column in zip(*rows)], names=header)
            if not writers:
                writers.append(stack.enter_context(pyarrow.parquet.ParquetWriter(path, table.schema)))
            writers[0].write_table(table)

        yield write


_WRITERS = {".csv": _delimited, ".tsv": _delimited, ".jsonl": _json_lines, ".parquet": _parquet}
