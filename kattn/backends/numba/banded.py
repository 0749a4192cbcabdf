"""`banded`, in fp32."""

import torch
from torch import Tensor

from kattn.backends.numba.attend import Reach, backward_in_reach, forward_in_reach


def _reach(start: Tensor, stop: Tensor, key: Tensor, first: int) -> Reach:
    limits = torch.stack(torch.broadcast_tensors(start, stop), 1).clamp_(0, key.shape[2]).int()
    return Reach(first=first, limits=limits[:, None].expand(*key.shape[:2], -1, -1).contiguous())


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
    return forward_in_reach(query, key, value, bias, scale, _reach(start, stop, key, first))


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
    return backward_in_reach(queries, key, value, bias, scale, _reach(start, stop, key, first))[:3]
