"""A causal row as Refined sees it: recent keys in their order, and older ones in an index."""

import bisect
import dataclasses
import functools
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kattn.approx.kmeans import sample
from kattn.backends.index import CLUSTER, Index, Routing, Table
from kattn.methods.history import Row, Step
from kattn.methods.refined import tuning
from kattn.methods.refined.indexing import extend, new_table
from kattn.methods.refined.probes import Trial, probe
from kattn.runtime import widen


class Past(Row):
    """An eighth of a chunk after a chunk's end, its keys are clustered for the queries just before that boundary.

    So every decision looks only at earlier tokens, and is taken at a position that no length and no cut moves.
    """

    def __init__(self, table: Table, method: Any, exact: int, group: int) -> None:
        super().__init__(table)
        self.method, self.exact = method, exact  # the first `exact` tokens are not even rounded
        self.chunk = -(-method.chunk // CLUSTER) * CLUSTER
        self.overlap = self.chunk // tuning.OVERLAP
        self.places = _places(self.chunk, -(-tuning.CAUSAL_SHAPERS // group))  # of the queries that are kept
        self.is_settled = False  # whether the table's precision is chosen
        self._forget()

    def _forget(self) -> None:
        self.index: Index | None = None
        self.orders: list[Tensor] = []
        self.trial: Trial | None = None
        self.routing: Routing | None = None
        self.queries: dict[int, Tensor] = {}  # by the position of the first, [H, n, D] each
        self.owns_index = False

    def __copy__(self) -> Self:
        self.owns_index = False  # shared, until one of the two has to extend it
        other = super().__copy__()
        other.orders, other.queries = list(self.orders), dict(self.queries)
        return other

    @property
    def far(self) -> int:
        return 0 if self.index is None else self.index.members.length

    @property
    def length(self) -> int:
        return self.far + self.recent.length

    @property
    def nbytes(self) -> int:
        index = () if (x := self.index) is None else (x.members, x.landmarks, x.risk, x.gauge, x.scouts)
        parts: list[Any] = [self.recent, *self.orders, *self.queries.values(), *index]
        return sum(part.nbytes for part in parts)

    def read(self) -> tuple[Tensor, Tensor]:
        if self.index is None:
            return self.recent.read()
        back = torch.cat(self.orders, 1).argsort(1)[..., None]
        pairs = zip(self.index.members.read(), self.recent.read())
        key, value = (torch.cat([torch.take_along_dim(far, back, 1), recent], 1) for far, recent in pairs)
        return key, value

    def crop(self, length: int) -> None:
        if length < self.far:
            key, value = self.read()
            self.recent = self.recent.empty()
            self.recent.append(key[:, :length], value[:, :length])
            self._forget()
        self.recent.truncate(length - self.far)
        self.queries = {at: x[:, : len(self._kept(at, length))] for at, x in self.queries.items() if at < length}

    def attend(self, step: Step) -> None:
        done, count = 0, step.key.shape[1]
        unasked = count - step.own_queries.shape[1]  # keys that come without their queries
        while True:
            position = self.length
            if position >= self.exact and unasked <= done < count:
                if not self.is_settled:
                    self._settle(step.own_queries[:, done - unasked] * step.scale)
                if (position - self.overlap) % self.chunk == 0:
                    self._advance(step, position + count - done)
            edge = position + self.chunk - (position - self.overlap) % self.chunk
            edge = min(edge, self.exact) if position < self.exact else edge
            stop = unasked if done < unasked else min(done + edge - position, count)
            part = step.between(done, stop)
            self._attend(part, self.index, self.routing)
            self._keep_queries(part)
            if stop == count:
                return
            done = stop

    def _settle(self, query: Tensor) -> None:
        key, value = self.recent.read()
        first = widen(query).reshape(len(key), -1, key.shape[2])
        self.recent = new_table(type(self.recent), first, key, value, self.method.tolerance)
        self.recent.append(key, value)
        self.is_settled = True

    def _kept(self, start: int, stop: int) -> list[int]:
        """The positions whose queries are kept, from `start` to `stop` or the next boundary."""
        base = start - (start - self.overlap) % self.chunk
        first, last = (bisect.bisect_left(self.places, edge - base) for edge in (start, stop))
        return [base + place for place in self.places[first:last]]

    def _keep_queries(self, step: Step) -> None:
        own = step.own_queries
        start = self.length - own.shape[1]
        if own.shape[1] and (kept := self._kept(start, self.length)):
            since = start - (start - self.overlap) % self.chunk
            self.queries = {at: x for at, x in self.queries.items() if at >= since}
            self.queries[kept[0]] = own[:, torch.from_numpy(np.array(kept) - start)]

    def _advance(self, step: Step, final: int) -> None:
        """At a boundary: try thresholds on the stretch that it ends, and cluster the whole chunks before it."""
        length, count = self.length, self.length - self.overlap - self.far
        kept = {at: x for at, x in self.queries.items() if at >= length - self.chunk}
        positions = [place for at, x in kept.items() for place in self._kept(at, length)[: x.shape[1]]]
        if count <= 0 or 4 * len(positions) < len(self.places):  # too few queries, as after another model's cache
            return
        queries, heads = torch.cat(list(kept.values()), 1), len(step.key)
        some = sample(len(positions), tuning.CAUSAL_PROBES, torch.device("cpu"), seed=length)
        stops = (torch.tensor(positions)[some] + 1 - self.far).clamp(min=0)
        ceiling, shape = tuning.CAUSAL_CEILING * self.method.tolerance, (heads, step.value.shape[2])
        self.trial = probe(queries[:, some], stops, self.recent, self.index, shape, step.scale, ceiling).after(
            self.trial
        )
        self.routing = self.method.routing(self.trial, self.recent)

        room, index = (final - 1 - self.overlap) // self.chunk * self.chunk, self.index
        if index is not None and not self.owns_index:
            index = dataclasses.replace(index, members=index.members.copy(room), landmarks=index.landmarks.copy())
        key, value = self.recent.read()
        shapers = (widen(queries) * step.scale).reshape(heads, -1, queries.shape[2])
        self.recent, far = self.recent.empty(min(final - length, self.chunk) + self.overlap), self.far
        self.index, order = extend(index, self.recent, shapers, key[:, :count], value[:, :count], room, CLUSTER)
        self.recent.append(key[:, count:], value[:, count:])
        self.orders.append(order + far)
        self.owns_index, self.queries = True, {}


@functools.cache
def _places(chunk: int, count: int) -> list[int]:
    return sample(chunk, count, torch.device("cpu")).tolist()
