"""Dense float64 formulas, as the papers write them, with kattn's documented guards. One unpadded head each."""

import math

import torch

import kattn


def _softmax(logits, value, is_causal):
    if is_causal:
        logits = logits + torch.full_like(logits, -math.inf).triu(logits.shape[1] - logits.shape[0] + 1)
    return logits.softmax(1) @ value


def exact(query, key, value, method, is_causal):
    return _softmax(query @ key.T / math.sqrt(query.shape[1]), value, is_causal)


def _log_features(x, projections, kind):
    x = x / x.shape[1] ** 0.25
    if kind == "elu":
        return (torch.nn.functional.elu(x) + 1).clamp(min=1e-300).log() - math.log(x.shape[1]) / 2
    if kind == "learned":  # its starting point
        return (x @ projections[0, :-2, :-1].T).log_softmax(1)
    logs = (x @ projections.T).relu().add(1e-3).log() if kind == "relu" else x @ projections.T - _half_squares(x)
    return logs - math.log(len(projections)) / 2


def _half_squares(x):
    return x.square().sum(1, keepdim=True) / 2


def _in_window(queries, keys, window, is_causal):
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    if is_causal:
        return (j < 4) | (j > i + keys - queries - window)
    start = (i - window // 2).clamp(0, max(keys - window, 0))
    return (j >= start) & (j < start + window)


def performer(query, key, value, method, is_causal):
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
        near = _in_window(len(query), len(key), method.window, is_causal).to(query.device)
        logits = torch.where(near, query @ key.T / math.sqrt(query.shape[1]), logits)
    return _softmax(logits, value, is_causal)


def nystrom(query, key, value, method, is_causal):
    """Xiong et al. 2021: three softmax kernels around an iterated pseudo-inverse."""
    count, scale = method.landmarks, query.shape[1] ** -0.5
    if min(len(query), len(key)) <= count:
        return exact(query, key, value, method, is_causal)

    def landmarks(x):
        segment = torch.arange(len(x)) * count // len(x)
        return torch.stack([x[segment == s].mean(0) for s in range(count)])

    def kernel(a, b):
        return (a @ b.T * scale).softmax(1)

    query_marks, key_marks = landmarks(query), landmarks(key)
    a, eye = kernel(query_marks, key_marks), torch.eye(count).to(query)
    z = a.T / (torch.linalg.matrix_norm(a, 1) * torch.linalg.matrix_norm(a, math.inf))
    for _ in range(method.iterations):
        z = z @ (13 * eye - a @ z @ (15 * eye - a @ z @ (7 * eye - a @ z))) / 4
    mean = value.mean(0)
    out = mean + kernel(query, key_marks) @ z @ kernel(query_marks, key) @ (value - mean)
    return out.clamp(value.amin(0), value.amax(0))


def reference(query, key, value, method, is_causal=False):
    formula = {kattn.Performer: performer, kattn.Nystrom: nystrom}.get(type(method), exact)
    group = query.shape[1] // key.shape[1]
    rows = [
        torch.stack([formula(q[h], k[h // group], v[h // group], method, is_causal) for h in range(len(q))])
        for q, k, v in zip(query.double(), key.double(), value.double())
    ]
    return torch.stack(rows)
