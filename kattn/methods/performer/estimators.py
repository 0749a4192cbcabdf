"""Estimates of bidirectional softmax attention that look at the whole sequence first, or whose features have signs.

All rest on exp(q·k) = E exp(w·q - |q|²/2) exp(w·k - |k|²/2), for standard normal w. Tensors are [B, H, L, D], in fp32
or wider, with as many key heads as query heads. The logits are plain products, and the keys come centred.
"""

import math

import torch
from torch import Tensor

from kattn.approx.kmeans import kmeans, metric_root
from kattn.ops.attend import attend
from kattn.ops.groups import group_means
from kattn.ops.masks import masked_mean

_REACH = 100.0  # the norm of stretched queries, against unit noise; more would lose the logits to rounding
_TINY = 1e-12


def mean_square(x: Tensor, mask: Tensor | None) -> Tensor:
    """[B, H, 1, 1]"""
    return masked_mean(x.square().sum(-1, keepdim=True), mask)


def centre_queries(query: Tensor, key: Tensor, pooled: Tensor | None) -> tuple[Tensor, Tensor]:
    """The queries less their mean, and the mean's logits [B, H, Lk], which then need no estimating."""
    mean = masked_mean(query, pooled)
    return query - mean, (key @ mean.mT)[..., 0]


def equalise(query: Tensor, key: Tensor, pooled: Tensor | None, real: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same logits from queries and keys of equal size, which minimises |q + k|² and with it the variance."""
    ratio = ((mean_square(key, real) + _TINY) / (mean_square(query, pooled) + _TINY)) ** 0.25
    return query * ratio, key / ratio


def optimal(projections: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """FAVOR++ (Likhosherstov et al. 2022): projections, and their log weights, for a mean |q + k|² of `spread`."""
    dim = projections.shape[1]
    a = (1 - (((2 * spread + dim).square() + 8 * dim * spread).sqrt() + 2 * spread + dim) / (2 * dim)) / 8
    return projections * (1 - 4 * a).sqrt(), 2 * a[..., 0] * projections.square().sum(1)


def stretch(shaping: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same logits from keys that are small beside the noise. The centred queries of `shaping` set the scale."""
    root, eye = metric_root(key), torch.eye(key.shape[3], dtype=key.dtype, device=key.device)
    turned = shaping @ root
    gain = _REACH * (mean_square(turned, None) + _TINY).rsqrt()
    key, turned = key @ (torch.linalg.solve_triangular(root.mT, eye, upper=True) / gain), turned * gain
    return turned, turned if query is shaping else query @ root * gain, key


def around(queries: Tensor, noise: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Projections drawn around the centres of the queries' clusters, and their log importance weights.

    The proposal is a mixture of unit normals, as in Zheng et al. 2022, "Linear Complexity Randomized Self-attention".
    """
    points, count = queries.flatten(0, 1), len(noise)
    centres = group_means(points, kmeans(points, count, None, 8, seed), count)[0].unflatten(0, queries.shape[:2])
    projections = centres + noise
    density = attend(projections, centres, centres[..., :1], centres.square().sum(-1) / -2, scale=1.0)[1]
    return projections, math.log(count) - density


def trigonometric(
    query: Tensor, key: Tensor, value: Tensor, frequencies: Tensor, mask: Tensor | None, tilt: Tensor | None
) -> Tensor:
    """exp(q·k) = exp(|q|²/2) exp(|k|²/2) E cos(w·(q - k)): Rahimi and Recht 2007. The normaliser can be near zero."""
    logits = key.square().sum(-1) / 2 + (0 if tilt is None else tilt)
    logits = logits if mask is None else torch.where(mask[:, None], logits, -math.inf)
    weights = (logits - logits.detach().amax(2, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)).exp()
    queries, keys = (torch.cat([x.cos(), x.sin()], -1) for x in (query @ frequencies.T, key @ frequencies.T))
    keys = keys * weights[..., None]
    total = queries @ keys.sum(2)[..., None]
    return queries @ (keys.mT @ value) / torch.where(total == 0, 1, total)
