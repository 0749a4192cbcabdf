"""Rows and texts from whatever the user names: a file, a folder of files, or a data set on the hub."""

import glob
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kattn.data.files import read_pieces, read_text, with_text
from kattn.data.rows import Row, mapping_row
from kattn.data.tables import is_table, read_table


def names_file(source: str) -> bool:
    return Path(source).is_file() or (is_table(Path(source)) and not Path(source).is_dir())


def read_splits(source: str, wanted: Sequence[str], *, streaming: bool = False) -> dict[str, Iterable[Row]]:
    """The rows of each split of a file, a folder, or a hub's `name` or `name:config`. A file is all `train`."""
    if names_file(source):
        return {"train": read_table(Path(source), wanted)}
    try:
        import datasets  # slow to import, and not on every machine
    except ImportError:
        raise ValueError(f"{source} is not a file, and reading a data set needs: pip install datasets") from None
    name, config = (source, None) if Path(source).exists() or ":" not in source else source.rsplit(":", 1)
    try:
        if files := _plain_tables(Path(name)):
            return {split: _file_rows(paths, wanted) for split, paths in files.items()}
        splits = datasets.load_dataset(name, config, streaming=streaming)
    except datasets.exceptions.DatasetsError as error:
        raise ValueError(f"cannot read the data set {source}: {error.__cause__ or error}") from None
    return {split: _numbered(rows, f"{source} {split}") for split, rows in splits.items()}


def _plain_tables(folder: Path) -> dict[str, list[Path]]:
    """Each split's files, by `datasets`' naming rules, if the folder holds tables and no card says how to read them."""
    from datasets.data_files import DataFilesDict, get_data_patterns
    from huggingface_hub import metadata_load

    card = folder / "README.md"
    if not folder.is_dir() or (card.is_file() and {"configs", "dataset_info"} & set(metadata_load(card) or ())):
        return {}
    base = glob.escape(folder.resolve().as_posix())
    found = DataFilesDict.from_patterns(get_data_patterns(base), base)
    files = {str(split): [Path(name) for name in names] for split, names in found.items()}
    # Archives and Arrow files are left to `datasets`, as is a table that only lists images.
    tables = all(
        is_table(path) and path.suffix not in (".zip", ".zst", ".arrow") and path.stem != "metadata"
        for path in itertools.chain(*files.values())
    )
    return files if tables else {}


def _file_rows(paths: list[Path], wanted: Sequence[str]) -> Iterator[Row]:
    for path in paths:
        yield from read_table(path, wanted)


def _numbered(records: Iterable[Mapping[str, Any]], name: str) -> Iterator[Row]:
    for n, record in enumerate(records, 1):
        yield mapping_row(f"{name}, row {n}", record)


def column_pieces(
    source: str, *, split: str | None = None, column: str | None = None, streaming: bool = True
) -> Iterator[str]:
    """The text of each of a source's rows, with a line end before all but the first."""
    splits = read_splits(source, [column or "text"], streaming=streaming)
    split = split or next((s for s in ("test", "validation", "train") if s in splits), next(iter(splits)))
    if split not in splits:
        raise ValueError(f"{source} has no split {split!r}; it has {', '.join(splits)}")
    for n, row in enumerate(splits[split]):
        column = column or row.text_column()
        yield "\n" * bool(n) + row.text(column)


def read_column(source: str, most: int = -1, *, split: str | None = None, column: str | None = None) -> str:
    """The texts of a source's first rows, up to about `most` characters, with a line end between them."""
    texts, size = [], 1
    for text in column_pieces(source, split=split, column=column):
        texts.append(text)
        size += len(text)
        if size >= most >= 0:
            break
    return "".join(with_text(texts, source))


def read_corpus(path: Path, most: int = -1, column: str | None = None) -> str:
    """A text file, or the text column of a table."""
    return read_column(str(path), most, column=column) if is_table(path) else read_text(path, most)


def corpus_pieces(path: Path, column: str | None = None) -> Iterator[str]:
    """What `read_corpus` gives, a bounded piece or a row at a time."""
    return with_text(column_pieces(str(path), column=column) if is_table(path) else read_pieces(path), path)
