"""`banded`, in fp32."""

import torch
from torch import Tensor

from kattn.backends.numba.attend import backward_in_ranges, forward_thin
from kattn.backends.numba.gradients import Pattern


def _limits(start: Tensor, stop: Tensor, key: Tensor) -> Tensor:
    limits = torch.stack(torch.broadcast_tensors(start, stop), 1).clamp_(0, key.shape[2]).int()
    return limits[:, None].expand(*key.shape[:2], -1, -1).contiguous()


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    start: Tensor,
    stop: Tensor,
    width: int,
    first: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    return forward_thin(query, key, value, bias, scale, _limits(start, stop, key), first)


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    start: Tensor,
    stop: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor,
    width: int,
    first: int,
    scale: float,
) -> list[Tensor]:
    queries = (query, out, lse, grad_out, grad_lse)
    return backward_in_ranges(queries, (key, value, bias), scale, Pattern(first=first), _limits(start, stop, key))[:3]
