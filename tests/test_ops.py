"""The primitives against dense formulas, through every kernel and across tile edges."""

import math

import pytest
import torch
import torch.nn.functional as F

from kattn.backends.torch import tiled
from kattn.ops.attend import attend, merge, weigh
from kattn.ops.groups import group_softmax
from kattn.ops.linear import linear
from kattn.ops.window import window_attention
from tests.support import assert_near, gaussian, with_gradients


def joined(out, lse):
    return torch.cat([out, lse[..., None]], -1)


def dense(query, key, value, bias, causal):
    key, value, bias = (x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value, bias))
    logits = query.double() @ key.mT * 0.3 + bias[:, :, None]
    if causal:
        logits = logits + torch.full_like(logits, -math.inf).triu(1 + key.shape[2] - query.shape[2])
    return joined(logits.softmax(-1) @ value, logits.logsumexp(-1))


@pytest.mark.parametrize(("causal", "queries"), [(True, 150), (False, 150), (False, 7)])
@pytest.mark.parametrize("value_dim", [16, 5])
@pytest.mark.parametrize("tile", [2**11, 2**20])
def test_attend_and_its_gradients(causal, queries, value_dim, tile, device, monkeypatch):
    monkeypatch.setattr(tiled, "tile_elements", lambda _: tile)
    tensors = gaussian(150, heads=4, kv_heads=2, queries=queries, value_dim=value_dim, device=device)
    tensors.append(torch.randn(2, 2, 150, device=device).index_fill(2, torch.arange(20, 90, device=device), -math.inf))
    results = with_gradients(lambda *x: joined(*attend(*x, scale=0.3, is_causal=causal)), tensors)
    for ours, theirs in zip(results, with_gradients(lambda *x: dense(*x, causal), tensors)):
        assert_near(ours, theirs)


@pytest.mark.parametrize("hidden", [0, 60, 100])
def test_merging_parts_gives_the_whole(hidden, device):
    tensors = gaussian(100, device=device)
    bias = torch.zeros(2, 1, 100, device=device)
    bias[1, :, :hidden] = -math.inf

    def in_parts(query, key, value, cuts):
        out, lse = merge(
            *(attend(query, *x, scale=0.3) for x in zip(*(x.tensor_split(cuts, 2) for x in (key, value, bias))))
        )
        assert (lse[1] == -math.inf).all() == (hidden == 100)
        return out

    results = with_gradients(lambda *x: in_parts(*x, [30, 50]), tensors)
    for ours, theirs in zip(results, with_gradients(lambda *x: attend(*x, bias, scale=0.3)[0], tensors)):
        assert_near(ours, theirs)


@pytest.mark.parametrize(("before", "after"), [(9, 0), (70, 70), (600, 0)])
@pytest.mark.parametrize("length", [128, 333])
@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
def test_window(before, after, length, backend, device):
    tensors = gaussian(length, heads=4, kv_heads=2, device=device)
    positions = torch.arange(length, device=device)
    key_mask, ids = torch.rand(2, length, device=device) > 0.2, (positions // 100).expand(2, -1)
    gaps = positions[:, None] - positions
    mask = (gaps <= before) & (gaps >= -after) & key_mask[:, None] & (ids[:, :, None] == ids[:, None])
    real = key_mask[:, None, :, None]
    options = {"before": before, "after": after, "scale": 0.25, "key_mask": key_mask, "segment_ids": ids}
    expected = with_gradients(
        lambda *x: F.scaled_dot_product_attention(*x, mask[:, None], enable_gqa=True) * real, tensors
    )
    for ours, theirs in zip(with_gradients(lambda *x: window_attention(*x, **options) * real, tensors), expected):
        assert_near(ours, theirs)


def test_gradients_where_one_logit_has_all_the_weight():
    logits = torch.tensor([[0.3, -80.0, 1.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: weigh(x[:, :2], torch.eye(2, dtype=x.dtype)), logits)
    assert torch.autograd.gradcheck(lambda x: group_softmax(x, torch.tensor([[0, 0, 2]]), 3), logits)


@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
@pytest.mark.parametrize(("dim", "value_dim"), [(16, 16), (24, 40), (80, 33), (256, 256)])
@pytest.mark.parametrize(("causal", "queries"), [(True, 301), (True, 45), (False, 7)])
def test_attend_on_each_backend(backend, dim, value_dim, causal, queries):
    tensors = gaussian(301, heads=6, kv_heads=2, queries=queries, dim=dim, value_dim=value_dim)
    tensors.append(torch.randn(2, 2, 301).index_fill(2, torch.arange(20, 190), -math.inf))
    results = with_gradients(lambda *x: joined(*attend(*x, scale=0.3, is_causal=causal)), tensors)
    for ours, theirs in zip(results, with_gradients(lambda *x: dense(*x, causal), tensors)):
        assert_near(ours, theirs, 1e-5)
    out, lse = attend(*tensors[:3], torch.full((1, 1, 301), -math.inf), scale=0.3, is_causal=causal)
    assert not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
@pytest.mark.parametrize("shape", [(1, 1, 1), (203, 70, 300), (50, 32, 7)], ids=str)
def test_linear_on_each_backend(backend, shape):
    rows, columns, offsets = (
        torch.randn(2, shape[0], shape[2]),
        torch.randn(2, shape[2], shape[1]).mT,
        torch.randn(2, shape[1]),
    )
    assert_near(linear(rows, columns, offsets), rows.double() @ columns.double().mT + offsets[:, None], 1e-6)
