"""Softmax attention that also returns its log-sum-exp, and the exact merge of such results."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn import backends
from kattn.ops import portable
from kattn.runtime import fake_attention, is_for_onnx, needs_grad, opaque, wide, widen

Partial = tuple[Tensor, Tensor]
"""Attention over some of the keys: the output [..., Dv] and its log-sum-exp [...]."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    is_causal: bool = False,
) -> Partial:
    """softmax(scale · query keyᵀ + bias) value, in linear memory, differentiable through both results.

    `bias` is per key, broadcasts to [B, Hkv, Lk] and stays in fp32 or wider. The output has the query's dtype.
    A row that sees no key gives zeros and a log-sum-exp of minus infinity. Under `is_causal` the queries are the last
    positions.
    """
    if is_for_onnx():
        out, lse = weigh(portable.logits(query, key, bias, scale, is_causal), widen(value)[:, :, None])
        return out.flatten(1, 2).to(query.dtype), lse.flatten(1, 2)
    if is_causal and (past := key.shape[2] - query.shape[2]):
        bias = None if bias is None else bias.expand(-1, -1, key.shape[2])
        own, before = (
            (key[:, :, part], value[:, :, part], None if bias is None else bias[:, :, part])
            for part in (slice(past, None), slice(past))
        )
        return merge(attend(query, *own, scale=scale, is_causal=True), attend(query, *before, scale=scale))
    run = _Attend.apply if needs_grad(query, key, value, key if bias is None else bias) else _attend_forward
    return run(query, key, value, bias, scale, is_causal, backends.current())


def attend_flat(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Partial:
    """`attend` for heads [N, L, D] with no batch, and queries that come scaled."""
    out, lse = attend(query[None], key[None], value[None], None if bias is None else bias[None], scale=1.0)
    return out[0], lse[0]


def weigh(logits: Tensor, values: Tensor) -> Partial:
    """`attend` from logits [..., rows, keys] that are already written out."""
    peak = logits.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
    weights = (logits - peak).exp()
    total = weights.sum(-1, keepdim=True)
    safe_total = torch.where(total == 0, 1, total)
    return weights @ values / safe_total, torch.where(total == 0, -math.inf, peak + safe_total.log())[..., 0]


def merge(*parts: Partial) -> Partial:
    """Attention over the union of disjoint sets of keys, from attention over each."""
    lses = torch.stack([lse for _, lse in parts])
    peak = lses.detach().amax(0).clamp(min=torch.finfo(lses.dtype).min)
    weights = (lses - peak).exp()
    total = weights.sum(0)
    safe_total = torch.where(total == 0, 1, total)
    shares = (weights / safe_total)[..., None]
    out = parts[0][0] * shares[0]
    for (part, _), share in zip(parts[1:], shares[1:]):
        out = torch.addcmul(out, part, share)
    return out.to(parts[0][0].dtype), torch.where(total == 0, -math.inf, peak + safe_total.log())


@opaque(fake_attention)
def _attend_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool, backend: str
) -> tuple[Tensor, Tensor]:
    kernels = backends.find("attend", backend, query, key, value, is_causal=is_causal)
    return kernels.forward(query, key, value, bias, scale, is_causal)


def _fake_gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (query, key, value)] + [key.new_empty(key.shape[:3], dtype=wide(key.dtype))]


@opaque(_fake_gradients)
def _attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    scale: float,
    is_causal: bool,
    backend: str,
    wanted: list[bool],
) -> list[Tensor]:
    kernels = backends.find("attend", backend, query, key, value, is_causal=is_causal)
    return kernels.backward(query, key, value, bias, out, lse, grad_out, grad_lse, scale, is_causal, wanted)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        scale: float,
        is_causal: bool,
        backend: str,
    ) -> Partial:
        out, lse = _attend_forward(query, key, value, bias, scale, is_causal, backend)
        ctx.save_for_backward(query, key, value, bias, out, lse)
        ctx.options = (scale, is_causal, backend)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        saved, arguments = ctx.saved_tensors, (grad_out, grad_lse, *ctx.options, list(ctx.needs_input_grad[:4]))
        *grads, grad_bias = _attend_backward(*saved, *arguments)
        return *grads, None if saved[3] is None else grad_bias.sum_to_size(saved[3].shape), None, None, None
