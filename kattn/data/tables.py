"""The one reader of users' tables. Every format comes as a stream of rows."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kattn.data.files import existing, format_suffix, read_lines, read_text
from kattn.data.grids import read_delimited, read_workbook
from kattn.data.rows import Row, mapping_row

_JSON, _WORKBOOKS, _TABBED = (".json", ".jsonl", ".ndjson"), (".xlsx", ".xlsm"), (".tsv", ".tab")
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".zst", ".arrow", ".feather")
_PARQUET_ROWS = 256  # at a time


def is_table(path: Path) -> bool:
    return format_suffix(path) in (".csv", ".parquet", *_TABBED, *_JSON, *_WORKBOOKS, *_UNREAD)


def read_table(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    """Each row that is not empty, with all its columns. `wanted` names some, which tell the header from a title.

    Memory does not grow with the rows, except for one JSON document and for a workbook's shared strings.
    """
    suffix = format_suffix(existing(path))
    if suffix in _UNREAD:
        raise ValueError(f"{path} is a {suffix} file; save the table as CSV, TSV, JSON, .xlsx or Parquet")
    if suffix == ".parquet":
        return _parquet(path)
    if suffix in _WORKBOOKS:
        return read_workbook(path, wanted)
    if suffix in _JSON:
        return _json_lines(path) if _has_json_lines(path, suffix) else _json_document(path)
    return read_delimited(path, wanted, "\t,;|" if suffix in _TABBED else ",\t;|")


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file)
            names, batches = tuple(table.schema_arrow.names), table.iter_batches(_PARQUET_ROWS)
            rows = (cells for batch in batches for cells in zip(*(column.to_pylist() for column in batch.columns)))
            for n, cells in enumerate(rows, 1):
                if any(cell is not None for cell in cells):
                    yield Row(f"{path}, row {n}", names, cells)
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a Parquet file that can be read: {error}") from None


def _has_json_lines(path: Path, suffix: str) -> bool:
    """Either layout gets saved under either suffix. In one document, no whole object has a line before another."""
    top = list(itertools.islice(filter(None, map(str.strip, read_lines(path))), 2))
    if suffix != ".json":
        return not top or not top[0].startswith("[")
    return len(top) == 2 and top[0].endswith("}") and top[0][0] == top[1][0] == "{"


def _json_lines(path: Path) -> Iterator[Row]:
    for n, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield _json_row(f"{path}, line {n}", _parse(line.rstrip(), path, n))


def _json_document(path: Path) -> Iterator[Row]:
    """A list of objects, alone or inside an object; or an object of columns, as pandas writes by default."""
    records = _parse(read_text(path), path, 1)
    if isinstance(records, dict):
        lists = [key for key, x in records.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
        columns = {key: dict(enumerate(x)) if isinstance(x, list) else x for key, x in records.items()}
        indices = [list(x) if isinstance(x, dict) else None for x in columns.values()]
        if len(lists) == 1:
            records = records[lists[0]]
        elif not lists and indices and indices[0] is not None and all(x == indices[0] for x in indices):
            records = [{key: column[index] for key, column in columns.items()} for index in indices[0]]
    if not isinstance(records, list):
        raise ValueError(f"{path} is not one table: it should hold a list of objects, or an object of equal columns")
    for n, record in enumerate(records, 1):
        yield _json_row(f"{path}, row {n}", record)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {first_line + error.lineno - 1} is not JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{path}, line {first_line} is nested too deeply to be a table") from None


def _json_row(where: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise ValueError(f"{where} is not a JSON object")
    return mapping_row(where, record)
