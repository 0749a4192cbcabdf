"""Nyströmformer: softmax attention through segment-mean landmarks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.kernels.segments import Segments
from kattn.kernels.solves import iterative_pinv
from kattn.methods.base import Call, Method
from kattn.ops.attend import attend
from kattn.ops.masks import mask_to_bias, take_tokens
from kattn.ops.runtime import can_branch, in_slabs, needs_grad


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

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        return min(query.shape[2], key.shape[2]) <= self.landmarks

    def compute(self, call: Call) -> Tensor:
        call = call.widened()
        mask, count, group = call.key_mask, self.landmarks, call.query.shape[1] // call.key.shape[1]

        def by_query_head(x: Tensor) -> Tensor:
            return x if group == 1 else x.repeat_interleave(group, 1)

        segments = Segments(call.key, mask, count)
        alike = call.pooled_mask is mask and call.query.shape[2] == call.key.shape[2]
        query, query_marks = (segments if alike else Segments(call.query, call.pooled_mask, count)).tap(call.query)
        (key, key_marks), (value, value_marks) = segments.tap(call.key), segments.tap(call.value)
        key_marks, value_marks = by_query_head(key_marks), by_query_head(value_marks)
        bias = mask_to_bias(mask, key.dtype)
        summary, _ = attend(query_marks, key, value, bias, scale=call.scale, backend=call.backend)

        # A row with too few tokens for its landmarks is replaced below, so the solve needs no mask.
        real = segments.sizes.sum(2, keepdim=True)
        mean = (value_marks * (segments.sizes / real.clamp(min=1))).sum(2, keepdim=True)
        kernel = (query_marks @ key_marks.mT * call.scale).softmax(-1)
        weights, marks_bias = mean + iterative_pinv(kernel, self.iterations) @ (summary - mean), None
        if mask is not None and (not can_branch(real) or real.min() <= count):
            # With no more keys than landmarks, the landmarks are the keys, and get their own values.
            weights = torch.where(real <= count, value_marks, weights)
            marks_bias = mask_to_bias(segments.sizes[:, 0, :, 0] > 0, key.dtype)
        out, _ = attend(query, key_marks, weights, marks_bias, scale=call.scale, backend=call.backend)

        if call.pooled_mask is not None and call.pooled_mask is not mask:
            # With no more queries than landmarks, the summary is their exact output.
            ranks = call.pooled_mask.cumsum(1)
            few = call.pooled_mask & (ranks[:, -1:] <= count)
            if not can_branch(few) or few.any():
                own = take_tokens(summary, (ranks - 1).clamp(0, count - 1))
                out = torch.where(few[:, None, :, None], own.to(out.dtype), out)
        return _clamp_to_values(out, value, bias)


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
    if not torch.compiler.is_compiling():
        with torch.no_grad():
            low, high = limits()
            if ((grouped.amin(3, keepdim=True) >= low) & (grouped.amax(3, keepdim=True) <= high)).all():
                return out  # the usual case, and the clamp's backward pass would cost as much as all the rest
    return grouped.clamp(*limits()).flatten(1, 2)
