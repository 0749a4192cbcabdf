"""Nyströmformer: softmax attention through segment-mean landmarks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.kernels.segments import segment_means
from kattn.kernels.solves import iterative_pinv
from kattn.methods.base import Call, Method
from kattn.ops.attend import attend
from kattn.ops.masks import mask_to_bias, real_first, take_tokens
from kattn.ops.runtime import can_branch, in_slabs, needs_grad, wide, widen


@dataclass(frozen=True)
class Nystrom(Method):
    """Xiong et al. 2021, "Nyströmformer": softmax(Q K̃ᵀ) softmax(Q̃ K̃ᵀ)⁺ softmax(Q̃ Kᵀ) V.

    Q̃ and K̃ are means of `landmarks` runs of real tokens; the pseudo-inverse takes `iterations` steps. A row with no
    more keys, or no more queries, than landmarks is exact.
    Guards: the values are centred, so that weights sum to one, and the output is clamped to their range.
    """

    landmarks: int = 64
    iterations: int = 6

    name = "nystrom"
    needs_training = True

    def __post_init__(self) -> None:
        self._require_integer("landmarks", 1)
        self._require_integer("iterations", 1)

    def refusal(self, *, is_causal: bool) -> str | None:
        if is_causal:
            return "Nystrom cannot be causal, as its landmarks mix in later tokens; use Refined, Performer or Exact"
        return None

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        return "Nystrom pools queries, which would leak across a decoder's positions" if independent_queries else None

    def runs_exact(self, queries: int, keys: int, *, is_causal: bool, device: torch.device) -> bool:
        return min(queries, keys) <= self.landmarks

    def compute(self, call: Call) -> Tensor:
        query, key, value, mask, count = call.query, call.key, call.value, call.key_mask, self.landmarks
        group = query.shape[1] // key.shape[1]

        def by_query_head(x: Tensor) -> Tensor:
            return x if group == 1 else x.repeat_interleave(group, 1)

        query_marks = segment_means(query, call.pooled_mask, count)
        key_marks = by_query_head(segment_means(key, mask, count))
        bias = mask_to_bias(mask, key.dtype)
        summary, _ = attend(query_marks, key, value, bias, scale=call.scale, backend=call.backend)

        logits = query_marks @ key_marks.mT * call.scale
        mean = by_query_head(_mean(value, mask))
        # A row with too few tokens for its landmarks is replaced below, so nothing here needs a mask.
        weights = mean + iterative_pinv(logits.softmax(-1), self.iterations) @ (summary - mean)
        marks_bias = None
        if mask is not None:
            # With no more keys than landmarks, the landmarks are the keys: give them their own values.
            real = mask.sum(1, keepdim=True)
            marks_bias = mask_to_bias(torch.arange(count, device=key.device) < real, key.dtype)
            if not can_branch(real) or real.min() <= count:
                own = by_query_head(widen(take_tokens(value, real_first(mask)[:, :count])))
                weights = torch.where(real[:, :, None, None] <= count, own, weights)
        out, _ = attend(query, key_marks, weights, marks_bias, scale=call.scale, backend=call.backend)

        if call.pooled_mask is not None and call.pooled_mask is not mask:
            # With no more queries than landmarks, the summary is their exact output.
            ranks = call.pooled_mask.cumsum(1)
            few = call.pooled_mask & (ranks[:, -1:] <= count)
            if not can_branch(few) or few.any():
                own = take_tokens(summary, (ranks - 1).clamp(0, count - 1))
                out = torch.where(few[:, None, :, None], own.to(out.dtype), out)
        return _clamp_to_values(out, value, bias)


def _mean(value: Tensor, mask: Tensor | None) -> Tensor:
    return value.mean(2, keepdim=True, dtype=wide(value.dtype)) if mask is None else segment_means(value, mask, 1)


def _value_range(value: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if bias is None:
        return value.amin(2, keepdim=True), value.amax(2, keepdim=True)
    low, high = (value - bias).amin(2, keepdim=True), (value + bias).amax(2, keepdim=True)
    return low.masked_fill(low == math.inf, 0), high.masked_fill(high == -math.inf, 0)


def _clamp_to_values(out: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    def limits() -> tuple[Tensor, ...]:
        if bias is None:
            low, high = _value_range(value)
        else:
            low, high = in_slabs(_value_range, value, bias.to(value.dtype).expand(value.shape[:3])[..., None])
        return low[:, :, None], high[:, :, None]

    grouped = out.unflatten(1, (value.shape[1], -1))
    if not needs_grad(out):
        grouped.clamp_(*limits())
        return out
    if can_branch(out):
        with torch.no_grad():
            low, high = limits()
            if ((grouped.amin(3, keepdim=True) >= low) & (grouped.amax(3, keepdim=True) <= high)).all():
                return out  # the usual case, and the clamp's backward pass would cost as much as all the rest
    return grouped.clamp(*limits()).flatten(1, 2)
