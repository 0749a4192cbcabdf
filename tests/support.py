"""Inputs and comparisons that the tests share."""

import torch

import kattn

# Small chunks and no fallback, so that short inputs span several chunks and use landmarks.
REFINED = kattn.Refined(0.15, fallback=False, chunk=64)


def error(actual, expected):
    return float(((actual.double() - expected.double()).norm() / expected.double().norm()).detach())


def assert_near(actual, expected, bound=2e-5):
    assert actual.shape == expected.shape
    assert error(actual, expected) <= bound  # a NaN fails too


def gaussian(length=200, *, batch=2, heads=2, kv_heads=None, dim=16, value_dim=None, queries=None, **to):
    kv_heads = kv_heads or heads
    shapes = [(heads, queries or length, dim), (kv_heads, length, dim), (kv_heads, length, value_dim or dim)]
    return [torch.randn(batch, *shape).to(**to) for shape in shapes]


def clustered(length=200, *, topics=6, noise=0.1, local=False, run=1, dtype=torch.float32, device="cpu", **shape):
    """Tokens drawn around a few topics, as trained models' are. If `local`, every 64 keys have only two of them.

    Each `run` of queries asks about one.
    """
    tensors = gaussian(length, **shape)
    topic = torch.randint(topics, (max(x.shape[2] for x in tensors),))
    asked = topic.repeat_interleave(run)[: len(topic)]
    if local:
        runs = torch.arange(len(topic) // 64 * 2 + 2).view(-1, 2).repeat(1, 32) % topics
        topic = runs.gather(1, torch.rand(runs.shape).argsort(1)).flatten()[: len(topic)]
    centres = [torch.randn(*x.shape[:2], topics, x.shape[3]) for x in tensors]
    return [
        (c[:, :, own[-x.shape[2] :]] + noise * x).to(device, dtype)
        for c, x, own in zip(centres, tensors, (asked, topic, topic))
    ]


def with_gradients(fn, tensors):
    """The output, then the gradients of a fixed random projection of it."""
    leaves = [x.detach().clone().requires_grad_() for x in tensors]
    out = fn(*leaves)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, weights)]
