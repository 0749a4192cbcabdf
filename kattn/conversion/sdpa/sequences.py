"""Telling cross-attention from self-attention of the same shape. SDPA never says, but a layer's inputs do."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from kattn.runtime import in_graph, is_surely

_BESIDE = re.compile(r"mask|bias|rope|rot(ary)?(_|$)|freqs|(^|_)(cos|sin|pos|pe|temb|positions?)(_|$)|^value$")


def is_beside(name: str) -> bool:
    """Whether an argument of this name goes with a sequence, and is not one."""
    return _BESIDE.search(name) is not None


def tensors_in(value: Any) -> list[Tensor]:
    """Those that could be sequences."""
    if isinstance(value, Tensor):
        return [value] if value.ndim > 1 and value.dtype != torch.bool and not value.is_nested else []
    if isinstance(value, dict):
        value = list(value.values())
    return [x for part in value for x in tensors_in(part)] if isinstance(value, list | tuple) else []


def has_two(tensors: list[Tensor], length: int) -> bool:
    """Whether two different sequences are this long. Joint attention, over both at once, is longer than either."""
    found = [x for x in tensors if _holds(x, length)]
    return any([not _is_same(x, found[0]) for x in found[1:]])


def _holds(x: Tensor, length: int) -> bool:
    sizes = list(x.shape)
    runs = [math.prod(sizes[start:stop]) for stop in range(1, x.ndim + 1) for start in range(stop)]
    # An exported program may be given equal lengths later, but then its queries and keys are not known to be equal.
    return any([is_surely(n == length) for n in runs])


def _is_same(x: Tensor, y: Tensor) -> bool:
    return x is y or (not in_graph() and x.dtype == y.dtype and x.device == y.device and torch.equal(x, y))
