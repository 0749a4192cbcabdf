import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pytest

from kattn.data.sources import read_column
from kattn.data.tables import read_table

HEADER = ("text", "label")
ROWS = [('"Jaws" beats "Alien"', "1"), ("NA", "0"), ("=1+1; café,\nend", "1"), ("007", "0")]
RECORDS = [dict(zip(HEADER, row)) for row in ROWS]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def delimited(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def saved(name, text):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return name


def read(name):
    return [tuple(map(row.text, HEADER)) for row in read_table(Path(name), HEADER)]


FILES = {
    "a.CSV.gz": delimited([HEADER, *ROWS]),
    "a.tsv": delimited([HEADER, *ROWS], delimiter="\t"),
    "joined.csv": "".join("\ufeff" + delimited([HEADER, row], quoting=csv.QUOTE_ALL) for row in ROWS),
    "swapped.csv": delimited([HEADER, *ROWS[:2], *(row[::-1] for row in [("Text", "Label"), *ROWS[2:]])]),
    "a.ndjson": "\r\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=1),
    "list.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({name: dict(enumerate(cells)) for name, cells in zip(HEADER, zip(*ROWS))}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(name):
    assert read(saved(name, FILES[name])) == ROWS
    assert read_column(name) == "\n".join(text for text, _ in ROWS)


def test_a_name_is_no_glob():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for name, records in [("b[1].parquet", RECORDS), ("b1.parquet", RECORDS[:1])]:
        parquet.write_table(pyarrow.Table.from_pylist(records), name)
    assert read("b[1].parquet") == ROWS


def test_a_workbook():
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("rows")
    for row in [["Reviews"], [], HEADER, *([text, int(label)] for text, label in ROWS), [], [1984, 1, "a note"]]:
        sheet.append(row)
    sheet["A6"].data_type = "s"  # typed as text, and no formula
    book.save("a.xlsx")
    assert read("a.xlsx") == [*ROWS, ("1984", "1")]
    book.copy_worksheet(sheet)
    book.save("a.xlsx")
    with pytest.raises(ValueError, match="several sheets"):
        read("a.xlsx")


@pytest.mark.parametrize("texts", [['"Jaws"', '"Jaws" beats "Alien"'], ['"open', 'shut"'], ['"never shut', "b"]])
def test_quotes_in_a_raw_tsv_are_text(texts):
    rows = [(text, "1") for text in texts]
    assert read(saved("a.tsv", "\n".join(map("\t".join, [HEADER, *rows])))) == rows


def test_a_quoted_tsv_whose_last_cell_has_two_lines():
    assert read(saved("a.tsv", 'label\ttext\n1\t"one\ntwo"\n')) == [("one\ntwo", "1")]


def test_a_cell_that_reads_text_is_no_header():
    name = saved("chat.csv", "kind,body\ntext,hello\nimage,a cat\n")
    assert read_column(name, column="body") == "hello\na cat"
    with pytest.raises(ValueError, match="its columns are kind, body"):
        read_column(name)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_rows_are_streamed(name):
    rows, separator = [("word " * 200, "1")] * 2000, "\t" if name == "a.tsv" else ","
    lines = "\n".join(json.dumps(dict(zip(HEADER, row))) for row in rows)
    saved(name, lines if name == "a.jsonl" else delimited([HEADER, *rows], delimiter=separator))
    tracemalloc.start()
    count = sum(1 for _ in read_table(Path(name), HEADER))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000
    assert peak < Path(name).stat().st_size / 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'text,label\na,1\n"b,0\nc,1\n', "a.csv, line 3 has a stray quote"),
        ("a.csv", b"text,label\na,1\nb\n", "a.csv, line 3 has 1 cells"),
        ("a.csv", b"text,label\ncaf\xe9,1\n", "a.csv is not UTF-8"),
        ("a.csv.gz", gzip.compress(b"text,label\na,1\n")[:-9], "a.csv.gz cannot be read"),
        ("a.json", b'{"train": [{"a": 1}], "test": [{"a": 1}]}', "not one table"),
        ("a.xls", b"", "save the table as"),
        ("a.xlsx", b"text,label", "not an Excel workbook"),
        ("a.parquet", b"text,label", "not a Parquet file"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(name, content, message):
    pytest.importorskip({"a.xlsx": "openpyxl", "a.parquet": "pyarrow"}.get(name, "csv"))
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(name)
