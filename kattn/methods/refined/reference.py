"""Refined from dense matrices, for one unpadded head, with no fallback."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn.approx.kmeans import sample
from kattn.backends.index import CLUSTER, SCOUTED, TREE_SAMPLE, TREE_STEPS
from kattn.methods.refined import tuning as t


def _some(length: int, count: int, seed: int = 0) -> Tensor:
    return sample(length, count, torch.device("cpu"), seed)


def tree(points: Tensor, members: Tensor, unit: int = CLUSTER, leaf: int = CLUSTER) -> list[Tensor]:
    """Halve the members along a direction found by balanced 2-means, into whole units, until they fit in a leaf."""
    if len(members) <= leaf:
        return [members]
    count = min(len(members), TREE_SAMPLE)
    some = points[members[torch.arange(count) * len(members) // count]]
    some = some - some.mean(0)
    direction = some[some.norm(dim=1).argmax()]
    for _ in range(TREE_STEPS):
        direction = some[(some @ direction).topk(count // 2).indices].sum(0)
    step = unit if len(members) > unit else leaf
    ranked, left = members[(points[members] @ direction).argsort()], math.ceil(len(members) / step) // 2 * step
    return [node for half in (ranked[:left], ranked[left:]) for node in tree(points, half.sort().values, unit, leaf)]


def cluster(
    queries: Tensor,
    key: Tensor,
    value: Tensor,
    tokens: Tensor,
    pick: Any = _some,
    unit: int = CLUSTER,
    margin: float = 1,
) -> tuple[list[Any], Any]:
    """For each cluster of `tokens` its members, landmark and doubt; and how unusual a query is beside `queries`."""
    mean, covariance, some = queries.mean(0), queries.T.cov(correction=0), tokens[pick(len(tokens), t.TOKENS)]
    sphere = torch.eye(len(mean)).to(key) * (covariance.diagonal() + 1e-4 * mean**2).mean()
    shaped = key @ torch.linalg.cholesky(covariance + t.RIDGE * sphere)
    weight = (t.VALUE_WEIGHT * shaped[some].var(0).sum() / value[some].var(0).sum()).sqrt()
    found = []
    for members in tree(torch.cat([shaped, weight * value], 1), tokens, unit):
        logits = key[members] @ mean
        landmark, its_value, centre = (logits.softmax(0) @ x[members] for x in (key, value, shaped))
        variances = (shaped[members] - centre).square().sum(1)
        bias = logits.logsumexp(0) - landmark @ mean + (t.LIFT * logits.softmax(0) @ variances).clamp(max=t.MOST_LIFT)
        d, m = (variances.mean() ** (1 - t.STRAY) * variances.max() ** t.STRAY).sqrt(), variances.max().sqrt()
        size = (d.clamp(max=t.TIGHT) * (value[members] - value[some].mean(0)).square().sum(1).mean()).log() / 2
        slope = margin * (t.SLOPE * d - t.SLACK) + t.STEEP * (m - t.KNEE).relu()
        doubt = torch.stack([size, slope, margin * (t.BEND * d + t.ALARM)])
        found.append((members, landmark, its_value, bias, doubt, variances))
    typical = torch.stack([x[5].mean() for x in found]).median()
    for *_, doubt, variances in found:
        doubt[1] += t.REACH * (variances.max() - t.OUTLIER * typical).relu().sqrt()
    order, pairs = torch.cat([x[0] for x in found]), 2 * pick(len(tokens) // 2, t.TOKENS)
    gaps = key[order[pairs]] - key[order[pairs + 1]]
    forms = (gaps.T @ gaps, torch.linalg.inv(covariance + t.RARITY_RIDGE * sphere))
    common, rare = (form / (form * (covariance + 1e-3 * sphere)).sum() for form in forms)
    return found, lambda q: ((q - mean) @ common.lerp(rare, t.RARITY) * (q - mean)).sum(1, keepdim=True).sqrt()


class Scored:
    """What queries `rows` make of each cluster. They look at `scouts` keys at most."""

    def __init__(self, query: Tensor, rows: Tensor, head: Any, index: Any, scouts: int | None = None) -> None:
        (key, self.value, is_causal), (clusters, unusual), query = head, index, query[rows]
        keys, self.means, bias, doubts = (torch.stack([x[n] for x in clusters]) for n in range(1, 5))
        self.labels = labels = torch.full((len(key),), len(clusters))  # the near keys get a label of their own
        for n, (members, *_) in enumerate(clusters):
            labels[members] = n
        is_future, blocks = (torch.arange(len(key)) > rows[:, None]) & is_causal, torch.arange(len(key)) // CLUSTER
        self.logits, self.coarse = (query @ key.T).masked_fill(is_future, -math.inf), query @ keys.T + bias
        estimate = torch.cat([self.coarse, self.logits[:, labels == len(clusters)]], 1).logsumexp(1, keepdim=True)
        scores = self.coarse + unusual(query) ** torch.arange(3) @ doubts.T
        nearby = (blocks == blocks[-1]) | ((blocks - rows[:, None] // CLUSTER).abs() <= SCOUTED)
        scouted = self.logits.masked_fill(~((blocks == 0) | (nearby & (not is_causal))), -math.inf)
        own = labels.clamp(max=len(clusters) - 1)
        found, which = (scouted + doubts[own, 0] + t.SCOUTING).topk(scouts or len(key))
        weight = estimate.maximum(scouted.amax(1, keepdim=True))
        self.unscouted, self.scores = scores - weight, scores.scatter_reduce(1, own[which], found, "amax") - weight
        self.is_strange = unusual(query) > t.STRANGE

    def attend(self, chosen: Tensor) -> Tensor:
        """The `chosen` clusters exactly, and the others' landmarks."""
        is_exact = torch.cat([chosen, torch.ones_like(chosen[:, :1])], 1)[:, self.labels]
        both = torch.cat([self.logits.masked_fill(~is_exact, -math.inf), self.coarse.masked_fill(chosen, -math.inf)], 1)
        return both.softmax(1) @ torch.cat([self.value, self.means])


