"""Reformer from dense matrices, for one unpadded head."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn.methods.reference import attention as exact


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool) -> Tensor:
    """Kitaev et al. 2020: softmax over the keys that share a query's bucket, and lie near it there, in any round."""
    if len(query) != len(key) and not is_causal:
        return exact(query, key, value, method, is_causal)
    offset = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    offset, after = offset.to(key.device), 0 if is_causal else method.chunk // 2
    seen = torch.zeros_like(offset, dtype=torch.bool)
    for rotation in method.draw(key.shape[1]).to(key).chunk(method.rounds):
        signed = torch.cat([rotation, -rotation])
        hashed = key if is_causal else key - key.mean(0)
        same = (query @ signed.T).argmax(1)[:, None] == (hashed @ signed.T).argmax(1)
        earlier, later = same & (offset <= 0), same & (offset > 0)
        seen |= earlier & (earlier.flip(1).cumsum(1).flip(1) <= method.chunk - after)
        seen |= later & (later.cumsum(1) <= after)
    seen |= (offset == 0) & ~seen.any(1, keepdim=True)
    return (query @ key.T / math.sqrt(key.shape[1])).masked_fill(~seen, -math.inf).softmax(1) @ value
