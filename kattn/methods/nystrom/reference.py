"""Nystrom from dense matrices, for one unpadded head."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn.methods.reference import attention as exact


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool) -> Tensor:
    """Xiong et al. 2021: three softmax kernels around an iterated pseudo-inverse."""
    count, scale = method.landmarks, query.shape[1] ** -0.5
    if min(len(query), len(key)) <= count:
        return exact(query, key, value, method, is_causal)

    def landmarks(x: Tensor) -> Tensor:
        segment = torch.arange(len(x)) * count // len(x)
        return torch.stack([x[segment == s].mean(0) for s in range(count)])

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T * scale).softmax(1)

    query_marks, key_marks = landmarks(query), landmarks(key)
    a, eye = kernel(query_marks, key_marks), torch.eye(count).to(query)
    z = a.T / (torch.linalg.matrix_norm(a, 1) * torch.linalg.matrix_norm(a, math.inf))
    for _ in range(method.iterations):
        z = z @ (13 * eye - a @ z @ (15 * eye - a @ z @ (7 * eye - a @ z))) / 4
    mean = value.mean(0)
    out = mean + kernel(query, key_marks) @ z @ kernel(query_marks, key) @ (value - mean)
    return out.clamp(value.amin(0), value.amax(0))
