"""`banded`, with FAVOR+ scans for the keys beyond the band, under one normaliser and as one step of autograd.

Merging them by autograd costs as much in temporaries as the kernels do in arithmetic. Here each part's backward pass
is given the merged output and log-sum-exp, and so finds its own share of the gradient.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kattn import backends
from kattn.ops.banded import banded_backward, banded_forward
from kattn.ops.scan import no_past, scan_backward, scan_forward

Band = tuple[Tensor, Tensor, int, int]
"""The start, stop, width and first of `banded`."""


class Sweep(NamedTuple):
    """A scan in which the nth of `queries` sees up to the nth of as many `keys`, or if `is_reversed`, from it on."""

    queries: slice
    keys: slice
    mask: Tensor  # [B, Lk]: the keys that it takes in
    is_reversed: bool

    def turned(self, x: Tensor) -> Tensor:
        return x.flip(2) if self.is_reversed else x

    def of_queries(self, x: Tensor) -> Tensor:
        return self.turned(x[:, :, self.queries])

    def inputs(self, query: Tensor, key: Tensor, value: Tensor, projections: Tensor) -> Any:
        bias = torch.where(self.mask, 0.0, -math.inf).to(key.dtype)[:, None]
        key, value, bias = (self.turned(x[:, :, self.keys]) for x in (key, value, bias))
        return self.of_queries(query), key, value, projections, bias, *no_past(value, projections)


def band_and_beyond(
    query: Tensor, key: Tensor, value: Tensor, projections: Tensor, band: Band, sweeps: Sequence[Sweep], *, scale: float
) -> Tensor:
    """For tokens in fp32 or wider, and constant `projections` [F, D]."""
    return _BandAndBeyond.apply(query, key, value, projections, band, sweeps, scale, backends.current())


class _BandAndBeyond(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, projections: Tensor, *options: Any) -> Tensor:
        (start, stop, width, first), sweeps, scale, backend = ctx.options = options
        near, near_lse = banded_forward(query, key, value, None, start, stop, width, first, scale, backend)
        out, lse = near.clone() if any(ctx.needs_input_grad) else near, near_lse.clone()
        # Each query's own factor, which the scans leave out.
        own = torch.linalg.vector_norm(query, dim=-1).square() * (-scale / 2) - math.log(len(projections))
        for sweep in sweeps:
            arguments = (*sweep.inputs(query, key, value, projections), scale, backend)
            far, far_lse = map(sweep.turned, scan_forward(*arguments))
            held, far_lse = lse[:, :, sweep.queries], far_lse + own[:, :, sweep.queries]
            out[:, :, sweep.queries].lerp_(far, (far_lse - held).nan_to_num_(-math.inf).sigmoid_()[..., None])
            held.copy_(torch.logaddexp(held, far_lse))
        ctx.save_for_backward(query, key, value, projections, out, lse, own, near, near_lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, projections, out, lse, own, near, near_lse = ctx.saved_tensors
        (start, stop, width, first), sweeps, scale, backend = ctx.options
        zeros = torch.zeros_like(lse)
        grads = banded_backward(
            query, key, value, None, start, stop, out, lse, grad, zeros, width, first, scale, backend
        )
        # The gradients of a query's logits sum to zero, so that of `own` is minus the band's.
        moved = (near - out).mul_(grad).sum(-1) * (near_lse - lse).exp_().nan_to_num_(0)
        grads[0].addcmul_(query, moved[..., None], value=scale)
        for sweep in sweeps:
            results = map(sweep.of_queries, (out, lse - own, grad, zeros))
            arguments: Any = (*sweep.inputs(query, key, value, projections), *results, False, scale, backend)
            for total, part, span in zip(grads, scan_backward(*arguments), (sweep.queries, sweep.keys, sweep.keys)):
                total[:, :, span].add_(sweep.turned(part))
        return *grads, None, None, None, None, None
