"""What Refined promises beyond the contract, mostly at its default setting and so at real lengths."""

import dataclasses
import math

import pytest
import torch

import kattn
from tests.methods.references import reference
from tests.support import REFINED, assert_near, clustered, error, gaussian, with_gradients

every_backend = pytest.mark.parametrize("backend", ["numba", "torch"], indirect=True)
every_route = pytest.mark.parametrize("backend", ["numba", "flex"], indirect=True)
RUNS = {"numba": 1, "flex": 64}  # a causal tile that asks about every topic has nothing to leave out
both_directions = pytest.mark.parametrize("causal", [False, True])


def run(tensors, method, causal, **options):
    usage = kattn.Usage()
    out = kattn.attention(*tensors, method, is_causal=causal, usage=usage, **options)
    return error(out, kattn.attention(*tensors, kattn.Exact(), is_causal=causal, **options)), usage


def long_clustered(length=7000, run=1):
    return clustered(length, batch=1, heads=2, kv_heads=1, dim=32, topics=12, noise=0.2, run=run)


@both_directions
@pytest.mark.parametrize("tolerance", [0.01, 0.04])
@every_route
def test_the_error_stays_within_the_tolerance(tolerance, causal, backend):
    found, usage = run(long_clustered(run=RUNS[backend]), kattn.Refined(tolerance), causal)
    assert 1e-5 < found < 1.25 * tolerance
    assert usage.queries == 2 * 7000
    assert usage.key_share < {"numba": 0.75, "flex": 0.85}[backend]  # a tile of keys holds two clusters


@both_directions
def test_short_rows_run_exactly(causal):
    found, usage = run(long_clustered(1024), kattn.Refined(), causal)
    assert found == 0
    assert usage.exact_share == usage.key_share == 1


@both_directions
@pytest.mark.parametrize(("options", "rounding"), [({"tolerance": 0.004}, 1e-5), ({}, 1e-3)], ids=["fp32", "int16"])
def test_noise_runs_exactly(causal, options, rounding):
    found, usage = run(gaussian(5000, batch=1, heads=1, dim=64), kattn.Refined(**options), causal)
    assert found < rounding
    assert usage.exact_share == 1


@both_directions
@every_backend
@pytest.mark.parametrize(
    ("method", "length", "topics"),
    [
        (kattn.Refined(), 4500, 12),
        (kattn.Refined(0.1, fallback=False, chunk=256), 1000, 4),
        (kattn.Refined(budget=70, chunk=128), 700, 6),
    ],
    ids=str,
)
def test_equals_the_reference(method, length, topics, causal, backend, device):
    if device != "cpu" and method == kattn.Refined():
        pytest.skip("the default is exact there")
    tensors = clustered(length, batch=1, heads=1, dim=32, topics=topics, noise=0.2)
    expected = reference(*tensors, method, causal, exact=3072 if backend == "torch" and length > 3072 else 0)
    approximation = error(expected, reference(*tensors, kattn.Exact(), causal))
    out = kattn.attention(*(x.to(device) for x in tensors), method, is_causal=causal).cpu()
    assert 1e-3 < approximation < (math.inf if method.budget else method.tolerance)
    assert_near(out, expected, 2e-5 if backend == "torch" else 5e-4)


@both_directions
@every_backend
def test_gradients_equal_the_references(causal, backend):
    tensors, method = clustered(500, batch=1, heads=1, noise=0.3), kattn.Refined(budget=70, chunk=128)
    ours = with_gradients(lambda *x: kattn.attention(*x, method, is_causal=causal), tensors)
    for found, expected in zip(ours, with_gradients(lambda *x: reference(*x, method, causal), tensors)):
        assert_near(found, expected, 1e-4)


@both_directions
@pytest.mark.parametrize("backend", ["numba", "torch", "flex"], indirect=True)
def test_the_contract_holds_at_the_default_setting(causal, backend):
    tensors, usage = long_clustered(4500), kattn.Usage()
    expected = kattn.attention(*tensors, "refined", is_causal=causal, usage=usage)
    assert usage.exact_share < 0.8
    real = torch.randperm(4800) < 4500
    padded = [torch.full((2, x.shape[1], 4800, 32), math.nan) for x in tensors]
    for x, row in zip(padded, tensors):
        x[:1, :, real] = row
    mask = torch.stack([real, torch.ones_like(real)])  # the second row is real, and all NaN
    assert_near(kattn.attention(*padded, "refined", is_causal=causal, key_mask=mask)[:1, :, real], expected)
    packed, ids = [torch.cat([x[:, :, :900], x], 2) for x in tensors], (torch.arange(5400) < 900).long()[None]
    assert_near(kattn.attention(*packed, "refined", is_causal=causal, segment_ids=ids)[:, :, 900:], expected)
    ones = kattn.attention(*tensors[:2], torch.ones_like(tensors[2]), "refined", is_causal=causal)
    assert_near(ones, torch.ones_like(ones), 2e-6)
    for dtype in (torch.bfloat16, torch.float16):
        assert_near(kattn.attention(*(x.to(dtype) for x in tensors), "refined", is_causal=causal), expected, 0.045)


@both_directions
def test_logits_too_large_for_16_bits_are_not_rounded(causal):
    query, key, value = long_clustered(3200)
    query[..., 0], key[..., 1] = 3000, 3000 * torch.randn(3200)  # large norms that no logit shows
    query[..., 1] = key[..., 0] = 0
    assert run((query, key, value), kattn.Refined(), causal)[0] < 0.045


