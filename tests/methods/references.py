"""Each method's dense reference, in float64, for a batch of heads."""

import importlib

import torch

from kattn.methods.hybrid.reference import method_of


def reference(query, key, value, method, is_causal=False, **options):
    def formula(q, k, v, key_head):
        own = method_of(method, key_head) if method.name == "hybrid" else method
        folder = "" if own.is_exact else f".{own.name}"
        return importlib.import_module(f"kattn.methods{folder}.reference").attention(q, k, v, own, is_causal, **options)

    group = query.shape[1] // key.shape[1]
    rows = [
        torch.stack([formula(q[h], k[h // group], v[h // group], h // group) for h in range(len(q))])
        for q, k, v in zip(query.double(), key.double(), value.double())
    ]
    return torch.stack(rows)
