"""Triton kernels behind `attend`, `scan`, `choose` and `routed_sums`.

This module says when they run; only the others import Triton.
"""

import importlib.util
import os

import torch
from torch import Tensor

_WIDEST = 128


def chosen(backend: str, query: Tensor, value: Tensor) -> bool:
    """Whether a call runs on Triton. What the kernels do not cover runs on PyTorch under any backend.

    "auto" may take a kernel only once it has passed the contract on a real card, and beaten PyTorch's there.
    """
    if backend != "triton":
        return False
    if importlib.util.find_spec("triton") is None:
        raise ValueError("backend='triton' needs the triton package")
    if not query.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("backend='triton' needs CUDA tensors")
    return query.dtype != torch.float64 and max(query.shape[-1], value.shape[-1]) <= _WIDEST
