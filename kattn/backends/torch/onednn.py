"""Large fp32 products on AMD processors, where oneDNN is twice as fast as the MKL behind `@` and SDPA."""

import math

import torch
from torch import Tensor

from kattn.backends.torch.fused import onednn_linear
from kattn.runtime import LOG2E, needs_grad, spans

_CPU = torch.cpu.get_capabilities()
FASTER = bool(
    torch.backends.mkldnn.is_available()
    and torch.backends.mkl.is_available()
    and str(_CPU.get("cpu_name")).startswith("AMD")
    and _CPU.get("avx512_f")
)
_TILE = 2**21
_MOST_KEYS = 8192  # beyond this a tile has too few rows to pay for packing the keys


def applies(x: Tensor) -> bool:
    return FASTER and x.device.type == "cpu" and x.dtype == torch.float32


def linear(rows: Tensor, columns: Tensor, offsets: Tensor | None = None) -> Tensor:
    """rows columnsᵀ + offsets for [N, m, D], [N, n, D] and [N, n]."""
    large = applies(rows) and len(rows) == 1 and rows.shape[1] * columns.shape[1] >= 2**16
    if large and not needs_grad(rows, columns):
        return onednn_linear(rows[0], columns[0], None if offsets is None else offsets[0])[None]
    return rows @ columns.mT if offsets is None else (rows @ columns.mT).add_(offsets[:, None])


def speedup(key: Tensor) -> float:
    """About how much faster than SDPA `attend` is on `key` [..., L, D], given enough queries."""
    return 1.4 if applies(key) and 512 <= key.shape[-2] <= _MOST_KEYS else 1.0


def wins(query: Tensor, key: Tensor) -> bool:
    pairs = query.shape[1] // key.shape[1] * query.shape[2] * key.shape[2]
    return speedup(key) > 1 and query.shape[2] >= 128 and pairs >= _TILE // 2


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    """`attend`, one key head and one tile of rows at a time."""
    batch, heads, keys, _ = key.shape
    query = query.unflatten(1, (heads, -1))
    group, length = query.shape[2:4]
    out, lse = query.new_empty(*query.shape[:-1], value.shape[-1]), query.new_empty(query.shape[:-1])
    step = max(_TILE // (keys * group) // 64, 1) * 64
    step = min(step, 256) if is_causal else step
    future = query.new_full((step, step), -math.inf).triu_(1) if is_causal else None
    for b in range(batch):
        for h in range(heads):
            k, v = key[b, h] * (scale * LOG2E), value[b, h].T.contiguous()
            offsets = None if bias is None else bias.expand(key.shape[:3])[b, h] * LOG2E
            for rows in spans(length, step):
                seen, count = slice(rows.stop if is_causal else None), rows.stop - rows.start
                logits = onednn_linear(query[b, h, :, rows], k[seen], None if offsets is None else offsets[seen])
                if future is not None:
                    logits[:, :, rows] += future[:count, :count]
                peak = logits.amax(-1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
                total = logits.sub_(peak).exp2_().sum(-1, keepdim=True)
                torch.div(onednn_linear(logits, v[:, seen]), total.clamp(min=1), out=out[b, h, :, rows])
                torch.add(total.log_(), peak, alpha=1 / LOG2E, out=lse[b, h, :, rows, None])
    return out.flatten(1, 2), lse.flatten(1, 2)
