"""Each method's dense reference, in float64, for a batch of heads."""

import torch

import kattn
from kattn.methods.nystrom.reference import attention as nystrom
from kattn.methods.performer.reference import attention as performer
from kattn.methods.reference import attention as exact
from kattn.methods.refined.reference import attention as refined


def reference(query, key, value, method, is_causal=False, **options):
    formula = {kattn.Performer: performer, kattn.Nystrom: nystrom, kattn.Refined: refined}.get(type(method), exact)
    group = query.shape[1] // key.shape[1]
    rows = [
        torch.stack([formula(q[h], k[h // group], v[h // group], method, is_causal, **options) for h in range(len(q))])
        for q, k, v in zip(query.double(), key.double(), value.double())
    ]
    return torch.stack(rows)
