"""Softmax attention from a dense matrix. Like each method's own `reference.py`, it takes one unpadded head."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn.runtime import SINKS


def weighted(logits: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    if is_causal:
        logits = logits + torch.full_like(logits, -math.inf).triu(logits.shape[1] - logits.shape[0] + 1)
    return logits.softmax(1) @ value


def in_window(queries: int, keys: int, window: int, is_causal: bool) -> Tensor:
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    if is_causal:
        return (j < SINKS) | (j > i + keys - queries - window)
    start = (i - window // 2).clamp(0, max(keys - window, 0))
    return (j >= start) & (j < start + window)


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool) -> Tensor:
    return weighted(query @ key.T / math.sqrt(query.shape[1]), value, is_causal)
