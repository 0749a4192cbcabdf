"""Triton kernels behind `attend` and `scan`. This module says when they run; only the others import Triton."""

import functools
import importlib.util
import os
import shutil

import torch
from torch import Tensor

_WIDEST = 128


def chosen(backend: str, query: Tensor, value: Tensor) -> bool:
    """Whether a call runs on Triton. What the kernels do not cover runs on PyTorch under any backend."""
    covered = query.dtype != torch.float64 and max(query.shape[-1], value.shape[-1]) <= _WIDEST
    if backend == "triton":
        if importlib.util.find_spec("triton") is None:
            raise ValueError("backend='triton' needs the triton package")
        if not query.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError("backend='triton' needs CUDA tensors")
        return covered
    return backend == "auto" and covered and query.is_cuda and _proven(query.device)


@functools.cache
def _proven(device: torch.device) -> bool:
    """Hopper is where the kernels have passed the contract and been timed. Triton needs a C compiler to launch."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    usable = compiler and torch.version.hip is None and importlib.util.find_spec("triton") is not None
    return bool(usable) and torch.cuda.get_device_capability(device)[0] == 9
