"""Each method's dense reference, in float64, for a batch of heads."""

import importlib

import torch


def reference(query, key, value, method, is_causal=False, **options):
    folder = "" if method.is_exact else f".{method.name}"
    formula = importlib.import_module(f"kattn.methods{folder}.reference").attention
    group = query.shape[1] // key.shape[1]
    rows = [
        torch.stack([formula(q[h], k[h // group], v[h // group], method, is_causal, **options) for h in range(len(q))])
        for q, k, v in zip(query.double(), key.double(), value.double())
    ]
    return torch.stack(rows)
