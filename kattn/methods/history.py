"""Causal rows that keep their keys in tables, a row at a time and without its padding.

One pass, a prompt in pieces and decoding are all the same step: `Row.attend`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from kattn.backends.index import Routing, Table
from kattn.methods.base import Call, Usage
from kattn.methods.state import CausalState
from kattn.ops.clusters import attend_clusters, table_type
from kattn.ops.masks import true_mask
from kattn.runtime import eager, new_output


class Step(NamedTuple):
    """A row's new tokens."""

    query: Tensor  # [H, Lq, D]
    key: Tensor  # [N, L, D], all real
    value: Tensor
    out: Tensor  # [H, Lq, Dv], to fill
    scale: float
    usage: Usage | None
    # With padding: how many of the new keys each query sees, and the query of each of the last keys.
    stops: Tensor | None = None
    own: Tensor | None = None

    @property
    def own_queries(self) -> Tensor:
        return self.query if self.own is None else self.own

    def between(self, start: int, stop: int) -> "Step":
        """The keys from `start` to `stop`, and the queries whose last key is among them."""
        keys = self.key.shape[1]
        if start == 0 and stop >= keys:
            return self

        def of_last(queries: Tensor) -> slice:
            return slice(*(max(edge - keys + queries.shape[1], 0) for edge in (start, stop)))

        rows, stops, own = of_last(self.query), None, None
        if self.stops is not None and self.own is not None:
            first, last = torch.searchsorted(self.stops, torch.tensor([start, stop]), right=True).tolist()
            rows = slice(first if start else 0, last)
            stops, own = self.stops[rows] - start, self.own[:, of_last(self.own)]
        tokens = self.query[:, rows], self.key[:, start:stop], self.value[:, start:stop], self.out[:, rows]
        return Step(*tokens, self.scale, self.usage, stops, own)


class Row:
    """Exact attention to every key so far. The table grows in place, and each key is read once for its heads."""

    def __init__(self, table: Table) -> None:
        self.recent = table

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), recent=self.recent.copy())
        return other

    @property
    def length(self) -> int:
        return self.recent.length

    @property
    def nbytes(self) -> int:
        return self.recent.nbytes

    def read(self) -> tuple[Tensor, Tensor]:
        return self.recent.read()

    def crop(self, length: int) -> None:
        self.recent.truncate(length)

    def attend(self, step: Step) -> None:
        self._attend(step, None, None)

    def _attend(self, step: Step, far: Any, routing: Routing | None) -> None:
        stops = None if step.stops is None else step.stops + self.recent.length
        self.recent.append(step.key, step.value)
        if step.query.shape[1] == 0:
            return
        counts = attend_clusters(step.query, self.recent, far, routing, step.out, scale=step.scale, stops=stops)
        if step.usage is not None:
            seen = torch.arange(1 - counts.shape[1], 1) + self.recent.length if stops is None else stops
            step.usage.add(counts, int(seen.sum()) * len(counts), far)


def after_held(call: Call, state: CausalState) -> Call:
    """The call with the keys that the state holds as plain tensors before its own."""
    if state.keys is None or state.values is None:
        return call
    mask = None
    if state.mask is not None or call.padding.keys is not None:
        mask = torch.cat([true_mask(state.mask, state.keys), true_mask(call.padding.keys, call.key)], 1)
    key, value = torch.cat([state.keys, call.key], 2), torch.cat([state.values, call.value], 2)
    return call.on(call.query, key, value, call.padding._replace(keys=mask))


@eager
def by_causal_row(call: Call, rows: list[Any], new_row: Callable[[Any, Step], Row]) -> Tensor:
    """Continue `rows`, or if it is empty, fill it. `new_row` gets the kind of table, and the row's first step."""
    query, key, value, (real, wanted, _) = call.query, call.key, call.value, call.padding
    kind, out = table_type(query, key, value), new_output(query, value.shape[3])
    if wanted is not None and wanted is not real:  # or they would shape the clusters
        query = torch.where(wanted[:, None, :, None], query, 0)
    for b in range(query.shape[0]):
        step, places = Step(query[b], key[b], value[b], out[b], call.scale, call.extras.usage), None
        if real is not None and not real[b].all():
            is_new = b == len(rows) or rows[b].length == 0
            step, places = _unpadded(step, real[b].cpu(), None if wanted is None else wanted[b].cpu(), is_new)
        if b == len(rows):
            rows.append(new_row(kind, step))
        elif type(rows[b].recent) is not kind:  # gradients were turned on or off, or another backend chosen
            earlier, rows[b] = rows[b].read(), new_row(kind, step)
            rows[b].attend(Step(step.query[:, :0], earlier[0], earlier[1], step.out[:, :0], step.scale, None))
        rows[b].attend(step)
        if places is not None:
            out[b] = 0
            out[b, :, places] = step.out
    return out


def _unpadded(step: Step, real: Tensor, wanted: Tensor | None, is_new: bool) -> tuple[Step, Tensor]:
    """The real keys, and the queries that are worth attending with; and the places of those."""
    count, device = step.query.shape[1], step.key.device
    stops, has_key = real.cumsum(0)[-count:], real[-count:]
    strays = ~has_key & (stops > 0 if is_new else True) & (True if wanted is None else wanted)
    keys, places = (mask.nonzero()[:, 0] for mask in (real, has_key | strays))
    key, value, query = step.key[:, keys.to(device)], step.value[:, keys.to(device)], step.query[:, places.to(device)]
    step = Step(query, key, value, new_output(query[None], value.shape[2])[0], step.scale, step.usage)
    if strays.any():
        step = step._replace(stops=stops[places], own=query[:, has_key[places].to(device)])
    return step, places.to(device)