def _attend(query: Tensor, rows: Tensor, head: Any, index: Any, level: Any, most: int) -> Tensor:
    """Each query chooses the clusters whose scores are above `level`, up to `most` of them."""
    x = Scored(query, rows, head, index)
    return x.attend(((x.scores > level) | x.is_strange) & (x.scores.argsort(1, descending=True).argsort(1) < most))


def _trial(query: Tensor, rows: Tensor, head: Any, index: Any, ceiling: float) -> Tensor:
    """The probes' mean squared output, and then their mean squared error at each rung of a ladder of thresholds."""
    key, value, is_causal = head
    future = (torch.arange(len(key)) > rows[:, None]) & is_causal
    exact = (query[rows] @ key.T).masked_fill(future, -math.inf).softmax(1) @ value
    ladder = [(exact.square().sum(1).mean().sqrt() * ceiling / t.RUNG**n).log() for n in range(t.RUNGS)]
    outs = [_attend(query, rows, head, index, level, len(key)) if index else exact for level in ladder]
    return torch.stack([exact, *(out - exact for out in outs)]).square().sum(2).mean(1)


def threshold(trial: Tensor, ceiling: float, tolerance: float) -> Any:
    """Where the error meets the tolerance, between the rungs."""
    trial = trial.detach()
    excess = [float((trial[n:].max() / trial[0] / tolerance**2).clamp(min=1e-6).log()) for n in range(1, len(trial))]
    rung = next((n for n, x in enumerate(excess) if x <= 0), None)
    if rung is None:
        return -math.inf
    steps = rung and rung - excess[rung] / (excess[rung] - excess[rung - 1])
    return (trial[0].sqrt() * ceiling / t.RUNG**steps).log()


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool, exact: int = 0) -> Tensor:
    """Self-attention. A causal row has no boundary in its first `exact` tokens."""
    query, tokens, head = query / math.sqrt(query.shape[1]), torch.arange(len(key)), (key, value, is_causal)
    index: Any
    most = len(key) if method.budget is None else method.budget // CLUSTER
    ceiling = (t.CAUSAL_CEILING if is_causal else t.CEILING) * method.tolerance
    if not is_causal:
        index = cluster(query[_some(len(query), t.SHAPERS)], key, value, tokens)
        trial = _trial(query, _some(len(query), t.PROBES, seed=1), head, index, ceiling)
        return _attend(query, tokens, head, index, threshold(trial, ceiling, method.tolerance), most)

    chunk, earlier, far, index = method.chunk, None, 0, ()
    outs = [(query @ key.T).masked_fill(tokens > tokens[:, None], -math.inf).softmax(1) @ value]
    for edge in (edge for edge in range(chunk + chunk // t.OVERLAP, len(key), chunk) if edge >= exact):
        kept = edge - chunk + _some(chunk, t.CAUSAL_SHAPERS)
        trial = _trial(query, kept[_some(len(kept), t.CAUSAL_PROBES, seed=edge)], head, index, ceiling)
        earlier = trial if earlier is None else trial.lerp(earlier, t.MEMORY)
        more, unusual = cluster(query[kept], key, value, tokens[far : edge // chunk * chunk])
        index, far = (index[0] + more if index else more, unusual), edge // chunk * chunk
        level = threshold(earlier, ceiling, method.tolerance)
        outs = [torch.cat(outs)[:edge], _attend(query, tokens[edge : edge + chunk], head, index, level, most)]
    return torch.cat(outs)
