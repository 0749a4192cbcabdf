import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import kattn
from tests.methods.softmax import Softmax
from tests.support import assert_near

MASKS = ["none", "flag", "padding", "causal", "last", "padded causal", "both padded", "dense", "by head", "bias"]
READ = MASKS[:7]


def mask_of(kind, leading, queries, keys, fill):
    shape = (*leading[:-1], 1) if len(leading) > 1 else ()
    padding, full = torch.rand(*shape, 1, keys) > 0.3, torch.ones(queries, keys, dtype=torch.bool)
    allowed = {
        "padding": padding,
        "causal": full.tril(),
        "last": full.tril(max(keys - queries, 0)),
        "padded causal": full.tril() & padding,
        "both padded": padding & (torch.rand(*shape, queries, 1) > 0.3),
        "dense": torch.rand(*leading, queries, keys) > 0.5,
        "by head": torch.rand(*leading, 1, keys) > 0.5,
    }.get(kind)
    if kind == "bias":
        return torch.randn(queries, keys).double()
    return (
        allowed if allowed is None or fill is None else torch.zeros(allowed.shape).double().masked_fill(~allowed, fill)
    )


@settings(max_examples=200)
@given(
    leading=st.sampled_from([(), (4,), (2, 4), (1, 4), (2, 3, 4)]),
    sharing=st.sampled_from(["none", "grouped", "one head", "no batch"]),
    lengths=st.tuples(st.integers(1, 9), st.integers(1, 9)) | st.just((7, 7)),
    kind=st.sampled_from(MASKS),
    fill=st.sampled_from([None, -math.inf, -1e4, torch.finfo(torch.float64).min]),
    scale=st.sampled_from([None, 0.7, -0.5]),
    seed=st.integers(0, 99),
)
def test_it_means_what_sdpa_means(leading, sharing, lengths, kind, fill, scale, seed):
    torch.manual_seed(seed)
    shared = {"grouped": (*leading[:-1], 2), "one head": (*leading[:-1], 1), "no batch": leading[-1:]}
    of_keys = shared.get(sharing, leading) if leading else ()
    shapes = [(*leading, lengths[0], 4), (*of_keys, lengths[1], 4), (*of_keys, lengths[1], 3)]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    options = {"is_causal": kind == "flag", "scale": scale, "enable_gqa": sharing == "grouped" and bool(leading)}
    mask = mask_of(kind, leading, *lengths, fill)
    expected = F.scaled_dot_product_attention(*tensors, mask, **options)
    Softmax.calls.clear()
    out = kattn.scaled_dot_product_attention(*tensors, mask, **options, method=Softmax())
    torch.testing.assert_close(out, expected)
    weights = torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(x, tensors, weights) for x in (out, expected)))
    if kind in READ and scale != -0.5 and lengths[0] <= lengths[1]:
        assert Softmax.calls


@pytest.mark.parametrize("is_causal", [False, True])
def test_masks_reach_the_method_as_padding_and_causality(is_causal):
    tensors, real = torch.randn(3, 2, 2, 300, 8), torch.arange(300) < torch.tensor([[300], [200]])
    allowed = real[:, None, None] & torch.ones(300, 300).bool().tril(0 if is_causal else 300)
    expected = kattn.attention(*tensors, "performer", key_mask=real, is_causal=is_causal)
    for mask in (allowed, torch.zeros(2, 2, 300, 300).masked_fill(~allowed, -math.inf)):
        assert_near(kattn.scaled_dot_product_attention(*tensors, mask, method="performer"), expected)


def test_what_a_method_refuses_is_exact():
    tensors = torch.randn(3, 1, 2, 100, 8)
    out = kattn.scaled_dot_product_attention(*tensors, is_causal=True, method=kattn.Nystrom(8))
    assert torch.equal(out, F.scaled_dot_product_attention(*tensors, is_causal=True))


def test_dropout_applies_and_keeps_the_mean():
    query, value = torch.zeros(500, 1, 8, 4), torch.ones(500, 1, 8, 4)
    out = kattn.scaled_dot_product_attention(query, query, value, dropout_p=0.5, method="performer")
    assert out.std() > 0.2 and abs(out.mean() - 1) < 0.05


@pytest.mark.parametrize("tokens_first", [False, True])
def test_the_output_is_laid_out_as_sdpas(tokens_first):
    x = torch.randn(2, 80, 3, 8).transpose(1, 2) if tokens_first else torch.randn(2, 3, 80, 8)
    out = kattn.scaled_dot_product_attention(x, x, x, method=kattn.Nystrom(8))
    assert out.stride() == F.scaled_dot_product_attention(x, x, x).stride()


@pytest.mark.parametrize("mask", [torch.ones(5, 9).bool(), torch.ones(3, 2, 9, 9).bool(), torch.ones(9, 9).long()])
def test_what_sdpa_refuses_is_refused(mask):
    with pytest.raises(RuntimeError):
        kattn.scaled_dot_product_attention(*torch.randn(3, 2, 2, 9, 4), mask, method="performer")