@both_directions
@pytest.mark.parametrize("size", [0.5, 1, 2, 4, 8, 16, 64])
@pytest.mark.parametrize("is_rotated", [False, True])
@every_route
def test_no_needle_is_lost(size, is_rotated, causal, backend):
    """Ten queries each look up one key, through a direction that no other query uses."""
    query, key, value = clustered(6000, batch=1, heads=1, dim=64, topics=40, noise=0.3, run=RUNS[backend])
    query[..., 32:] = key[..., 32:] = 0
    askers, needles, channels = 4500 + torch.randperm(1500)[:10], torch.randperm(3000)[:10], torch.arange(32, 42)
    query[0, 0, askers, channels], key[0, 0, needles, channels], value[0, 0, needles] = (
        size,
        128 / size,
        torch.randn(10, 64),
    )
    turn = torch.linalg.qr(torch.randn(64, 64))[0] if is_rotated else torch.eye(64)
    tensors, usage = (query @ turn, key @ turn, value), kattn.Usage()
    out, exact = (
        kattn.attention(*tensors, method, is_causal=causal, usage=counts)[0, 0, askers]
        for method, counts in (("refined", usage), ("exact", None))
    )
    assert usage.exact_share < 0.8
    assert ((out - exact).norm(dim=1) < 0.05 * exact.norm(dim=1)).all()


@both_directions
@every_route
def test_a_head_or_stretch_of_noise_gets_no_poor_answer(causal, backend):
    tensors = clustered(7000, batch=1, dim=32, topics=20)
    for x in tensors:
        x[:, 0].normal_()
        x[:, 1, 5500:].normal_()
    out, exact = (kattn.attention(*tensors, method, is_causal=causal) for method in ("refined", "exact"))
    assert_near(out[:, 0], exact[:, 0], 0.05)
    assert_near(out[:, 1, 5500:], exact[:, 1, 5500:], 0.1)


@both_directions
@every_route
def test_one_key_that_one_query_wants_is_found(causal, backend):
    query, key, value = long_clustered()
    secret = torch.randn(32)
    key[0, 0, 1500] += secret
    query[0, 0, 6900] = 4 * secret
    value[0, 0, 1500] = 5.0
    out, exact = (
        kattn.attention(query, key, value, method, is_causal=causal)[0, 0, 6900] for method in ("refined", "exact")
    )
    assert exact.mean() > 4
    assert_near(out, exact, 0.02)


@every_route
def test_the_length_moves_no_decision_at_the_default_setting(backend):
    tensors = long_clustered()
    full = kattn.attention(*tensors, kattn.Refined(), is_causal=True)
    for cut in (1024, 1025, 1153, 3100, 4097, 5500, 6200):
        short = kattn.attention(*(x[:, :, :cut] for x in tensors), kattn.Refined(), is_causal=True)
        assert (short - full[:, :, :cut]).abs().max() < 2e-5


def test_queries_after_keys_with_no_state_are_exact():
    query, key, value = clustered(300)
    assert run((query[:, :, -100:], key, value), REFINED, True)[0] == 0


@pytest.mark.parametrize("budget", [0, 50, 200])
@every_backend
def test_the_budget_is_hard(budget, backend, device):
    tensors = gaussian(1024, batch=1, heads=1, device=device)  # noise, so that every query wants every cluster
    _, usage = run(tensors, kattn.Refined(tolerance=1e-4, budget=budget), False)
    landmarks = 32
    assert budget / 2 <= usage.keys / usage.queries - landmarks <= budget


@both_directions
def test_a_tiny_tolerance_gives_exact_attention(causal, device):
    assert run(gaussian(300, device=device), dataclasses.replace(REFINED, tolerance=1e-7), causal)[0] < 2e-5


@both_directions
@every_route
def test_identical_tokens(causal, backend):
    tensors = [x[:, :, :1].expand(-1, -1, 300, -1) for x in gaussian()]
    assert run(tensors, REFINED, causal)[0] < 1e-5


def test_what_a_causal_row_saves_stays_linear_over_many_chunks():
    def saved_bytes(length):
        sizes, tensors = {}, [x.requires_grad_() for x in clustered(length, batch=1, heads=1, dim=32)]

        def note(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            kattn.attention(*tensors, kattn.Refined(budget=16, chunk=64), is_causal=True)
        return sum(sizes.values())

    assert saved_bytes(8192) < 4.4 * saved_bytes(2048)


@both_directions
@every_route
def test_queries_outside_the_query_mask_are_never_read(causal, backend):
    (query, key, value), wanted = clustered(400, topics=3), torch.rand(2, 400) > 0.2
    outs = [
        kattn.attention(
            query.where(wanted[:, None, :, None], fill), key, value, REFINED, is_causal=causal, query_mask=wanted
        )
        for fill in (0.0, 9.0)
    ]
    assert torch.equal(*outs)


@every_backend
@pytest.mark.parametrize(
    ("causal", "wanted", "is_scouted"),
    [
        (True, 0, True),
        (True, 31, True),
        (False, 1999, True),
        (False, 1500, True),
        (False, 1430, True),
        (False, 700, False),
    ],
)
def test_a_sink_or_a_neighbour_is_found_though_it_does_not_stand_out(causal, wanted, is_scouted, backend):
    query, key, value = gaussian(2000, batch=1, heads=8, dim=64)
    query *= 2
    query[0, :, 1500] = 2.2 * key[0, :, wanted]
    methods = (kattn.Refined(budget=32), kattn.Exact())
    out, exact = (kattn.attention(query, key, value, method, is_causal=causal)[0, :, 1500] for method in methods)
    assert (error(out, exact) < 0.02) == is_scouted
