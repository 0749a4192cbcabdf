"""Block-sparse attention on FlexAttention, and Triton kernels that sort and choose its tiles."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

_WIDEST = 512  # bytes of a token


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def runs_on(device: torch.device) -> bool:
    """On a CPU, FlexAttention needs a compiler and gives no log-sum-exp or gradient, so torch runs the tiles there."""
    return device.type == "cuda" and _has_triton()


def supports(primitive: str, query: Tensor, key: Tensor, value: Tensor, **facts: Any) -> bool:
    if primitive not in ("sparse", "votes", "tree") or not runs_on(query.device):
        return False
    return query.dtype != torch.float64 and max(query.shape[-1], value.shape[-1]) * query.element_size() <= _WIDEST
