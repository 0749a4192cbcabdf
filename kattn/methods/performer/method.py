"""FAVOR+ and its relatives: softmax attention through random or learned features."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.approx.projections import PROJECTIONS, draw_projections, seeded_projections
from kattn.checks import require_choice, require_integer
from kattn.methods.base import Call, Heads, Method
from kattn.methods.nearby import NO_NEAREST
from kattn.methods.performer import estimators, features, linear
from kattn.methods.performer.features import FeatureMap
from kattn.methods.rows import by_row
from kattn.ops.attend import attend
from kattn.ops.masks import masked_mean
from kattn.runtime import wide, widen

_ESTIMATORS = ("positive", "hyperbolic", "optimal", "sampled", "trigonometric")  # of softmax, without bias
_MOST_FEATURES = 2**16
MAPS = (*_ESTIMATORS, "relu", "elu", "learned")


@dataclass(frozen=True)
class Performer(Method):
    """Choromanski et al. 2021, "Rethinking Attention with Performers".

    exp(q·k) ≈ mean_f exp(w_f·q - |q|²/2) exp(w_f·k - |k|²/2), with orthogonal Gaussian rows w_f. Each feature
    attends to the keys, then each query to the features, so there is no epsilon and no L × features matrix.
    Guard: when bidirectional, the keys are centred first, which softmax ignores and the estimate does not.

    Args:
        features: How many. With a window it may be 0, which leaves out the other keys.
        seed: Of the projections.
        window: This many nearest keys, and when causal the first four, are attended to exactly.
        map: One of `MAPS`.
        projection: "orthogonal", "gaussian", "sobol" or "fastfood".
        balance: Centre the queries, and give queries and keys the same size.
    """

    features: int = 256
    seed: int = 0
    window: int = 0
    map: str = "positive"
    projection: str = "orthogonal"
    balance: bool = False

    name = "performer"
    size = "features"
    needs_training = keeps_state = True

    def __post_init__(self) -> None:
        self._require(require_integer, "window", 0)
        self._require(require_integer, "features", 0 if self.window else 1, _MOST_FEATURES)
        self._require(require_integer, "seed", 0)
        self._require(require_choice, "map", MAPS)
        self._require(require_choice, "projection", PROJECTIONS)
        self._require(require_choice, "balance", (False, True))
        if self._is_paired and self.features % 2:
            raise ValueError(f"performer: {self.map} features come in pairs, so there cannot be {self.features}")
        if self.balance and (self.map not in _ESTIMATORS or self.map == "sampled"):
            raise ValueError(f"performer: balance does not apply to map={self.map}")
        if self.window and self._needs_all:
            raise ValueError(f"performer: {self._needs_all} takes no window; use map=positive or map=learned")

    @property
    def learns(self) -> bool:
        return self.map == "learned" and self.features > 0

    @property
    def takes_projections(self) -> bool:
        return True

    @property
    def reach(self) -> int:
        return self.window

    def reseeded(self, step: int) -> "Performer":
        return dataclasses.replace(self, seed=self.seed + step)

    def learning(self) -> "Performer":
        return dataclasses.replace(self, map="learned", balance=False) if self.features else self

    def start_learning(self, table: Tensor, call: Call) -> None:
        """So that the keys outside the window begin with about a tenth of the weight."""
        query, key, heads = call.query, call.key, call.query.shape[1]
        key = key if call.is_causal else key - key.mean(2, keepdim=True)
        lse = attend(query, key, call.value, scale=call.scale, is_causal=call.is_causal)[1]
        query_mean, key_mean = (x.mean(2) * math.sqrt(call.scale) for x in (query, key))
        table[:, -1, :-1] = torch.cat([query_mean[0], key_mean[0]])
        table[:heads, -2, :-1] = call.by_query_head(key_mean)[0]
        table[:heads, -2, -1] = lse[0].mean(1) - 2 - math.log(key.shape[2] / 2 / (table.shape[1] - 2))

    @property
    def _is_paired(self) -> bool:
        return self.map in ("hyperbolic", "trigonometric")

    @property
    def pools_queries(self) -> bool:
        return self.balance or self.map in ("optimal", "sampled")

    @property
    def _needs_all(self) -> str | None:
        """The option that cannot work through a scan."""
        if self.map in ("optimal", "sampled", "trigonometric"):
            return f"map={self.map}"
        return "balance" if self.balance else None

    @property
    def splits(self) -> bool:
        return not (self.window or self._needs_all)

    def refusal(self, *, is_causal: bool) -> str | None:
        if is_causal and self._needs_all:
            why = "needs statistics of the whole sequence" if self.pools_queries else "has weights of either sign"
            return f"Performer's {self._needs_all} {why}, so it cannot be causal; use Performer() or Refined"
        return None

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        if independent_queries and self.pools_queries:
            return f"Performer's {self._needs_all} pools queries, which would leak across a decoder's positions"
        if independent_queries and self.window:
            return NO_NEAREST
        return None

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        if self.map == "sampled":
            return min(query.shape[2], key.shape[2]) <= self.features
        # Learned features stay in the graph, as DDP expects.
        return bool(self.window) and key.shape[2] <= self.window and not (self.learns and torch.is_grad_enabled())

    def draw(self, dim: int, index: int = 0, heads: Heads = (1, 1)) -> Tensor | None:
        if not self._rows:
            return None
        return self._arranged(draw_projections(self.projection, self._rows, dim, self.seed, index), heads)

    @property
    def _rows(self) -> int:
        return 0 if self.map == "elu" else self.features // 2 if self._is_paired else self.features

    def _arranged(self, rows: Tensor, heads: Heads) -> Tensor:
        if self.learns:
            return features.starting_table(rows, sum(heads))
        return torch.cat([rows, -rows]) if self.map == "hyperbolic" else rows

    def _projections(self, call: Call) -> Tensor:
        dim, heads = call.key.shape[-1], (call.query.shape[1], call.key.shape[1])
        if call.extras.projections is None:
            rows = seeded_projections(
                self.projection, self._rows, dim, self.seed, call.key.device, wide(call.key.dtype)
            )
            return self._arranged(rows, heads)
        if self.learns:
            return call.given_projections(sum(heads), self.features + 2, dim + 1)
        return call.given_projections(self._rows if self.map == "trigonometric" else self.features, dim)

    def _feature_map(self, call: Call) -> FeatureMap | None:
        if not self.features:
            return None
        if self.map == "elu":
            return features.elu(call.scale)
        if self.map == "relu":
            return features.relu(self._projections(call), call.scale)
        if self.learns:
            return features.learned(self._projections(call), call.query.shape[1], call.scale)
        return features.Exponential(self._projections(call), call.scale)

    def compute(self, call: Call) -> Tensor:
        call = call.widened()
        if self.map == "sampled":
            return by_row(self._sampled, call, self.features)
        if self._needs_all:
            return self._estimated(call)
        if call.is_causal:
            self._check_state(call)
            return linear.causal(call, self._feature_map(call), self.window)
        return linear.bidirectional(call, self._feature_map(call), self.window, by_head=not self.learns)

    def _check_state(self, call: Call) -> None:
        state, (batch, heads, _, dim) = call.extras.state, call.key.shape
        if state is None or state.tokens is None:
            return
        found: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
        if state.keys is not None:
            found.append((state.keys.shape, (batch, heads, state.keys.shape[2], dim)))
        if state.summary is not None:
            count = dim if self.map == "elu" else self.features
            found.append((state.summary[0].shape, (batch, heads, count, call.value.shape[3])))
        for has, shape in found:
            if has != shape:
                raise ValueError(f"state has shape {list(has)}, but this call needs {list(shape)}")

    def _estimated(self, call: Call) -> Tensor:
        query, key, value = _prepared(call)
        projections, tilt, weights = self._projections(call), None, None
        if self.balance:
            query, tilt = estimators.centre_queries(query, key, call.padding.pooled)
            query, key = estimators.equalise(query, key, call.padding.pooled, call.padding.keys)
        if self.map == "trigonometric":
            return estimators.trigonometric(query, key, value, projections, call.padding.keys, tilt)
        if self.map == "optimal":
            spread = estimators.mean_square(query, call.padding.pooled) + estimators.mean_square(key, call.padding.keys)
            projections, weights = estimators.optimal(projections, spread)
        return _through(call, projections, weights, (query, key, value), tilt)

    def _sampled(self, call: Call, shaping: Tensor) -> Tensor:
        query, key, value = _prepared(call)
        shaping = query if shaping is call.query else widen(shaping) * math.sqrt(call.scale)
        mean = shaping.mean(2, keepdim=True)
        tilt = (key @ mean.mT)[..., 0]
        centred = shaping - mean
        shaping, query, key = estimators.stretch(centred, centred if shaping is query else query - mean, key)
        projections, weights = estimators.around(shaping, self._projections(call), self.seed)
        return _through(call, projections, weights, (query, key, value), tilt)


def _prepared(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """As `estimators` takes them."""
    query, key, value = (call.by_query_head(widen(x)) for x in (call.query, call.key, call.value))
    return query * math.sqrt(call.scale), (key - masked_mean(key, call.padding.keys)) * math.sqrt(call.scale), value


def _through(
    call: Call, projections: Tensor, weights: Tensor | None, tensors: tuple[Tensor, ...], tilt: Tensor | None
) -> Tensor:
    (query, key, value), exponential = tensors, features.Exponential(projections, 1.0)
    means, lse = exponential.summarise(key, value, call.padding.keys, tilt)
    return exponential.read(query, (means, lse if weights is None else lse + weights))[0]
