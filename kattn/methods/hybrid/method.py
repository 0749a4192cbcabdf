"""One method for some of a layer's key heads, and another for the rest."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kattn.checks import require_integer
from kattn.methods.base import Call, Heads, Method
from kattn.methods.exact import Exact
from kattn.methods.graphs import stays_exact
from kattn.methods.state import CausalState

Runs = tuple[tuple[int, int], ...]
"""The start and the length of each run of neighbouring key heads."""


@dataclass(frozen=True)
class Hybrid(Method):
    """Xiao et al. 2024, "DuoAttention": a few heads do the looking up, and only they need every key.

    Args:
        heads: The key heads, counted from 0, that run `whole`. A query head goes with its key head.
        whole: `Exact` or `Refined`.
        rest: What the other heads run. Projections are this method's, for those heads.
    """

    heads: tuple[int, ...]
    whole: Method
    rest: Method

    name = "hybrid"

    def __post_init__(self) -> None:
        heads = self.heads if isinstance(self.heads, tuple | list) else [self.heads]
        for head in heads:
            require_integer("hybrid: a head", head, 0)
        object.__setattr__(self, "heads", tuple(sorted({int(head) for head in heads})))
        if not self.heads:
            raise ValueError("hybrid: heads is empty; use the other method by itself")
        if not (isinstance(self.whole, Method) and self.whole.keeps_keys):
            raise ValueError(f"hybrid: whole must be kattn.Exact() or a kattn.Refined(), not {self.whole!r}")
        if not isinstance(self.rest, Method) or isinstance(self.rest, Hybrid):
            raise ValueError(f"hybrid: rest must be another kind of method, such as kattn.Window(), not {self.rest!r}")

    @property
    def needs_training(self) -> bool:  # type: ignore[override]
        return self.rest.needs_training

    @property
    def keeps_state(self) -> bool:  # type: ignore[override]
        return self.rest.keeps_state or self.rest.keeps_keys

    @property
    def learns(self) -> bool:
        return self.rest.learns

    @property
    def pools_queries(self) -> bool:
        return self.rest.pools_queries

    @property
    def takes_projections(self) -> bool:
        return self.rest.takes_projections

    @property
    def chooses(self) -> bool:
        return True

    @property
    def reach(self) -> int:
        return self.rest.reach

    @property
    def rewinds(self) -> bool:
        return self.rest.rewinds

    def reseeded(self, step: int) -> "Hybrid":
        return dataclasses.replace(self, rest=self.rest.reseeded(step))

    def learning(self) -> "Hybrid":
        return dataclasses.replace(self, rest=self.rest.learning())

    def approximating(self, device: torch.device) -> "Hybrid":
        return Hybrid(self.heads, self.whole.approximating(device), self.rest.approximating(device))

    def paying_from(self, length: int) -> "Hybrid":
        return Hybrid(self.heads, self.whole.paying_from(length), self.rest.paying_from(length))

    def refusal(self, *, is_causal: bool) -> str | None:
        return self.rest.refusal(is_causal=is_causal)

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        whole, rest = (x.exact_reason(independent_queries=independent_queries) for x in (self.whole, self.rest))
        return rest or whole

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        return all(x.is_exact or x.runs_exact(query, key, is_causal=is_causal) for x in (self.rest, self.whole))

    def plain_length(self, query: Tensor) -> int:
        return min(self.whole.plain_length(query), self.rest.plain_length(query))

    def draw(self, dim: int, index: int = 0, heads: Heads = (1, 1)) -> Tensor | None:
        others = sum(length for _, length in _split(self.heads, heads[1]).rest) if self.learns else heads[1]
        return self.rest.draw(dim, index, (heads[0] // heads[1] * others, others))

    def own_table(self, table: Tensor, heads: Heads) -> Tensor:
        """The part of what `rest` has learned for a whole layer, by query head and then by key head, that is wanted."""
        runs, (queries, keys) = _split(self.heads, heads[1]).rest, table[None].split(list(heads), 1)
        return torch.cat([_take(queries, runs, heads[0] // heads[1]), _take(keys, runs, 1)], 1)[0]

    def start_learning(self, table: Tensor, call: Call) -> None:
        self.rest.start_learning(table, _part(call, _split(self.heads, call.key.shape[1]).rest, None))

    def compute(self, call: Call) -> Tensor:
        split, state = _split(self.heads, call.key.shape[1]), call.extras.state
        if state is not None:
            state.check(call.query, call.key, call.value)
            state.note(call.key, call.padding.keys)
            state.parts = state.parts or [CausalState(method=method) for method in (self.whole, self.rest)]
        outs = []
        for n, (method, runs) in enumerate(((self.whole, split.whole), (self.rest, split.rest))):
            part = _part(call, runs, None if state is None else state.parts[n])
            is_exact = state is None and stays_exact(method, part.query, part.key, is_causal=call.is_causal)
            outs.append((Exact() if is_exact else method).compute(part))
            if call.extras.usage is not None and not (is_exact or method.keeps_keys):  # those count their own
                call.extras.usage.queries += part.query.shape[:3].numel()
        group = call.query.shape[1] // call.key.shape[1]
        return torch.cat([_take(outs[n], (run,), group) for n, run in split.order], 1)


class _Split(NamedTuple):
    whole: Runs
    rest: Runs
    order: tuple[tuple[int, tuple[int, int]], ...]  # for each run of the layer's: its part, and its place in that


@functools.cache
def _split(heads: tuple[int, ...], count: int) -> _Split:
    if heads[-1] >= count or len(heads) == count:
        raise ValueError(f"hybrid: heads {list(heads)} must be some, but not all, of this layer's {count} key heads")
    parts: tuple[list[tuple[int, int]], ...] = ([], [])
    order = []
    for n, found in itertools.groupby(range(count), lambda head: int(head not in heads)):
        run = list(found)
        order.append((n, (sum(length for _, length in parts[n]), len(run))))
        parts[n].append((run[0], len(run)))
    return _Split(tuple(parts[0]), tuple(parts[1]), tuple(order))


def _take(x: Tensor, runs: Runs, group: int) -> Tensor:
    if runs[0][1] * group == x.shape[1]:
        return x
    pieces = [x.narrow(1, start * group, length * group) for start, length in runs]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _part(call: Call, runs: Runs, state: CausalState | None) -> Call:
    query = _take(call.query, runs, call.query.shape[1] // call.key.shape[1])
    key, value, extras = _take(call.key, runs, 1), _take(call.value, runs, 1), call.extras._replace(state=state)
    return Call(query, key, value, call.scale, call.is_causal, call.padding, extras)
