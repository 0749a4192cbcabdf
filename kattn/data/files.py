"""Texts, images and sounds, from files or data sets."""

import glob
import pydoc_data.topics
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    return path


def matching_files(patterns: Iterable[str]) -> list[Path]:
    """Each path or glob's files, once. One that matches nothing stays, for its reader to report."""
    found = (sorted(glob.glob(p, recursive=True)) or [p] if not Path(p).exists() else [p] for p in patterns)
    return list(dict.fromkeys(Path(path) for matches in found for path in matches))


def read_text(path: Path, most: int = -1) -> str:
    """Up to `most` characters of a UTF-8 file."""
    try:
        with _existing(path).open(encoding="utf-8-sig") as file:
            text = file.read(most)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} has no text in it")
    return text


def builtin_text() -> str:
    """Python's own language reference: real prose that is always at hand."""
    return "\n".join(pydoc_data.topics.topics.values())


def load_splits(name: str, **options: Any) -> Any:
    """A `datasets` data set on the hub or in a folder, as `name` or `name:config`."""
    import datasets  # slow to import, and not on every machine

    path, config = (name, None) if Path(name).exists() or ":" not in name else name.rsplit(":", 1)
    return datasets.load_dataset(path, config, **options)


def read_dataset(name: str, most: int, *, split: str | None = None, column: str | None = None) -> str:
    """The first rows of a data set, up to about `most` characters."""
    splits = load_splits(name, streaming=True)
    split = split or next((s for s in ("test", "validation", "train") if s in splits), next(iter(splits)))
    if split not in splits:
        raise ValueError(f"{name} has no split {split!r}; it has {', '.join(splits)}")
    rows, size = [], 0
    for row in splits[split]:
        column = column or _text_column(name, row)
        if not isinstance(row.get(column, 0), str | None):
            raise ValueError(f"{name} has no text column {column!r}; its columns are {', '.join(row)}")
        rows.append(row[column] or "")
        size += len(rows[-1]) + 1
        if size >= most:
            break
    text = "\n".join(rows)
    if not text.strip():
        raise ValueError(f"{name} has no text in it")
    return text


def _text_column(name: str, row: dict[str, Any]) -> str:
    texts = [column for column, cell in row.items() if isinstance(cell, str)]
    named = [column for column in row if column.strip().lower() == "text"]
    if len(named or texts) != 1:
        raise ValueError(f"name the text column of {name} with --column; its columns are {', '.join(row)}")
    return (named or texts)[0]


def read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(_existing(path)) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def read_audio(path: Path, rate: int) -> Any:
    """Mono samples at `rate`."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        samples, own_rate = soundfile.read(_existing(path), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} is not a sound file that can be read: {error.error_string}") from None
    if len(samples) == 0:
        raise ValueError(f"{path} has no sound in it")
    return resample_poly(samples.mean(1), rate, own_rate)


def read_tensors(path: Path, device: str) -> dict[str, Any]:
    """Arguments for `kattn.attention`, by name, from a safetensors file."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        tensors = load_file(_existing(path), device=device)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None
    required = {"query", "key", "value"}
    if not required <= set(tensors) <= required | {"key_mask", "query_mask", "segment_ids"}:
        raise ValueError(f"{path} must hold query, key and value, and may hold masks; it holds {', '.join(tensors)}")
    return tensors
