"""Causal attention through positive features.

Query i weighs key j ≤ i by Σ_f exp(b_if + a_jf), with b = W q and a = W k - |k|²/2 + bias.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kattn import backends
from kattn.ops import portable
from kattn.ops.attend import Partial
from kattn.runtime import fake_attention, is_for_onnx, opaque, wide


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    projections: Tensor | None,
    bias: Tensor | None,
    past: Partial | None,
    *,
    scale: float,
) -> Partial:
    """Causal FAVOR+ for Lq == Lk, and the log of each query's total weight. Memory is linear, backward too.

    `past` summarises earlier keys: for each feature, the mean value [B, Hkv, F, Dv] and log weight [B, Hkv, F].
    Without `projections`, the query and the key are themselves the logarithms of their features.
    """
    if projections is None:
        projections = key.new_empty(key.shape[3], 0)
    if past is None:
        past = no_past(value, projections)
    if bias is None:
        bias = key.new_zeros(1, 1, key.shape[2], dtype=wide(query.dtype))
    if is_for_onnx():
        return portable.scan(query, key, value, projections, bias, past, scale)
    return _Scan.apply(query, key, value, projections, bias, *past, scale, backends.current())


def no_past(value: Tensor, projections: Tensor) -> Partial:
    shape, dtype = (*value.shape[:2], projections.shape[0]), wide(value.dtype)
    return value.new_zeros(*shape, value.shape[-1], dtype=dtype), value.new_full(shape, -math.inf, dtype=dtype)


@opaque(fake_attention)
def scan_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    projections: Tensor,
    bias: Tensor,
    summary: Tensor,
    weight: Tensor,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    kernels = backends.find(
        "scan", backend, query, key, value, learns_projections=False, is_explicit=projections.shape[1] == 0
    )
    return kernels.forward(query, key, value, projections, bias, summary, weight, scale)


def _fake_gradients(
    query: Tensor, key: Tensor, value: Tensor, projections: Tensor, _: Tensor, summary: Tensor, weight: Tensor, *__: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (query, key, value, projections, summary, weight)]


@opaque(_fake_gradients)
def scan_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    projections: Tensor,
    bias: Tensor,
    summary: Tensor,
    weight: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    learn_projections: bool,
    scale: float,
    backend: str,
) -> list[Tensor]:
    facts = {"learns_projections": learn_projections, "is_explicit": projections.shape[1] == 0}
    inputs = (query, key, value, projections, bias, summary, weight)
    kernels = backends.find("scan", backend, query, key, value, **facts)
    return kernels.backward(*inputs, out, lse, grad_out, grad_lse, learn_projections, scale)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        projections: Tensor,
        bias: Tensor,
        summary: Tensor,
        weight: Tensor,
        scale: float,
        backend: str,
    ) -> Partial:
        inputs = (query, key, value, projections, bias, summary, weight)
        out, lse = scan_forward(*inputs, scale, backend)
        ctx.save_for_backward(*inputs, out, lse)
        ctx.options = (projections.requires_grad, scale, backend)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        grads = scan_backward(*ctx.saved_tensors, *(grad_out, grad_lse, *ctx.options))
        return *grads[:4], None, *grads[4:], None, None
