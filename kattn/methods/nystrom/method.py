"""Nyströmformer: softmax attention through segment-mean landmarks."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kattn.approx.kernels import rbf
from kattn.approx.kmeans import kmeans, metric_root, nearest
from kattn.approx.landmarks import CHOICES, pick
from kattn.approx.projections import draw_projections
from kattn.approx.segments import Segments
from kattn.approx.solves import iterative_pinv, regularised_inverse
from kattn.checks import require_choice, require_integer, require_positive
from kattn.methods.base import Call, Heads, Method
from kattn.methods.nystrom.refit import refit
from kattn.methods.rows import by_row
from kattn.ops import ranks
from kattn.ops.attend import attend
from kattn.ops.groups import extremes, group_means
from kattn.ops.masks import mask_to_bias, running_count, take_tokens, true_mask
from kattn.runtime import can_branch, group_rows, needs_grad, widen

SOLVES = ("iterative", "ridge", "truncated")
_LLOYD_STEPS = 12
_MOST_LANDMARKS, _MOST_ITERATIONS = 2**13, 1000  # the solve is cubic in the landmarks


@dataclass(frozen=True)
class Nystrom(Method):
    """Xiong et al. 2021, "Nyströmformer": softmax(Q K̃ᵀ) softmax(Q̃ K̃ᵀ)⁺ softmax(Q̃ Kᵀ) V.

    Q̃ and K̃ are means of `landmarks` runs of real tokens; the pseudo-inverse takes `iterations` steps. A row with no
    more keys, or no more queries, than landmarks is exact.
    Guards: the values are centred, so that weights sum to one, and the output is clamped to their range.

    Args:
        choice: How landmarks are found: one of `CHOICES`.
        solve: "iterative" is the paper's. Under "ridge" and "truncated", a landmark stands for the tokens nearest to
            it, with their weight and mean value, and the solve only corrects what that leaves.
        regularisation: The ridge, or the cut-off, as a share of the mean squared singular value.
        seed: Of the choices that are random.
    """

    landmarks: int = 64
    iterations: int = 6
    choice: str = "segments"
    solve: str = "iterative"
    regularisation: float = 1.0
    seed: int = 0

    name = "nystrom"
    size = "landmarks"
    needs_training = True

    def __post_init__(self) -> None:
        self._require(require_integer, "landmarks", 1, _MOST_LANDMARKS)
        self._require(require_integer, "iterations", 1, _MOST_ITERATIONS)
        self._require(require_integer, "seed", 0)
        self._require(require_choice, "choice", CHOICES)
        self._require(require_choice, "solve", SOLVES)
        self._require(require_positive, "regularisation")

    @property
    def learns(self) -> bool:
        return self.choice == "learned"

    def learning(self) -> "Nystrom":
        return dataclasses.replace(self, choice="learned")

    def start_learning(self, table: Tensor, call: Call) -> None:
        if call.key.shape[2] > self.landmarks:
            marks = dataclasses.replace(self, choice="kmeans").find(call, call.query)
            offsets = [found - x.mean(2, keepdim=True) for found, x in zip(marks, (call.query, call.key))]
            table.copy_(torch.cat(offsets, 1)[0] * math.sqrt(call.scale))

    @property
    def pools_queries(self) -> bool:
        return True

    @property
    def splits(self) -> bool:
        return self.choice == "segments"

    def refusal(self, *, is_causal: bool) -> str | None:
        if is_causal:
            return "Nystrom cannot be causal, as its landmarks mix in later tokens; use Refined, Performer or Exact"
        return None

    def exact_reason(self, *, independent_queries: bool) -> str | None:
        return "Nystrom pools queries, which would leak across a decoder's positions" if independent_queries else None

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        return not torch.compiler.is_exporting() and min(query.shape[2], key.shape[2]) <= self.landmarks

    def draw(self, dim: int, index: int = 0, heads: Heads = (1, 1)) -> Tensor | None:
        """Learned landmarks, for each query head and then each key head, as offsets from the mean times √scale."""
        if not self.learns:
            return None
        offsets = draw_projections("orthogonal", self.landmarks, dim, self.seed, index) * dim**-0.25
        return offsets.expand(sum(heads), -1, -1).clone()

    def compute(self, call: Call) -> Tensor:
        if self.choice == "segments":
            return self._segmented(call)
        return by_row(self._chosen, call.widened(), self.landmarks)

    def _segmented(self, call: Call) -> Tensor:
        mask, count, group = call.padding.keys, self.landmarks, call.extras.group
        may_be_short = group is not None or torch.compiler.is_exporting()  # so `runs_exact` could not tell
        segments = Segments(call.key, mask, count, group)
        # Ranks must make the same exchanges, whatever masks each has.
        alike = call.padding.pooled is mask and call.query.shape[2] == call.key.shape[2] and group is None
        by_query = segments if alike else Segments(call.query, call.padding.pooled, count, group)
        query, query_marks = by_query.tap(call.query)
        (key, key_marks), (value, value_marks) = segments.tap(call.key), segments.tap(call.value)
        key_marks, value_marks = call.by_query_head(key_marks), call.by_query_head(value_marks)
        bias = mask_to_bias(mask, key.dtype)
        summary, _ = ranks.merged(attend(query_marks, key, value, bias, scale=call.scale), group)

        # A row with too few tokens for its landmarks is replaced below, so the solve needs no mask.
        logits = query_marks @ key_marks.mT * call.scale
        weights, marks_bias = self._solved(logits, summary, value_marks, segments.sizes)
        real = segments.sizes.sum(2, keepdim=True)
        if (mask is not None or may_be_short) and (not can_branch(real) or real.min() <= count):
            # With no more keys than landmarks, the landmarks are the keys, and get their own values.
            weights = torch.where(real <= count, value_marks, weights)
            marks_bias = torch.where(segments.sizes[..., 0] > 0, 0.0 if marks_bias is None else marks_bias, -math.inf)
            marks_bias = marks_bias.to(weights.dtype)
        out, _ = attend(query, key_marks, weights, marks_bias, scale=call.scale)

        if may_be_short or (call.padding.pooled is not None and call.padding.pooled is not mask):
            # With no more queries than landmarks, the summary is their exact output.
            pooled = true_mask(call.padding.pooled, query)
            places, queries = running_count(pooled, group)
            few = pooled & (queries <= count)
            if not can_branch(few) or few.any():
                own = take_tokens(summary, (places - 1).clamp(0, count - 1))
                out = torch.where(few[:, None, :, None], own.to(out.dtype), out)
        return _clamp_to_values(out, value, mask, group)

    def _solved(self, logits: Tensor, summary: Tensor, values: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor | None]:
        """A value and a bias for each key landmark, so that the query landmarks get about their `summary`."""
        if self.solve == "iterative":
            mean = (values * (sizes / sizes.sum(2, keepdim=True).clamp(min=1))).sum(2, keepdim=True)
            return mean + iterative_pinv(logits.softmax(-1), self.iterations) @ (summary - mean), None
        bias = sizes.clamp(min=1).log()[..., 0]
        return self._corrected(logits + bias[:, :, None], summary, values), bias

    def _corrected(self, logits: Tensor, summary: Tensor, values: Tensor) -> Tensor:
        kernel = logits.softmax(-1)
        gram = kernel @ kernel.mT
        floor = self.regularisation * gram.diagonal(dim1=-2, dim2=-1).mean(-1)
        return values + kernel.mT @ (regularised_inverse(gram, self.solve, floor) @ (summary - kernel @ values))

    def _chosen(self, call: Call, shaping: Tensor) -> Tensor:
        shaping = widen(shaping)
        solve = self._plain if self.learns or self.solve == "iterative" else self._refitted
        out, _ = attend(call.query, *solve(call, shaping), scale=call.scale)
        return _clamp_to_values(out, call.value, None, None)

    def _plain(self, call: Call, shaping: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """A key, a value and a bias for each landmark."""
        query_marks, key_marks = self._learned(call, shaping) if self.learns else self.find(call, shaping)[:2]
        key_marks, mean = call.by_query_head(key_marks), call.by_query_head(widen(call.value).mean(2, keepdim=True))
        summary, _ = attend(query_marks, call.key, call.value, scale=call.scale)
        sizes = torch.ones_like(key_marks[..., :1])
        return key_marks, *self._solved(query_marks @ key_marks.mT * call.scale, summary, mean * sizes, sizes)

    def _refitted(self, call: Call, shaping: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        marks, _, query_labels, key_labels = self.find(call, shaping)
        key, value, marks = widen(call.key), widen(call.value), marks * call.scale
        tensors = (shaping * call.scale, key - key.mean(2, keepdim=True), value, marks, query_labels, key_labels)
        found = refit(*(call.by_query_head(x).flatten(0, 1) for x in tensors))
        summary, keys, values, bias = (x.unflatten(0, marks.shape[:2]) for x in found)
        return keys, self._corrected(marks @ keys.mT + bias[:, :, None], summary, values), bias

    def _learned(self, call: Call, shaping: Tensor) -> tuple[Tensor, ...]:
        heads, dim = (call.query.shape[1], call.key.shape[1]), call.key.shape[3]
        if call.extras.projections is None:
            call = call.with_extras(projections=self.draw(dim, 0, heads))
        table = call.given_projections(sum(heads), self.landmarks, dim) / math.sqrt(call.scale)
        return shaping.mean(2, keepdim=True) + table[: heads[0]], widen(call.key).mean(2, keepdim=True) + table[
            heads[0] :
        ]

    def find(self, call: Call, shaping: Tensor) -> tuple[Tensor, ...]:
        """Query and key landmarks for a call without masks, then the nearest one for each query and each key."""
        key, value = widen(call.key), widen(call.value)
        with torch.no_grad():
            # Two queries are close if their logits are. Two keys should have similar values as well.
            grouped = shaping.reshape(*key.shape[:2], -1, key.shape[3])
            query_points = _unit(shaping @ call.by_query_head(metric_root(key)))
            key_points = torch.cat([_unit(key @ metric_root(grouped)), _unit(value)], -1) * 0.5**0.5
        marks, labels = zip(self._marks(shaping, query_points), self._marks(key, key_points))
        return *marks, *(x.unflatten(0, (len(key), -1)) for x in labels)

    def _marks(self, x: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Landmarks [B, H, m, D] of `x`, chosen among `points`, and the nearest for each token [B · H, L]."""
        rows, points = x.flatten(0, 1), points.flatten(0, 1)
        if self.choice == "kmeans":
            labels = kmeans(points, self.landmarks, None, _LLOYD_STEPS, self.seed)
            means, sizes = group_means(rows, labels, self.landmarks)
            return torch.where(sizes > 0, means, rows.mean(1, keepdim=True)).unflatten(0, x.shape[:2]), labels
        picks = pick(self.choice, points, self.landmarks, functools.partial(rbf, gamma=0.5), self.seed)
        return group_rows(rows, picks).unflatten(0, x.shape[:2]), nearest(points, group_rows(points, picks))


