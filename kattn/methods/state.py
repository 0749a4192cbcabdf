"""What a causal Performer remembers."""

import dataclasses
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.ops.attend import Partial, merge


@dataclass
class CausalState:
    """Everything a causal Performer has seen, in bounded size. `kattn.attention` updates it in place.

    Its tensors are replaced and never written to, so `copy.copy` takes a snapshot.
    """

    summary: Partial | None = None  # of the keys that have left the window
    rounding: Tensor | None = None  # what the summary's log weights are short of
    keys: Tensor | None = None  # the first few and the window, right-aligned
    values: Tensor | None = None
    mask: Tensor | None = None
    tokens: Tensor | None = None  # [B, 1]: how many real ones it has seen
    length: int = 0  # how many positions, padding included
    tail: Tensor | None = None  # the latest values, for a layer's convolution

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*(self.summary or ()), *self._tensors().values()))

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order, as beam search asks."""
        if self.summary is not None:
            means, weights = (x[rows.to(x.device)] for x in self.summary)
            self.summary = means, weights
        for name, x in self._tensors().items():
            setattr(self, name, x[rows.to(x.device)])

    def absorb(self, more: Partial) -> None:
        """Merge into the summary. A plain merge would round away one token in a million, and so forget the old."""
        if self.summary is None or self.rounding is None:
            self.summary = more if self.summary is None else merge(self.summary, more)
            self.rounding = torch.zeros_like(more[1])
            return
        (means, weights), rounding = self.summary, self.rounding
        floor = torch.finfo(weights.dtype).min / 2
        gap = more[1].clamp(min=floor) - weights.clamp(min=floor) - rounding
        is_new = gap > 0
        base = torch.where(is_new, more[1], weights)
        rise = torch.where(is_new, F.softplus(-gap), F.softplus(gap) + rounding)
        self.summary = torch.lerp(means, more[0], gap.sigmoid()[..., None]), base + rise
        self.rounding = (rise - (self.summary[1] - base)).detach().nan_to_num(0)

    def _tensors(self) -> dict[str, Tensor]:
        found = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: x for name, x in found.items() if isinstance(x, Tensor)}
