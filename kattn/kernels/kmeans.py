"""Lloyd's k-means, for a batch of point sets."""

import numpy as np
import torch
from torch import Tensor

from kattn.ops.groups import group_sums
from kattn.ops.onednn import inner_products
from kattn.ops.runtime import spans, tile_elements


def sample(length: int, count: int, device: torch.device, seed: int = 0) -> Tensor:
    """Up to `count` positions, one at random from each equal stretch: even, yet in step with no pattern."""
    edges = np.linspace(0, length, min(count, length) + 1).astype(np.int64)
    return torch.from_numpy(np.random.default_rng(seed).integers(edges[:-1], edges[1:])).to(device)


@torch.no_grad()
def kmeans(points: Tensor, count: int, metric: Tensor, iterations: int) -> Tensor:
    """Labels [N, L] below `count` for `points` [N, L, D], by the distance (x - c)ᵀ metric (x - c)."""
    centres = points[:, sample(points.shape[1], count, points.device)]
    for step in range(iterations - 1):
        half = points[:, step % 2 :: 2]  # as good as all of them for moving the centres
        labels = _nearest(half, centres, metric)
        sizes = group_sums(torch.ones_like(half[..., 0]), labels, count)[..., None]
        centres = torch.where(sizes > 0, group_sums(half, labels, count) / sizes, centres)
    return _nearest(points, centres, metric)


def _nearest(points: Tensor, centres: Tensor, metric: Tensor) -> Tensor:
    pulled = centres @ metric
    offsets = torch.linalg.vecdot(pulled, centres).mul_(-0.5)
    step = max(2 * tile_elements(points.device) // centres.shape[1], 1)
    labels = points.new_empty(points.shape[:2], dtype=torch.long)
    for sets in spans(len(points), 1 if points.shape[1] > step // 8 else step // points.shape[1]):
        for part in spans(points.shape[1], step):
            labels[sets, part] = _argmax(inner_products(points[sets, part], pulled[sets], offsets[sets]))
    return labels


def _argmax(scores: Tensor) -> Tensor:
    count = scores.shape[-1]
    if scores.device.type != "cpu" or scores.dtype != torch.float32:
        return scores.argmax(-1)
    # A CPU's amax is ten times as fast as its argmax, so let each score carry its index in its lowest bits.
    low = (1 << (count - 1).bit_length()) - 1
    scores.view(torch.int32).bitwise_and_(~low).bitwise_or_(torch.arange(count, dtype=torch.int32))
    return (scores.amax(-1).view(torch.int32) & low).clamp_(max=count - 1).long()  # a NaN carries no index