def _unit(x: Tensor) -> Tensor:
    """Centred, with a mean square norm of one."""
    x = x - x.mean(2, keepdim=True)
    return x * (x.shape[2] ** 0.5 / torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True).clamp(min=1e-12))


def _clamp_to_values(out: Tensor, value: Tensor, mask: Tensor | None, group: ranks.Group) -> Tensor:
    def limits() -> tuple[Tensor, ...]:
        low, high = extremes(value, mask)
        if group is not None:
            every = ranks.gather(torch.stack([low, high]), group)
            low, high = every[:, 0].amin(0), every[:, 1].amax(0)
        if mask is not None:
            low, high = low.masked_fill(low == math.inf, 0), high.masked_fill(high == -math.inf, 0)
        return low[:, :, None], high[:, :, None]

    grouped = out.unflatten(1, (value.shape[1], -1))
    if not needs_grad(out):
        grouped.clamp_(*limits())
        return out
    if not torch.compiler.is_compiling() and group is None:
        with torch.no_grad():
            low, high = limits()
            least, most = (x.unflatten(1, grouped.shape[1:3]) for x in extremes(out, None))
            if ((least >= low) & (most <= high)).all():
                return out  # the usual case, and the clamp's backward pass would cost as much as all the rest
    return grouped.clamp(*limits()).flatten(1, 2)
