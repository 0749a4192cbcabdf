"""Fused kernels for CPUs, in Numba. This module says when they run; only the others import Numba."""

from typing import Any

import torch
from torch import Tensor

SHORT = 1024  # up to this many tokens, exact attention stays on torch, so that short inputs compile nothing
_FEWEST_ROWS = 48  # queries to a key head that repay packing its keys
_SHORTEST = 256  # tokens, unless the rows are many
_LARGE_PRODUCT = 2**24  # multiply-adds
_MANY_NUMBERS, _LARGE_INVERSE = 2**16, 2**13  # in a tensor
_WIDEST = 256
_MOST_ITERATIONS = 32  # of an inverse, whose backward pass holds them all


def supports(primitive: str, query: Tensor, key: Tensor, value: Tensor, *, asked: bool, **facts: Any) -> bool:
    if not query.is_cpu:
        if asked:
            raise ValueError("backend='numba' needs CPU tensors")
        return False
    if primitive == "linear":
        is_large = query.shape[1] >= _FEWEST_ROWS and query.numel() * key.shape[1] >= _LARGE_PRODUCT
        is_plain = query.dtype == key.dtype == torch.float32 and len(query) == len(key) and not torch.jit.is_tracing()
        return (
            is_plain
            and not torch.is_autocast_enabled("cpu")
            and (is_large or asked)
            and 0 not in (*query.shape, *key.shape)
        )
    if query.dtype == torch.float64 or torch.jit.is_tracing() or 0 in (*query.shape, *key.shape):
        return False
    if primitive in ("groups", "nearest"):
        return asked or query.numel() >= _MANY_NUMBERS
    if max(key.shape[-1], value.shape[-1]) > _WIDEST:
        return False
    if primitive == "inverse":
        is_plain = query.dtype == torch.float32 and query.shape[1] == query.shape[2]
        return is_plain and facts["iterations"] <= _MOST_ITERATIONS and (asked or query.numel() >= _LARGE_INVERSE)
    if primitive == "scan" and facts["learns_projections"]:
        return False
    if asked or primitive in ("clusters", "training"):
        return True
    rows, longest = query.shape[1] // key.shape[1] * query.shape[2], max(query.shape[2], key.shape[2])
    is_large = longest >= _SHORTEST or (query.shape[2] >= _FEWEST_ROWS and query.numel() >= _MANY_NUMBERS)
    return rows >= _FEWEST_ROWS and is_large
