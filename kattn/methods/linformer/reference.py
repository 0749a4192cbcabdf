"""Linformer from dense matrices, for one unpadded head."""

from typing import Any

from torch import Tensor

from kattn.methods.reference import attention as exact


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool) -> Tensor:
    """Wang et al. 2020: exact attention to keys and values that are projected along the length."""
    e = method.draw(key.shape[1])[: len(key)].T.to(key)
    return value.mean(0) + exact(query, e @ (key - key.mean(0)), e @ (value - value.mean(0)), method, False)
