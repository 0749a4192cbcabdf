import functools

import pytest
import torch
import torch.nn.functional as F

import kattn
from kattn.approx.projections import PROJECTIONS, draw_projections
from tests.methods.references import reference
from tests.support import assert_near, clustered, gaussian, with_gradients

METHOD = kattn.Performer(features=32)


@pytest.mark.parametrize("kind", PROJECTIONS)
def test_the_kernel_estimate_is_unbiased(kind):
    pairs = torch.eye(8)[:, None] * torch.tensor([0.4, -0.4])[:, None]  # along each axis, where QR's signs show
    draws = torch.stack([draw_projections(kind, 16, 8, seed) for seed in range(1000)])
    x = pairs.flatten(0, 1)
    estimates = (2 * draws @ x.T - x.square().sum(1)).exp().mean((0, 1))
    assert (estimates / x.square().sum(1).exp() - 1).abs().max() < 0.03


def test_blocks_of_projections_are_orthogonal():
    block = draw_projections("orthogonal", 20, 8, seed=0)[8:16]
    gram = block @ block.T
    assert_near(gram, gram.diagonal().diag(), 1e-6)


def test_seeds_differ_and_projections_can_be_supplied():
    tensors, other = gaussian(), kattn.Performer(features=32, seed=1)
    assert not torch.allclose(kattn.attention(*tensors, METHOD), kattn.attention(*tensors, other), atol=1e-2)
    assert torch.equal(kattn.attention(*tensors, METHOD, projections=other.draw(16)), kattn.attention(*tensors, other))


@pytest.mark.parametrize("causal", [False, True])
def test_projections_get_gradients(causal, device):
    tensors = [
        *gaussian(100, queries=80, dim=4, dtype=torch.float64, device=device),
        METHOD.draw(4).to(device, torch.float64),
    ]

    def run(query, key, value, projections):
        return kattn.attention(query, key, value, METHOD, is_causal=causal, projections=projections)

    assert torch.autograd.gradcheck(run, [x.requires_grad_() for x in tensors], fast_mode=True)


def test_keys_that_keep_rising_above_the_stabiliser(device):
    query, key, value = gaussian(150, device=device)
    tensors = [query, key * torch.linspace(25, 1, 150, device=device)[:, None], value]
    expected = with_gradients(lambda *x: reference(*x, METHOD, True), tensors)
    for ours, theirs in zip(with_gradients(lambda *x: kattn.attention(*x, METHOD, is_causal=True), tensors), expected):
        assert_near(ours, theirs, 1e-3)


def test_not_one_bit_depends_on_later_keys(device):
    query, key, value = gaussian(device=device)
    smaller = torch.cat([key[:, :, :100] * 20, key[:, :, 100:]], 2)  # far likelier than those before: they end a chunk
    outs = [
        kattn.attention(query[:1, :1], k[:1, :1], value[:1, :1], METHOD, is_causal=True) for k in (key * 20, smaller)
    ]
    assert torch.equal(outs[0][:, :, :100], outs[1][:, :, :100])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("method", ["performer:window=150", "performer:window=150,map=learned"])
def test_a_window_that_covers_the_real_tokens_is_exact(method, causal, device):
    options = {"key_mask": (torch.arange(200) >= 50).expand(2, -1), "is_causal": causal}
    tensors = gaussian(device=device)
    assert_near(kattn.attention(*tensors, method, **options), kattn.attention(*tensors, "exact", **options))


TRIGONOMETRIC = kattn.Performer(4096, map="trigonometric", balance=True)


def test_trigonometric_features_converge_and_ignore_padding_and_other_rows():
    """Apart from the contract, whose logits would bring their normaliser to zero."""
    query, key, value = gaussian(dtype=torch.float64)
    tensors, mask = [query / 3, key / 3, value], torch.arange(200) < torch.tensor([[150], [0]])
    alone = [x[:1, :, :150] for x in tensors]
    expected = kattn.attention(*alone, TRIGONOMETRIC)
    assert_near(expected, kattn.attention(*alone, "exact"), 0.03)
    padded = [torch.where(mask[:, None, :, None], x, torch.nan).requires_grad_() for x in tensors]
    out = kattn.attention(*padded, TRIGONOMETRIC, key_mask=mask, query_mask=mask)
    assert_near(out[:1, :, :150], expected, 1e-10)
    assert not out[1].any() and all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), padded))
    small = [x[:, :, :20].clone().requires_grad_() for x in alone]
    assert torch.autograd.gradcheck(lambda *x: kattn.attention(*x, TRIGONOMETRIC), small, fast_mode=True)


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("performer:map=cubic", "must be one of"),
        ("performer:features=0", "at least 1"),
        ("performer:features=7,map=hyperbolic", "pairs"),
        ("performer:window=8,map=sampled", "takes no window"),
        ("performer:map=relu,balance=true", "does not apply"),
        ("performer:map=optimal", "cannot be causal"),
        ("performer:balance=true", "cannot be causal"),
    ],
)
def test_options_that_do_not_go_together(spelling, message):
    with pytest.raises(ValueError, match=message):
        kattn.attention(*gaussian(), spelling, is_causal=True)


@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 2, 9, 70])
def test_a_window_over_rows_padded_on_the_right_on_each_backend(backend, causal, window):
    method, tensors = kattn.Performer(features=8, window=window), gaussian(140, batch=4, heads=4, kv_heads=2)
    lengths = [140, 75, 3, 0]
    mask = torch.arange(140) < torch.tensor(lengths)[:, None]

    def alone(*x):
        rows = [reference(*(y[b, None, :, :n] for y in x), method, causal) for b, n in enumerate(lengths[:-1])]
        return torch.cat([F.pad(row, (0, 0, 0, 140 - row.shape[2])) for row in rows] + [rows[0] * 0])

    run = functools.partial(kattn.attention, method=method, is_causal=causal, key_mask=mask, query_mask=mask)
    for ours, theirs in zip(with_gradients(run, tensors), with_gradients(alone, tensors)):
        assert_near(ours, theirs, 5e-5)


@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
def test_sampled_gradients_in_fp32_are_near_float64_on_clustered_tokens(backend):
    run, tensors = functools.partial(kattn.attention, method="performer:features=16,map=sampled"), clustered(local=True)
    exact = with_gradients(lambda *x: run(*(y.double() for y in x)).float(), tensors)
    for ours, theirs in zip(with_gradients(run, tensors), exact):
        assert_near(ours, theirs, 3e-3)
