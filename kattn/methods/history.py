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
        stops = own = None
        if self.stops is None or self.own is None:
            rows = slice(*(max(edge - keys + self.query.shape[1], 0) for edge in (start, stop)))
        else:
            first, last = torch.searchsorted(self.stops, torch.tensor([start, stop]), right=True).tolist()
            rows = slice(first if start else 0, last)
            stops, own = (
                self.stops[rows] - start,
                self.own[:, slice(*(max(edge - keys + self.own.shape[1], 0) for edge in (start, stop)))],
            )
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
    query, key, value = call.query, call.key, call.value
    kind, masks = table_type(query, key, value), call.padding
    out = new_output(query, value.shape[3])
    for b in range(len(query)):
        step = Step(query[b], key[b], value[b], out[b], call.scale, call.extras.usage)
        if masks.keys is not None and not masks.keys[b].all():
            step = _unpadded(step, masks.keys[b].cpu())
        if b == len(rows):
            rows.append(new_row(kind, step))
        elif type(rows[b].recent) is not kind:
            earlier, rows[b] = rows[b].read(), new_row(kind, step)
            rows[b].attend(Step(step.query[:, :0], earlier[0], earlier[1], step.out[:, :0], step.scale, None))
        if rows[b].length == 0 and step.stops is not None:
            step = _without_blind(step)
        rows[b].attend(step)
    return out


def _unpadded(step: Step, real: Tensor) -> Step:
    queries, places = step.query.shape[1], real.nonzero()[:, 0].to(step.key.device)
    key, value = (x.index_select(1, places) for x in (step.key, step.value))
    own = step.query.index_select(1, real[-queries:].nonzero()[:, 0].to(places.device))
    return step._replace(key=key, value=value, stops=real.cumsum(0)[-queries:], own=own)


def _without_blind(step: Step) -> Step:
    """Queries before a row's first real key give zeros."""
    assert step.stops is not None
    blind = int((step.stops == 0).sum())
    step.out[:, :blind] = 0
    step = step._replace(query=step.query[:, blind:], out=step.out[:, blind:], stops=step.stops[blind:])
    return step._replace(stops=None, own=None) if step.own_queries.shape[1] == step.query.shape[1] else step
