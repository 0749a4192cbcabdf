"""Texts, images, sounds and tensors, from files."""

import bz2
import contextlib
import glob
import gzip
import io
import lzma
import pydoc_data.topics
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_PIECE = 2**18  # characters


def existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    return path


def matching_files(patterns: Iterable[str]) -> list[Path]:
    """Each path or glob's files, once. One that matches nothing stays, for its reader to report."""
    found = (sorted(glob.glob(p, recursive=True)) or [p] if not Path(p).exists() else [p] for p in patterns)
    return list(dict.fromkeys(Path(path) for matches in found for path in matches))


def format_suffix(path: Path) -> str:
    """In lower case, and before any suffix of compression."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    with _COMPRESSED.get(path.suffix.lower(), open)(existing(path), "rt", encoding="utf-8-sig") as file:
        try:
            yield file
        except UnicodeDecodeError as error:
            found = error.object[max(error.start - 20, 0) : error.end]
            raise ValueError(f"{path} is not UTF-8 text (at the end of {found!r}); save it as UTF-8") from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path} cannot be read: {error}") from None


def _without_nul(text: str, path: Path) -> str:
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not UTF-8 text; save it as UTF-8")
    return text


def read_text(path: Path, most: int = -1) -> str:
    """Up to `most` characters of a UTF-8 file."""
    with _open_text(path) as file:
        return "".join(with_text([_without_nul(file.read(most), path)], path))


def read_pieces(path: Path) -> Iterator[str]:
    """A UTF-8 file of any size, even with no line end in it."""
    with _open_text(path) as file:
        while piece := file.read(_PIECE):
            yield _without_nul(piece, path)


def with_text(pieces: Iterable[str], source: str | Path) -> Iterator[str]:
    """Passes `pieces` on, and raises after the last if all were blank."""
    blank = True
    for piece in pieces:
        blank = blank and not piece.strip()
        yield piece
    if blank:
        raise ValueError(f"{source} has no text in it")


def read_lines(path: Path) -> Iterator[str]:
    """Those of a UTF-8 file, or of several joined, each with its byte-order mark."""
    with _open_text(path) as file:
        for line in file:
            yield _without_nul(line.removeprefix("\ufeff"), path)


def builtin_text() -> str:
    """Python's own language reference: real prose that is always at hand."""
    return "\n".join(pydoc_data.topics.topics.values())


def read_image(source: Path | bytes) -> Any:
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else existing(source)) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def read_audio(path: Path, rate: int) -> Any:
    """Mono samples at `rate`."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        samples, own_rate = soundfile.read(existing(path), dtype="float32", always_2d=True)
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
        tensors = load_file(existing(path), device=device)
    except SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file: {error}") from None
    required = {"query", "key", "value"}
    if not required <= set(tensors) <= required | {"key_mask", "query_mask", "segment_ids"}:
        raise ValueError(f"{path} must hold query, key and value, and may hold masks; it holds {', '.join(tensors)}")
    return tensors
