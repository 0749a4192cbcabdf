"""Softmax attention from a dense matrix. Like each method's own `reference.py`, it takes one unpadded head."""

import math
from typing import Any

import torch
from torch import Tensor


def weighted(logits: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    if is_causal:
        logits = logits + torch.full_like(logits, -math.inf).triu(logits.shape[1] - logits.shape[0] + 1)
    return logits.softmax(1) @ value


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool) -> Tensor:
    return weighted(query @ key.T / math.sqrt(query.shape[1]), value, is_causal)
