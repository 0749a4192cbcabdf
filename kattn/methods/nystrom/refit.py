"""Make landmarks stand for the tokens nearest to them, and not only for themselves.

Tensors are [N, ...] for N query heads. Queries come scaled, and keys centred.
"""

import torch
from torch import Tensor

from kattn.ops.attend import attend_flat
from kattn.ops.groups import group_softmax, group_sums
from kattn.runtime import group_rows

_BALANCING_STEPS = 3
_TRACE = 1e-6  # of one query's attention; less is not worth matching


def refit(
    query: Tensor, key: Tensor, value: Tensor, marks: Tensor, query_labels: Tensor, key_labels: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean output around each query landmark in `marks`. For each key landmark, a key, a value and a bias."""
    count = marks.shape[1]
    shares, sizes = (group_sums(torch.ones_like(x, dtype=key.dtype), x, count) for x in (query_labels, key_labels))
    spread_marks, key_bias = _spread(query - group_rows(marks, query_labels), marks, key)
    summary, lse = attend_flat(spread_marks, key, value, key_bias)

    # Keys count by the attention that they receive, and so does their landmark.
    received = attend_flat(key, spread_marks, spread_marks, shares.log() - lse)[1] + key_bias
    weights, mass = group_softmax(received, key_labels, count)
    keys, values = (group_sums(weights[..., None] * x, key_labels, count) for x in (key, value))
    values = torch.where(sizes[..., None] > 0, values, value.mean(1, keepdim=True))
    logits, bias, wanted = marks @ keys.mT, sizes.clamp(min=_TRACE).log(), mass.exp() * (sizes > 0) + _TRACE
    for _ in range(_BALANCING_STEPS):
        bias = bias + (wanted / ((shares[:, None] @ (logits + bias[:, None]).softmax(-1))[:, 0] + _TRACE)).log()
    return summary, keys, values, bias


def _spread(offsets: Tensor, marks: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Landmarks and a bias that attend as queries scattered by `offsets` do on average.

    For Gaussian offsets, a key's log weight rises by half the variance of its logit against the attended key's. That
    overshoots once the normaliser follows the key, so it is damped to grow as the deviation.
    """
    covariance = offsets.mT @ offsets / offsets.shape[1]
    variance = torch.linalg.vecdot(key @ covariance, key)
    gain = (variance.mean(1, keepdim=True) + 1).rsqrt()
    return marks - attend_flat(marks, key, key)[0] @ covariance * gain[..., None], variance * gain / 2
