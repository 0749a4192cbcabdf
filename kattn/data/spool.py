"""Rows laid end to end in a memory-mapped file, so that a corpus may be larger than memory.

It is not a table of `datasets`, because files must train without that package, and its tables stay in its cache.
"""

import array
import dataclasses
import io
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from huggingface_hub import cached_assets_path

_IN_MEMORY = 2**26  # bytes; a smaller corpus needs no disk


@dataclass(frozen=True)
class Spans:
    """A sequence of stretches of one array, each read and decoded when it is asked for."""

    items: Any
    starts: Any
    stops: Any
    decode: Callable[[Any], Any] = np.asarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, n: int) -> Any:
        return self.decode(self.items[self.starts[n] : self.stops[n]])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def between(self, starts: Any, stops: Any) -> "Spans":
        return dataclasses.replace(self, starts=starts, stops=stops)


class Spool:
    """Takes rows one at a time. Its file has no name, so it goes with the process, however that ends."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.edges = np.dtype(dtype), array.array("q", [0])
        self.file: IO[bytes] = io.BytesIO()

    def add(self, pieces: Iterable[Any]) -> None:
        """One row, from arrays."""
        for piece in pieces:
            self.file.write(np.asarray(piece, self.dtype).tobytes())
            if isinstance(self.file, io.BytesIO) and self.file.tell() > _IN_MEMORY:
                # Not in the system's folder for temporary files, which is often memory itself.
                held, self.file = self.file, tempfile.TemporaryFile(dir=cached_assets_path("kattn", "spool"))  # noqa: SIM115
                held.seek(0)
                shutil.copyfileobj(held, self.file)
        self.edges.append(self.file.tell() // self.dtype.itemsize)

    def close(self, decode: Callable[[Any], Any] = np.asarray) -> Spans:
        with self.file as file:
            file.flush()
            memory: Any = (
                file.getvalue()
                if isinstance(file, io.BytesIO)
                else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            )
        edges = np.array(self.edges)
        return Spans(np.frombuffer(memory, self.dtype), edges[:-1], edges[1:], decode)


def lengths(rows: Any) -> Any:
    return rows.stops - rows.starts if isinstance(rows, Spans) else np.array([len(row) for row in rows], np.int64)


def take(rows: Any, indices: Any) -> Any:
    if isinstance(rows, Spans):
        return rows.between(rows.starts[indices], rows.stops[indices])
    return [rows[n] for n in indices]


def cut(rows: Any, length: int) -> Any:
    """The start of each row."""
    if isinstance(rows, Spans):
        return rows.between(rows.starts, np.minimum(rows.stops, rows.starts + length))
    return [row[:length].copy() if len(row) > length else row for row in rows]
