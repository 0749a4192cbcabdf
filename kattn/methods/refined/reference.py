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


def _tree(points: Tensor, members: Tensor) -> list[Tensor]:
    """Halve the members along a direction found by balanced 2-means, until they fit in a cluster."""
    if len(members) <= CLUSTER:
        return [members]
    count = min(len(members), TREE_SAMPLE)
    some = points[members[torch.arange(count) * len(members) // count]]
    some = some - some.mean(0)
    direction = some[some.norm(dim=1).argmax()]
    for _ in range(TREE_STEPS):
        direction = some[(some @ direction).topk(count // 2).indices].sum(0)
    ranked, left = members[(points[members] @ direction).argsort()], math.ceil(len(members) / CLUSTER) // 2 * CLUSTER
    return _tree(points, ranked[:left].sort().values) + _tree(points, ranked[left:].sort().values)


def _clusters(queries: Tensor, key: Tensor, value: Tensor, tokens: Tensor) -> tuple[list[Any], Any]:
    """For each cluster of `tokens` its members, landmark and doubt; and how unusual a query is beside `queries`."""
    mean, covariance, some = queries.mean(0), queries.T.cov(correction=0), tokens[_some(len(tokens), t.TOKENS)]
    sphere = torch.eye(len(mean)).to(key) * (covariance.diagonal() + 1e-4 * mean**2).mean()
    shaped = key @ torch.linalg.cholesky(covariance + t.RIDGE * sphere)
    weight = (t.VALUE_WEIGHT * shaped[some].var(0).sum() / value[some].var(0).sum()).sqrt()
    found = []
    for members in _tree(torch.cat([shaped, weight * value], 1), tokens):
        logits = key[members] @ mean
        landmark, its_value, centre = (logits.softmax(0) @ x[members] for x in (key, value, shaped))
        variances = (shaped[members] - centre).square().sum(1)
        bias = logits.logsumexp(0) - landmark @ mean + (t.LIFT * logits.softmax(0) @ variances).clamp(max=t.MOST_LIFT)
        d, m = (variances.mean() ** (1 - t.STRAY) * variances.max() ** t.STRAY).sqrt(), variances.max().sqrt()
        size = (d.clamp(max=t.TIGHT) * (value[members] - value[some].mean(0)).square().sum(1).mean()).log() / 2
        doubt = torch.stack([size, t.SLOPE * d + t.STEEP * (m - t.KNEE).relu() - t.SLACK, t.BEND * d + t.ALARM])
        found.append((members, landmark, its_value, bias, doubt, variances))
    typical = torch.stack([cluster[5].mean() for cluster in found]).median()
    for *_, doubt, variances in found:
        doubt[1] += t.REACH * (variances.max() - t.OUTLIER * typical).relu().sqrt()
    order, pairs = torch.cat([cluster[0] for cluster in found]), 2 * _some(len(tokens) // 2, t.TOKENS)
    gaps = key[order[pairs]] - key[order[pairs + 1]]
    forms = (gaps.T @ gaps, torch.linalg.inv(covariance + t.RARITY_RIDGE * sphere))
    common, rare = (form / (form * (covariance + 1e-3 * sphere)).sum() for form in forms)
    return found, lambda q: ((q - mean) @ common.lerp(rare, t.RARITY) * (q - mean)).sum(1, keepdim=True).sqrt()


def _attend(query: Tensor, rows: Tensor, head: Any, index: Any, threshold: Any, most: int) -> Tensor:
    """Queries `rows` see the clusters whose scores are above the threshold exactly, and the others' landmarks."""
    (key, value, is_causal), (clusters, unusual), query = head, index, query[rows]
    keys, values, bias, doubts = (torch.stack([cluster[n] for cluster in clusters]) for n in range(1, 5))
    labels = torch.full((len(key),), len(clusters))  # the near keys get a label of their own
    for n, cluster in enumerate(clusters):
        labels[cluster[0]] = n
    logits, coarse = query @ key.T, query @ keys.T + bias
    logits = logits.masked_fill((torch.arange(len(key)) > rows[:, None]) & is_causal, -math.inf)
    estimate = torch.cat([coarse, logits[:, labels == len(clusters)]], 1).logsumexp(1, keepdim=True)
    scores, blocks = coarse + unusual(query) ** torch.arange(3) @ doubts.T, torch.arange(len(key)) // CLUSTER
    nearby = (blocks == blocks[-1]) | ((blocks - rows[:, None] // CLUSTER).abs() <= SCOUTED)
    scouted = logits.masked_fill(~((blocks == 0) | (nearby & (not is_causal))), -math.inf)
    own = labels.clamp(max=len(clusters) - 1)
    scores = scores.scatter_reduce(1, own.expand_as(logits), scouted + doubts[own, 0] + t.SCOUTING, "amax")
    scores = scores - estimate.maximum(scouted.amax(1, keepdim=True))
    chosen = ((scores > threshold) | (unusual(query) > t.STRANGE)) & (
        scores.argsort(1, descending=True).argsort(1) < most
    )
    is_exact = torch.cat([chosen, torch.ones_like(chosen[:, :1])], 1)[:, labels]
    both = torch.cat([logits.masked_fill(~is_exact, -math.inf), coarse.masked_fill(chosen, -math.inf)], 1)
    return both.softmax(1) @ torch.cat([value, values])


def _trial(query: Tensor, rows: Tensor, head: Any, index: Any, ceiling: float) -> Tensor:
    """The probes' mean squared output, and then their mean squared error at each rung of a ladder of thresholds."""
    key, value, is_causal = head
    future = (torch.arange(len(key)) > rows[:, None]) & is_causal
    exact = (query[rows] @ key.T).masked_fill(future, -math.inf).softmax(1) @ value
    ladder = [(exact.square().sum(1).mean().sqrt() * ceiling / t.RUNG**n).log() for n in range(t.RUNGS)]
    outs = [_attend(query, rows, head, index, threshold, len(key)) if index else exact for threshold in ladder]
    return torch.stack([exact, *(out - exact for out in outs)]).square().sum(2).mean(1)


def _threshold(trial: Tensor, ceiling: float, tolerance: float) -> Any:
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
        index = _clusters(query[_some(len(query), t.SHAPERS)], key, value, tokens)
        trial = _trial(query, _some(len(query), t.PROBES, seed=1), head, index, ceiling)
        return _attend(query, tokens, head, index, _threshold(trial, ceiling, method.tolerance), most)

    chunk, earlier, far, index = method.chunk, None, 0, ()
    outs = [(query @ key.T).masked_fill(tokens > tokens[:, None], -math.inf).softmax(1) @ value]
    for edge in (edge for edge in range(chunk + chunk // t.OVERLAP, len(key), chunk) if edge >= exact):
        kept = edge - chunk + _some(chunk, t.CAUSAL_SHAPERS)
        trial = _trial(query, kept[_some(len(kept), t.CAUSAL_PROBES, seed=edge)], head, index, ceiling)
        earlier = trial if earlier is None else trial.lerp(earlier, t.MEMORY)
        more, unusual = _clusters(query[kept], key, value, tokens[far : edge // chunk * chunk])
        index, far = (index[0] + more if index else more, unusual), edge // chunk * chunk
        threshold = _threshold(earlier, ceiling, method.tolerance)
        outs = [torch.cat(outs)[:edge], _attend(query, tokens[edge : edge + chunk], head, index, threshold, most)]
    return torch.cat(outs)
