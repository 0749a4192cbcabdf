"""Attention within hashed buckets, for heads [N, L, D]. No shape depends on the data."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kattn.ops.attend import Partial, weigh
from kattn.ops.groups import group_sums
from kattn.runtime import group_rows


class Round(NamedTuple):
    """One hashing. With the keys sorted by bucket and then position, each query sees a stretch of them."""

    order: Tensor  # [N, Lk]: the key at each place
    places: Tensor  # [N, Lk]: the place of each key
    low: Tensor  # [N, Lq]
    high: Tensor

    def shows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[N, G, a, b]: whether each of `queries` [N, G, a] sees each of `keys` [N, G, b]."""
        places = _pick(self.places, keys)[:, :, None]
        return (_pick(self.low, queries)[..., None] <= places) & (places < _pick(self.high, queries)[..., None])


def hash_round(query: Tensor, key: Tensor, real: Tensor, rotation: Tensor, before: int, after: int) -> Round:
    """A query sees, of its bucket's keys, the last `before` up to its own position and the next `after`."""
    length, signed = key.shape[1], torch.cat([rotation, -rotation]).T
    positions = torch.arange(length, device=key.device)
    buckets = torch.where(real, (key @ signed).argmax(2), signed.shape[1])  # padding has a bucket of its own
    codes, order = (buckets * length + positions).sort(1)
    first = (query @ signed).argmax(2) * length
    start, own, stop = (
        torch.searchsorted(codes, first + step) for step in (0, positions[length - query.shape[1] :] + 1, length)
    )
    return Round(order, order.argsort(1), torch.maximum(own - before, start), torch.minimum(own + after, stop))


def attend_round(query: Tensor, key: Tensor, value: Tensor, rounds: list[Round], size: int) -> Partial:
    """Over the keys that the last of `rounds` shows and no earlier one did. No stretch is longer than `size`.

    The sorted keys are cut into chunks of `size`, so a stretch lies in the chunk where it starts and the next.
    """
    now, length = rounds[-1], key.shape[1]
    chunks = now.low // size
    slots, queries = _seat(chunks, length // size + 1, size)
    places = _pick(chunks, queries[..., :1]) * size + torch.arange(2 * size, device=key.device)
    keys = _pick(now.order, places.clamp(max=length - 1))
    seen = now.shows(queries, keys) & (places < length)[:, :, None]
    for earlier in rounds[:-1]:
        seen = seen & ~earlier.shows(queries, keys)
    logits = _pick(query, queries) @ _pick(key, keys).mT
    out, lse = weigh(logits.masked_fill(~seen, -math.inf), _pick(value, keys))
    return group_rows(out.flatten(1, 2), slots), group_rows(lse.flatten(1, 2), slots)


def _seat(chunks: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """Seat queries in groups that share a chunk: each query's seat [N, Lq], and who has each seat [N, G, size].

    A spare seat holds query 0, and is never read.
    """
    numbers = torch.arange(chunks.shape[1], device=chunks.device).expand_as(chunks)
    spare = -group_sums(torch.ones_like(chunks), chunks, count) % size
    in_order, order = chunks.sort(dim=1, stable=True)
    slots = torch.empty_like(chunks).scatter(1, order, numbers + (spare.cumsum(1) - spare).gather(1, in_order))
    seats = chunks.new_zeros(len(chunks), (chunks.shape[1] // size + count) * size).scatter(1, slots, numbers)
    return slots, seats.unflatten(1, (-1, size))


def _pick(table: Tensor, labels: Tensor) -> Tensor:
    return group_rows(table, labels.flatten(1)).unflatten(1, labels.shape[1:])
