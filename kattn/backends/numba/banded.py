"""`banded`, in fp32."""

from torch import Tensor

from kattn.backends.numba.attend import Reach, backward_by_rows, forward_by_rows
from kattn.backends.numba.gradients import Pattern


def _reach(start: Tensor, stop: Tensor, key: Tensor, first: int) -> tuple[Reach, bool]:
    start, stop = (x.clamp(0, key.shape[2]).int().contiguous() for x in (start, stop))
    is_shared = all(x.equal(x[:1].expand_as(x)) for x in (start, stop))
    return lambda b: Pattern(starts=start[b].data_ptr(), stops=stop[b].data_ptr(), first=first), is_shared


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
    return forward_by_rows(query, key, value, bias, scale, *_reach(start, stop, key, first))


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
    return backward_by_rows(queries, key, value, bias, scale, *_reach(start, stop, key, first))[:3]
