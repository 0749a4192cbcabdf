"""`attend` and `scan` in operations that ONNX has, with no loop over the length."""

import math

import torch
from torch import Tensor

from kattn.runtime import widen

_CHUNK = 64


def logits(query: Tensor, key: Tensor, bias: Tensor | None, scale: float, is_causal: bool) -> Tensor:
    """[B, Hkv, H / Hkv, Lq, Lk]. Performer and Nystrom only ever have a long side against a short one."""
    found = widen(query).unflatten(1, (key.shape[1], -1)) @ widen(key)[:, :, None].mT * scale
    found = found if bias is None else found + bias[:, :, None, None]
    if not is_causal:
        return found
    rows, columns = (torch.arange(n, device=key.device) for n in found.shape[3:])
    return torch.where(columns <= rows[:, None] + (key.shape[2] - query.shape[2]), found, -math.inf)


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    projections: Tensor,
    bias: Tensor,
    past: tuple[Tensor, Tensor],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Running sums over chunks, in float64: its range of 700 nats stands in for the kernels' moving level."""
    dtype, length = query.dtype, query.shape[2]
    query, key, value = query.double().unflatten(1, (key.shape[1], -1)), key.double(), value.double()
    if projections.shape[1]:
        rows = projections.double().mT * math.sqrt(scale)
        query, key = query @ rows, key @ rows - (key * key).sum(3, keepdim=True) * (scale / 2)
    key, weight = key + bias.double()[..., None], past[1].double()[:, :, None]
    level = torch.maximum(key.amax(2, keepdim=True), weight).clamp(min=-1e30)
    query = query + level[:, :, None]
    peak = query.amax(4, keepdim=True)
    value = torch.cat([value, torch.ones_like(value[..., :1])], 3)
    start = torch.cat([past[0].double(), torch.ones_like(weight.mT)], 3) * (weight - level).exp().mT

    # The last token is repeated to fill the chunks, and a spare one keeps their count from being a special case.
    chunks = torch.arange(length // _CHUNK + 2, device=key.device)[:, None]
    places = (chunks * _CHUNK + torch.arange(_CHUNK, device=key.device)).clamp(max=length - 1)
    query, key, value = (query - peak).exp()[:, :, :, places], (key - level).exp()[:, :, places], value[:, :, places]
    sums = key.mT @ value
    before = torch.cat([start[:, :, None], sums], 2).cumsum(2)[:, :, chunks[:, 0]]
    totals = query @ before[:, :, None] + (query @ key[:, :, None].mT).tril() @ value[:, :, None]
    tokens = torch.arange(length, device=key.device)
    totals = totals[:, :, :, tokens // _CHUNK, tokens % _CHUNK].flatten(1, 2)
    total = totals[..., -1:]
    out = totals[..., :-1] / torch.where(total > 0, total, torch.ones_like(total))
    return out.to(dtype), (total.log() + peak.flatten(1, 2))[..., 0].to(past[1].dtype)
