"""Block-sparse attention on FlexAttention, and a Triton kernel that chooses its tiles."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

_WIDEST = 512  # bytes of a token


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def supports(primitive: str, query: Tensor, key: Tensor, value: Tensor, **facts: Any) -> bool:
    """On a CPU, FlexAttention needs a compiler and gives no log-sum-exp or gradient, so torch runs the tiles there."""
    fits = query.dtype != torch.float64 and max(query.shape[-1], value.shape[-1]) * query.element_size() <= _WIDEST
    return primitive in ("sparse", "votes") and query.is_cuda and fits and _has_triton()
