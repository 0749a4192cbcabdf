"""A layer of transformers' cache whose keys and values a `CausalState` holds in kattn's own form.

It is the same object as the ordinary layer, under another class. Whatever asks for its tensors, to read or to edit
them, turns it back into that layer, so the state can never be stale.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, StaticLayer

from kattn.methods.state import CausalState
from kattn.models.cache import cropped_length


def _released(name: str) -> Any:
    return property(lambda self: getattr(self.release(), name), lambda self, x: setattr(self.release(), name, x))


class Held(CacheLayerMixin):
    state: CausalState
    length: int
    like: Tensor  # an empty tensor of the keys' dtype
    padded: list[tuple[Tensor, ...]]  # each row's keys and values at padded positions, which a later mask may show
    pending: tuple[Tensor, Tensor] | None  # what `update` got, until attention takes it
    is_expected: bool  # whether a converted layer has announced the next `update`

    keys, values = _released("keys"), _released("values")

    def update(self, key: Tensor, value: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        is_expected, self.is_expected = self.is_expected, False
        if not is_expected or self.pending is not None or key.dtype != self.like.dtype or not self._fits(key.shape[2]):
            return self.release().update(key, value, *args, **options)
        self.pending = key, value
        self._resize(self.length + key.shape[2])
        return key, value

    def take_pending(self, mask: Tensor | None) -> None:
        """Attention is about to add them to the state, which drops those outside `mask`."""
        pending, self.pending = self.pending, None
        if pending is not None and mask is not None and not mask.all():
            self.padded = [
                tuple(torch.cat([old, x[b][:, ~mask[b]]], 1) for old, x in zip(row, pending))
                for b, row in enumerate(self.padded)
            ]

    def release(self) -> Any:
        """Become the ordinary layer again, and return it."""
        state, tensors = self.state, []
        rows = [row.read() for row in state.rows]
        for n, first in enumerate(self.padded[0]):
            x = self.like.new_zeros(len(self.padded), len(first), self._room(), first.shape[2])
            for b, row in enumerate(rows):
                if state.mask is None:
                    x[b, :, : state.length] = row[n]
                else:
                    x[b, :, : state.length][:, state.mask[b]] = row[n].to(x.dtype)
                    x[b, :, : state.length][:, ~state.mask[b]] = self.padded[b][n]
            if self.pending is not None:
                x[:, :, state.length : self.length] = self.pending[n]
            tensors.append(x)
        for name in Held.__annotations__:
            delattr(self, name)
        self.__class__ = type(self).__bases__[1]
        self.keys, self.values = tensors
        return self

    def crop(self, tokens_to_remove: int) -> None:
        if self.pending is not None:
            self.release().crop(tokens_to_remove)
            return
        self._resize(cropped_length(self.length, int(tokens_to_remove)))
        self.state.crop(self.length)
        counts = [self.length - row.length for row in self.state.rows]
        self.padded = [tuple(x[:, :count] for x in row) for row, count in zip(self.padded, counts)]

    def batch_select_indices(self, indices: Any) -> None:
        rows = torch.arange(len(self.padded))[indices]
        self.state.select(rows)
        self.padded = [self.padded[b] for b in rows.tolist()]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.padded)).repeat_interleave(repeats))

    def reset(self) -> None:
        self.release().reset()

    def _fits(self, count: int) -> bool:
        return True

    def _room(self) -> int:
        return self.length

    def _resize(self, length: int) -> None:
        self.length = length


class HeldDynamicLayer(Held, DynamicLayer):
    def get_seq_length(self) -> int:
        return self.length


class HeldStaticLayer(Held, StaticLayer):
    def _fits(self, count: int) -> bool:
        return self.length + count <= self.max_cache_len

    def _room(self) -> int:
        return self.max_cache_len

    def _resize(self, length: int) -> None:
        self.length = length
        self.cumulative_length.fill_(length)


HELD_CLASSES = {DynamicLayer: HeldDynamicLayer, StaticLayer: HeldStaticLayer}


def hold(layer: Any) -> Held:
    """Turn an ordinary layer into one whose tokens are all pending, for a new state."""
    length = int(layer.get_seq_length())
    pending = tuple(vars(layer).pop(name)[:, :, :length] for name in ("keys", "values"))
    layer.__class__ = HELD_CLASSES[type(layer)]
    layer.state, layer.length, layer.pending, layer.is_expected = CausalState(), length, pending, False
    layer.like = pending[0].new_empty(0)
    layer.padded = [tuple(x.new_empty(x.shape[1], 0, x.shape[3]) for x in pending)] * len(pending[0])
    return layer
