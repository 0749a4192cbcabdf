"""Performer from dense matrices, for one unpadded head."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn.methods.reference import in_window, weighted


def _log_features(x: Tensor, projections: Any, kind: str) -> Tensor:
    x = x / x.shape[1] ** 0.25
    if kind == "elu":
        return (torch.nn.functional.elu(x) + 1).clamp(min=1e-300).log() - math.log(x.shape[1]) / 2
    if kind == "learned":  # its starting point
        return (x @ projections[0, :-2, :-1].T).log_softmax(1)
    logs = (x @ projections.T).relu().add(1e-3).log() if kind == "relu" else x @ projections.T - _half_squares(x)
    return logs - math.log(len(projections)) / 2


def _half_squares(x: Tensor) -> Tensor:
    return x.square().sum(1, keepdim=True) / 2


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool) -> Tensor:
    """Choromanski et al. 2021, attention weights from the positive features of FAVOR+, or from others."""
    projections = method.draw(query.shape[1])
    projections = None if projections is None else projections.to(query)
    if not is_causal:
        key = key - key.mean(0)
    logits = torch.full((len(query), len(key)), -math.inf).to(query)
    if method.features:  # summed in log space, or large logits would defeat even float64
        queries, keys = (_log_features(x, projections, method.map) for x in (query, key))
        logits = (queries[:, None] + keys).logsumexp(-1)
    if method.window:
        near = in_window(len(query), len(key), method.window, is_causal).to(query.device)
        logits = torch.where(near, query @ key.T / math.sqrt(query.shape[1]), logits)
    return weighted(logits, value, is_causal)
