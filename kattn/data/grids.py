"""Tables that are rows of text under a header: delimited files and Excel's sheets."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kattn.data.files import existing, read_lines
from kattn.data.rows import Row, plain_name

_TITLE_LINES = 20  # a header is looked for this far down
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')


def read_delimited(path: Path, wanted: Sequence[str], separators: str) -> Iterator[Row]:
    """Under whichever of `separators` shows the wanted columns, the first if several do."""
    csv.field_size_limit(2**31 - 1)
    if not any(line.strip() for line in read_lines(path)):
        raise ValueError(f"{path} has no text in it")
    top = list(itertools.islice(read_lines(path), _TITLE_LINES))
    readings = {
        separator: [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in top]
        for separator in separators
    }
    separator = max(readings, key=lambda separator: _best_header(readings[separator], wanted)[0])
    skip = _best_header(readings[separator], wanted)[1]
    header = readings[separator][skip]

    def body() -> Iterator[str]:
        return itertools.islice(read_lines(path), skip + 1, None)

    raw = separator == "\t" and _quotes_are_text(body(), len(header))
    reader = csv.reader(
        body(),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=separator + " " in top[skip],
    )

    def records() -> Iterator[tuple[str, list[str]]]:
        line = skip + 2
        try:
            for cells in reader:
                yield f"{path}, line {line}", cells
                line = skip + 2 + reader.line_num
        except csv.Error as error:
            raise ValueError(f"{path}, line {line} has a stray quote ({error})") from None

    yield from _under(header, records())


def _quotes_are_text(lines: Iterator[str], width: int) -> bool:
    """Whether a TSV was written with no quoting. The first quote that opens a cell and does not wrap it decides."""
    for line in lines:
        if '"' in line and any(x[:1] == '"' and not _QUOTED.fullmatch(x) for x in line.rstrip("\n").split("\t")):
            ahead, again = itertools.tee(itertools.chain([line], lines))
            reader = csv.reader(ahead, delimiter="\t", strict=True)
            try:
                next(reader)
            except csv.Error:
                return True
            # As a quoted cell it would hold tabs or line ends, which is wrong if its lines are whole rows already.
            return all(x.count("\t") + 1 == width for x in itertools.islice(again, reader.line_num) if x.strip())
    return False


def read_workbook(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    """The one sheet that has the wanted columns. Cells are text, as they would be in a CSV."""
    import openpyxl

    with existing(path).open("rb") as file:
        with _damage(path):
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        tops = {sheet: list(itertools.islice(_sheet_rows(sheet, path), _TITLE_LINES)) for sheet in sheets}
        found = {sheet: _best_header(top, wanted) for sheet, top in tops.items() if any(map(_filled, top))}
        if not found:
            raise ValueError(f"{path} has no text in it")
        matches = {sheet: rank[0] for sheet, (rank, _) in found.items()}
        sheet, *others = (sheet for sheet in found if matches[sheet] == max(matches.values()))
        if others:
            titles = ", ".join(repr(each.title) for each in (sheet, *others))
            raise ValueError(f"{path} has several sheets that could be the table ({titles}); save one by itself")
        skip = found[sheet][1]
        header, rows = tops[sheet][skip], itertools.islice(enumerate(_sheet_rows(sheet, path), 1), skip + 1, None)
        # A sheet leaves out empty cells, and a note beside the table shifts nothing.
        yield from _under(header, ((f"{path}, row {n}", (x + [""] * len(header))[: len(header)]) for n, x in rows))


def _sheet_rows(sheet: Any, path: Path) -> Iterator[list[str]]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs declare a size that would cut the table short
    with _damage(path):
        for values in sheet.iter_rows(values_only=True):
            yield ["" if value is None else unescape(str(value)).replace("\r\n", "\n") for value in values]


@contextlib.contextmanager
def _damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise ValueError(f"{path} is not an Excel workbook that can be read: {error}") from None


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _best_header(top: list[list[str]], wanted: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """How good the likeliest header among a table's first rows is, and its index."""
    names, widths = set(map(plain_name, wanted)), [0, *map(_filled, top), 1]

    def rank(n: int) -> tuple[int, ...]:
        above, width, below = widths[n : n + 3]
        matches = len(names & set(map(plain_name, top[n])))
        if matches == 1 and above >= width > 1:  # a cell of data that happens to read like a column's name
            matches = 0
        return matches, width > 0 and below > 0, -n, width

    return max((rank(n), n) for n in range(len(top)))


def _under(header: list[str], records: Iterable[tuple[str, list[str]]]) -> Iterator[Row]:
    """Leaves out empty rows, and the header where joined files repeat it, in whatever order."""
    names, known = tuple(header), sorted(filter(None, map(plain_name, header)))
    longest = 2 * max(map(len, header), default=0) + 8
    for where, cells in records:
        if not any(cell.strip() for cell in cells):
            continue
        if len(known) > 1 and max(map(len, cells)) <= longest and sorted(filter(None, map(plain_name, cells))) == known:
            names = tuple(cells)
        elif _filled(cells[len(names) :]):
            raise ValueError(f"{where} has {len(cells)} cells, but the header has {len(names)}")
        else:
            yield Row(where, names, cells[: len(names)])
