"""Softmax attention itself, under the same contract as the approximations."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.backends.torch import onednn
from kattn.methods.base import Call, Method
from kattn.ops.attend import attend, merge
from kattn.ops.masks import mask_to_bias, real_first, take_tokens
from kattn.runtime import needs_grad


@dataclass(frozen=True)
class Exact(Method):
    """softmax(scale · Q Kᵀ) V on PyTorch's fused kernels: quadratic time, linear memory."""

    name = "exact"
    is_exact = True

    def compute(self, call: Call) -> Tensor:
        query, key, value, mask = call.query, call.key, call.value, call.padding.keys
        if call.extras.usage is not None:
            call.extras.usage.add_exact(*_count(call))
        past = key.shape[2] - query.shape[2]
        is_causal = call.is_causal and query.shape[2] > 1
        if call.extras.attn_mask is None and mask is None and self._beats_sdpa(call) and (past == 0 or not is_causal):
            return attend(query, key, value, scale=call.scale, is_causal=is_causal)[0]
        if call.extras.attn_mask is None and not is_causal:
            return _sdpa(call, query, key, value, None if mask is None else mask[:, None, None])
        if call.extras.attn_mask is None and mask is None and past == 0:
            return _sdpa(call, query, key, value, is_causal=True)
        if call.extras.attn_mask is not None or call.extras.dropout_p or query.shape[2] <= 64:
            return _sdpa(call, query, key, value, _dense_mask(call))
        if query.is_cuda and past == 0 and mask is not None and call.padding.queries is mask:
            # With the padding moved behind the real tokens, the fastest kernels apply.
            order = real_first(mask)
            out = _sdpa(call, *(take_tokens(x, order) for x in (query, key, value)), is_causal=True)
            return take_tokens(out, order.argsort(1))
        bias = mask_to_bias(mask, query.dtype)
        parts = [
            attend(
                query,
                key[:, :, part],
                value[:, :, part],
                None if bias is None else bias[:, :, part],
                scale=call.scale,
                is_causal=part.start == past,
            )
            for part in (slice(past, None), slice(0, past))[: 2 if past else 1]
        ]
        return merge(*parts)[0] if past else parts[0][0]

    def _beats_sdpa(self, call: Call) -> bool:
        return False


class FastestExact(Exact):
    """For a method's exact stretches. `Exact` itself stays on SDPA, the reference that everything is measured by."""

    def _beats_sdpa(self, call: Call) -> bool:
        return onednn.wins(call.query, call.key) and not needs_grad(call.query, call.key, call.value)


def _count(call: Call) -> tuple[int, int]:
    """How many queries are wanted, and how many keys they see in all."""
    batch, heads, queries, _ = call.query.shape
    real = (
        torch.ones(batch, call.key.shape[2], dtype=torch.bool) if call.padding.keys is None else call.padding.keys.cpu()
    )
    seen = real.cumsum(1)[:, -queries:] if call.is_causal else real.sum(1, keepdim=True).expand(batch, queries)
    seen = seen if call.padding.queries is None else seen[call.padding.queries.cpu()]
    return heads * seen.numel(), heads * int(seen.sum())


def _dense_mask(call: Call) -> Tensor:
    queries, keys = call.query.shape[2], call.key.shape[2]
    allowed = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=call.query.device)
    if call.is_causal:
        allowed = allowed.tril(keys - queries)
    if call.padding.keys is not None:
        allowed = allowed & call.padding.keys[:, None, None]
    if call.extras.attn_mask is None:
        return allowed
    if call.extras.attn_mask.dtype == torch.bool:
        return allowed & call.extras.attn_mask
    return torch.where(allowed, call.extras.attn_mask.to(call.query.dtype), -math.inf)


def _sdpa(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, is_causal: bool = False
) -> Tensor:
    # SDPA falls back to an L × L matrix on unequal widths, strided rows and, on a GPU, most grouped heads.
    width, group = value.shape[-1], query.shape[1] // key.shape[1]
    widest = max(width, key.shape[-1])
    widest += -widest % 8 if query.is_cuda else 0
    query, key, value = (
        x if x.shape[-1] == widest else F.pad(x, (0, widest - x.shape[-1])) for x in (query, key, value)
    )
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    if group > 1 and query.is_cuda and (mask is not None or query.element_size() > 2):
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    out = F.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        call.extras.dropout_p,
        is_causal,
        scale=call.scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )
    if mask is not None and mask.dtype == torch.bool and query.is_cuda:
        out = torch.where(mask.any(-1, keepdim=True), out, 0)  # cuDNN does not zero a row that sees no key
    return out if width == widest else out[..., :width]
