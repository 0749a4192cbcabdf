"""Landmarks from clustering the keys, with exact attention wherever a landmark would be wrong."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kattn import backends
from kattn.approx.kmeans import sample
from kattn.backends.index import CLUSTER, UNLIMITED, Routing, Table
from kattn.backends.numba import SHORT
from kattn.checks import require_choice, require_integer, require_positive
from kattn.methods.base import Call
from kattn.methods.exact import Exact, Remembering
from kattn.methods.history import Row, Step, by_causal_row
from kattn.methods.refined import tuning
from kattn.methods.refined.causal import Past
from kattn.methods.refined.indexing import extend, new_table, some_of
from kattn.methods.refined.probes import Trial, probe
from kattn.methods.refined.tiles import bidirectional, causal
from kattn.methods.refined.tiles.attention import attend
from kattn.methods.rows import by_row
from kattn.ops.clusters import attend_clusters, table_type
from kattn.ops.sparse import is_tiled
from kattn.runtime import eager, new_output

_ENDLESS = 2**62


@dataclass(frozen=True)
class Refined(Remembering):
    """Attention accurate enough for a pretrained model, with no training. docs/methods.md has the method.

    Args:
        tolerance: The relative L2 error that each head aims for, checked against exact attention on a few queries.
        budget: The most clustered keys that a query may attend to exactly; landmarks and a causal row's recent keys
            come on top. It overrides `tolerance` and turns `fallback` off, so that the cost is predictable.
        fallback: Run exact attention wherever that is expected to be faster.
        chunk: A causal row is clustered this many keys at a time, and a query sees its own chunk exactly.
        gpu_from: The length from which a GPU routes tiles, as `kattn.calibrate` finds it. Without it, and with
            `fallback`, a GPU runs exact attention.
    """

    tolerance: float = 0.045
    budget: int | None = None
    fallback: bool = True
    chunk: int = 1024
    gpu_from: int | None = None

    name = "refined"
    size = "tolerance"

    def __post_init__(self) -> None:
        self._require(require_positive, "tolerance", 1)
        if self.budget is not None:
            self._require(require_integer, "budget", 0)
        self._require(require_choice, "fallback", (True, False))
        self._require(require_integer, "chunk", 16)
        if self.gpu_from is not None:
            self._require(require_integer, "gpu_from", 1)

    @property
    def _falls_back(self) -> bool:
        return self.fallback and self.budget is None

    def routing(self, trial: Trial, table: Table, places: Tensor | None = None) -> Routing:
        thresholds = trial.thresholds(self.tolerance, table.price if self._falls_back else 0.0)
        return Routing(thresholds, UNLIMITED if self.budget is None else min(self.budget // CLUSTER, UNLIMITED), places)

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        return "Refined pools queries, which would leak across a decoder's positions" if independent_queries else None

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        queries, keys = query.shape[2], key.shape[2]
        if self._is_tiled(query):
            most = self._most_untiled(is_causal)
            if not is_causal:
                return min(queries, keys) <= most
            plan = causal.Schedule.of(self.chunk, max(query.shape[1] // max(key.shape[1], 1), 1))
            pairs = queries * (2 * keys - queries)  # a prompt's later pieces pay as a first one of as much work does
            return queries <= plan.first_routed(queries < keys) or pairs <= most**2
        if is_causal:  # without a state, the earlier queries that would shape the clusters are gone
            return queries < keys or keys <= self.plain_length(query)
        return min(queries, keys) <= self._most_exact(query)

    def approximating(self, device: torch.device) -> "Refined":
        if self._falls_back and is_tiled(device):
            return dataclasses.replace(self, gpu_from=self.gpu_from or SHORT + 1)
        return self if device.type == "cpu" or not self._falls_back else dataclasses.replace(self, fallback=False)

    def paying_from(self, length: int) -> "Refined":
        return self if self.gpu_from is None else dataclasses.replace(self, gpu_from=length)

    def _is_tiled(self, query: Tensor) -> bool:
        return self.budget is None and is_tiled(query)  # a budget is for each query

    def _most_untiled(self, is_causal: bool) -> int:
        if not self.fallback:
            return 2 * CLUSTER
        if self.gpu_from is not None:
            return self.gpu_from - 1
        if backends.current() == "auto":
            return _ENDLESS
        return SHORT if is_causal else tuning.FEWEST - 1

    def plain_length(self, query: Tensor) -> int:
        if self._is_tiled(query):
            return _ENDLESS
        if not self._falls_back:
            return min(self.chunk, SHORT)
        return SHORT if query.is_cpu else _ENDLESS  # query by query, it cannot beat a GPU's fused attention

    def _most_exact(self, query: Tensor) -> int:
        return self.plain_length(query) if self._falls_back else max(2 * CLUSTER, self.budget or 0)

    def new_row(self, kind: Any, step: Step) -> Row:
        exact = self.plain_length(step.query)
        exact = max(exact, kind.unclustered) if self._falls_back else exact
        return Past(kind(step.key, step.value), self, exact, len(step.query) // len(step.key))

    @eager
    def compute(self, call: Call) -> Tensor:
        if call.extras.state is not None:
            return self.continued(call, call.extras.state)
        if self._is_tiled(call.query):
            return self._in_tiles(call)
        tensors = (call.query, call.key, call.value)
        is_unpadded = all(mask is None for mask in call.padding)
        if len(call.query) > 1 and is_unpadded and not self._falls_back and not table_type(*tensors).rounds:
            # With no decision to share, the heads of different rows can go together.
            query, key, value = (x.flatten(0, 1)[None] for x in tensors)
            out = self.compute(call.on(query, key, value))
            return out[0].unflatten(0, call.query.shape[:2])
        if call.is_causal:
            return by_causal_row(call, [], self.new_row)
        return by_row(self._bidirectional, call, self._most_exact(call.query))

    def _in_tiles(self, call: Call) -> Tensor:
        most = self._most_untiled(call.is_causal)
        if call.is_causal:
            layout = causal.layout(call, self.chunk, SHORT if self.fallback else 0, most)
        else:
            layout = bidirectional.layout(call, most)
        return attend(call, layout, self.tolerance, tuning.TILE_PRICE if self.fallback else 0.0)

    def _bidirectional(self, call: Call, shaping: Tensor) -> Tensor:
        out = new_output(call.query, call.value.shape[3])
        for b in range(len(out)):
            self._row(call.on(call.query[b], call.key[b], call.value[b]), shaping[b], out[b])
        return out

    def _row(self, call: Call, shaping: Tensor, out: Tensor) -> None:
        query, key, value, kind = call.query, call.key, call.value, table_type(call.query, call.key, call.value)
        heads, group, stops = len(key), len(query) // len(key), None
        is_short = self._falls_back and min(shaping.shape[1] * group, key.shape[1]) < tuning.FEWEST
        if is_short and not kind.rounds:
            out.copy_(Exact().compute(call.on(query[None], key[None], value[None]))[0])
            return
        shapers = (some_of(shaping, -(-tuning.SHAPERS // group)) * call.scale).reshape(heads, -1, key.shape[2])
        near, far, routing = new_table(kind, shapers, key, value, self.tolerance), None, None
        if is_short:
            near.append(key, value)
            stops = torch.full((query.shape[1],), near.length)
        else:
            length, is_self = key.shape[1], shaping.shape[1] == key.shape[1]
            far = extend(None, near, shapers, key, value, length, length if is_self else CLUSTER)[0]
            places = torch.arange(query.shape[1], device=key.device, dtype=torch.int32) if is_self else None
            some = sample(shaping.shape[1], -(-tuning.PROBES // group), key.device, seed=1)
            options = (heads, value.shape[2]), call.scale, tuning.CEILING * self.tolerance
            trial = probe(shaping[:, some], None, near, far, *options, None if places is None else places[some])
            routing = self.routing(trial, near, places)
        counts = attend_clusters(query, near, far, routing, out, scale=call.scale, stops=stops)
        if call.extras.usage is not None:
            call.extras.usage.add(counts, counts.numel() * near.length, far)
