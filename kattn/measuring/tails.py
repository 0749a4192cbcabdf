"""The error of the worst queries, which a mean hides."""

import torch
from torch import Tensor

from kattn.runtime import widen

ONE_IN = 10_000
_KEPT = 2**17  # of the largest errors; past 1.3 billion queries the tail is therefore an upper bound


def query_errors(out: Tensor, reference: Tensor, mask: Tensor | None) -> Tensor:
    """Each real query's error in each head, over the larger of its own exact output and the head's RMS output."""
    wrong = torch.linalg.vector_norm(widen(out) - widen(reference), dim=-1)
    sizes = torch.linalg.vector_norm(widen(reference), dim=-1)
    real = torch.ones_like(sizes, dtype=torch.bool) if mask is None else mask[:, None].expand_as(sizes)
    typical = (torch.where(real, sizes.square(), 0).sum(2, keepdim=True) / real.sum(2, keepdim=True)).sqrt()
    return (wrong / torch.maximum(sizes, typical).clamp(min=1e-15))[real]


class Tail:
    """The value that all but one in `ONE_IN` of the errors added stay within. NaN counts as the largest."""

    def __init__(self) -> None:
        self.largest, self.count = torch.empty(0), 0

    def add(self, errors: Tensor) -> None:
        self.count += len(errors)
        joined = torch.cat([self.largest, errors.float().cpu()])
        self.largest = joined.topk(_KEPT, sorted=False).values if len(joined) > _KEPT else joined

    @property
    def value(self) -> float:
        return float(self.largest.topk(min(self.count // ONE_IN + 1, _KEPT)).values[-1]) if self.count else 0.0
