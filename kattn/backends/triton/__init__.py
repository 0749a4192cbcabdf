"""Triton kernels. This module says when they run; only the others import Triton."""

import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

_WIDEST = 128


def supports(primitive: str, query: Tensor, key: Tensor, value: Tensor, **facts: Any) -> bool:
    if importlib.util.find_spec("triton") is None:
        raise ValueError("backend='triton' needs the triton package")
    if not query.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("backend='triton' needs CUDA tensors")
    if query.dtype == torch.float64 or max(query.shape[-1], value.shape[-1]) > _WIDEST:
        return False
    if primitive == "attend":
        return not facts["is_causal"]
    if query.dtype == torch.float32 and max(query.shape[-1], value.shape[-1]) > _WIDEST // 2:
        return False  # the scan would spill several times what its registers hold
    return primitive == "scan" and not facts["learns_projections"] and not facts["is_explicit"]
