"""The primitives against dense formulas, through every kernel and across tile edges."""

import math

import pytest
import torch
import torch.nn.functional as F

from kattn.backends.torch import tiled
from kattn.ops.attend import attend, merge, weigh
from kattn.ops.groups import extremes, group_softmax, head_means
from kattn.ops.inverse import inverse
from kattn.ops.linear import greatest, linear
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
@pytest.mark.parametrize(("causal", "queries"), [(True, 301), (True, 45), (False, 7), (False, 50), (False, 190)])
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
    expected = rows.double() @ columns.double().mT + offsets[:, None]
    assert_near(linear(rows, columns, offsets), expected, 1e-6)
    assert torch.equal(greatest(rows, columns, offsets), expected.argmax(2))


@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
@pytest.mark.parametrize(("queries", "keys"), [(40, 301), (301, 40), (301, 301)])
@pytest.mark.parametrize(("dim", "value_dim"), [(48, 34), (15, 7)])
def test_bf16_is_only_rounded_on_each_backend(backend, queries, keys, dim, value_dim):
    tensors = gaussian(keys, heads=4, kv_heads=2, queries=queries, dim=dim, value_dim=value_dim, dtype=torch.bfloat16)
    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    ours = with_gradients(lambda *x: attend(*x, scale=0.3)[0], tensors)
    theirs = with_gradients(lambda *x: attend(*(y.float() for y in x), scale=0.3)[0].bfloat16(), tensors)
    assert torch.equal(ours[0], theirs[0])
    for found, expected in zip(ours[1:], theirs[1:]):
        assert_near(found, expected, 4e-3)  # the backward pass reads a rounded output


@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
@pytest.mark.parametrize(("size", "iterations"), [(1, 1), (20, 3), (70, 6)])
def test_inverse_on_each_backend(backend, size, iterations):
    def plain(a, z):
        a, z, eye = a.double(), z.double(), torch.eye(size)
        for _ in range(iterations):
            z = z @ (13 * eye - a @ z @ (15 * eye - a @ z @ (7 * eye - a @ z))) / 4
        return z

    matrix = (3 * torch.randn(3, size, size)).softmax(2) * 0.9
    tensors = [matrix, matrix.mT / 4]
    for ours, theirs in zip(
        with_gradients(lambda *x: inverse(*x, iterations), tensors), with_gradients(plain, tensors)
    ):
        assert_near(ours, theirs, 1e-4)


@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [5, 70])
def test_means_and_extremes_on_each_backend(backend, dtype, dim):
    x, labels = torch.randn(2, 90, 3, dim).to(dtype).transpose(1, 2), torch.randint(1, 8, (2, 90))
    members = F.one_hot(labels)[:, None, :, :7].mT.double()  # the first group is empty, and label 7 is left out
    means, sizes = head_means(x, labels, 7)
    assert torch.equal(sizes.double(), members.sum(3, keepdim=True).expand_as(sizes))
    assert_near(means, members @ x.double() / sizes.clamp(min=1), 1e-6)
    for mask in (None, labels > 4, labels < 0):
        hidden = torch.zeros(2, 1, 90, 1, dtype=torch.bool) if mask is None else ~mask[:, None, :, None]
        low, high = extremes(x, mask)
        assert torch.equal(low, x.masked_fill(hidden, math.inf).amin(2, keepdim=True))
        assert torch.equal(high, x.masked_fill(hidden, -math.inf).amax(2, keepdim=True))
