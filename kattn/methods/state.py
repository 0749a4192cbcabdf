"""What a causal method remembers from call to call."""

import copy
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.ops.attend import Partial, merge
from kattn.ops.masks import true_mask

REWIND = 32  # positions by which a window can be cropped; assisted decoding drafts 20 at a time


@dataclass
class CausalState:
    """Everything that causal attention has seen. `kattn.attention` updates it in place; `copy.copy` takes a snapshot.

    A `Performer`'s has a bounded size, and so has a `Window`'s, in `ring`. `Exact` and `Refined` keep every key: at
    first in `keys`, and then in `rows`. A `Hybrid` has a state for each of its two methods, in `parts`.
    """

    summary: Partial | None = None  # of the keys that have left the window
    rounding: Tensor | None = None  # what the summary's log weights are short of
    keys: Tensor | None = None  # the first few and the window, right-aligned
    values: Tensor | None = None
    mask: Tensor | None = None
    tokens: Tensor | None = None  # [B, 1]: how many real ones it has seen
    length: int = 0  # how many positions, padding included
    tail: Tensor | None = None  # the latest values, for a layer's convolution
    rows: list[Any] = field(default_factory=list)  # a `Row` for each row of the batch
    ring: tuple[Tensor, ...] = ()  # written in place
    floor: int = 0  # the least length that it can be cropped to
    parts: list["CausalState"] = field(default_factory=list)
    method: Any = None  # that started it
    shape: tuple[int, ...] = ()  # query heads, key heads, and both widths

    def __copy__(self) -> "CausalState":
        rows, parts = ([copy.copy(x) for x in items] for items in (self.rows, self.parts))
        return dataclasses.replace(self, rows=rows, parts=parts, ring=tuple(x.clone() for x in self.ring))

    @property
    def nbytes(self) -> int:
        held = (*(self.summary or ()), *self._tensors().values(), *self.rows, *self.ring, *self.parts)
        return sum(x.nbytes for x in held)

    def check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Refuse tokens of another shape than the earlier ones."""
        batch, heads, _, dim = key.shape
        shape = query.shape[1], heads, dim, value.shape[3]
        if self.tokens is not None and (self.tokens.shape[0], self.shape) != (batch, shape):
            raise ValueError(
                f"state has {len(self.tokens)} rows of heads and widths {self.shape}, not {batch} of {shape}"
            )
        self.shape = shape

    def note(self, key: Tensor, mask: Tensor | None) -> None:
        """`count`, and keep in `mask` which of all the positions are padding, as `crop` must know."""
        if mask is not None or self.mask is not None:
            earlier = key.new_ones(len(key), self.length, dtype=torch.bool) if self.mask is None else self.mask
            self.mask = torch.cat([earlier, true_mask(mask, key)], 1)
        self.count(key, mask)

    def count(self, key: Tensor, mask: Tensor | None) -> None:
        """Note that these keys have been seen."""
        seen = key.shape[2] if mask is None else mask.sum(1, keepdim=True)
        self.tokens = seen + (key.new_zeros(len(key), 1, dtype=torch.long) if self.tokens is None else self.tokens)
        self.length += key.shape[2]

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order, as beam search asks."""
        if self.summary is not None:
            means, weights = (x[rows.to(x.device)] for x in self.summary)
            self.summary = means, weights
        for name, x in self._tensors().items():
            setattr(self, name, x[rows.to(x.device)])
        self.ring = tuple(x[rows.to(x.device)].contiguous() for x in self.ring)
        for part in self.parts:
            part.select(rows)
        if self.rows:
            order = rows.tolist()
            self.rows = [copy.copy(self.rows[b]) if b in order[:n] else self.rows[b] for n, b in enumerate(order)]

    def crop(self, length: int) -> None:
        """Forget all but the first `length` positions."""
        if self.tail is not None or (self.method is not None and not self.method.rewinds):
            raise ValueError(
                f"the state of {self.method}, or of a convolution, cannot be rewound, as assisted decoding and "
                "cache.crop need; generate without an assistant, or convert with Refined"
            )
        if self.tokens is None or length >= self.length:
            return
        if length < (floor := max(state.floor for state in (self, *self.parts))):
            raise ValueError(
                f"a window can be rewound by {REWIND} tokens, here to {floor:,} and not to {length:,}; in assisted "
                "decoding, draft fewer at a time"
            )
        for part in self.parts:
            part.crop(length)
        self.length, self.mask = length, None if self.mask is None else self.mask[:, :length]
        self.tokens = torch.full_like(self.tokens, length) if self.mask is None else self.mask.sum(1, keepdim=True)
        if self.keys is not None and self.values is not None:
            self.keys, self.values = self.keys[:, :, :length], self.values[:, :, :length]
        for row, count in zip(self.rows, self.tokens[:, 0].tolist()):
            row.crop(count)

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
        found = vars(self)
        return {name: x for name, x in found.items() if isinstance(x, Tensor)}
