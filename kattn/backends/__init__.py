"""The seam between the primitives in `kattn.ops` and the code that runs them.

A backend is a package with a module for each primitive that it has, and a `supports` that says which calls it takes.
The torch backend takes the rest.
"""

import functools
import importlib
import threading
from typing import Any

from torch import Tensor

from kattn.backends.numba import SHORT
from kattn.runtime import is_surely

NAMES = ("auto", "torch", "numba", "triton", "flex")
_AUTOMATIC = ("numba",)  # a backend belongs here once it has passed the contract and won on real hardware


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()


class backend:
    """`with kattn.backend("torch"):` chooses the kernels of every call in this thread, in layers and models too."""

    def __init__(self, name: str) -> None:
        if name not in NAMES:
            raise ValueError(f"unknown backend {name!r}; choose from {', '.join(NAMES)}")
        self.name, self.outer = name, "auto"

    def __enter__(self) -> None:
        self.outer, _choice.name = _choice.name, self.name

    def __exit__(self, *_: Any) -> None:
        _choice.name = self.outer


def unless_short(length: int) -> backend:
    """For exact attention, which compiles nothing for a short input unless a backend was asked for."""
    is_short = _choice.name == "auto" and is_surely(length <= SHORT)
    return backend("torch" if is_short else _choice.name)


def current() -> str:
    """A primitive reads this once and keeps it for its backward pass, which may run in another thread."""
    return _choice.name


@functools.cache
def _module(path: str) -> Any:
    return importlib.import_module(f"{__name__}.{path}")


def find(primitive: str, name: str, query: Tensor, key: Tensor, value: Tensor, **facts: Any) -> Any:
    """The module that runs this call of `primitive` when the backend `name` is chosen."""
    for candidate in _AUTOMATIC if name == "auto" else (name,):
        package = _module(candidate)
        if candidate == "torch" or package.supports(primitive, query, key, value, asked=name != "auto", **facts):
            return _module(f"{candidate}.{primitive}")
    return _module(f"torch.{primitive}")
