"""What Refined promises beyond the contract, mostly at its default setting and so at real lengths."""

import dataclasses

import pytest
import torch

import kattn
from tests.support import REFINED, assert_near, clustered, error, gaussian

both_directions = pytest.mark.parametrize("causal", [False, True])


def run(tensors, method, causal, **options):
    usage = kattn.Usage()
    out = kattn.attention(*tensors, method, is_causal=causal, usage=usage, **options)
    return error(out, kattn.attention(*tensors, kattn.Exact(), is_causal=causal, **options)), usage


def long_clustered(length=7000):
    return clustered(length, batch=1, heads=2, kv_heads=1, dim=32, topics=20, noise=0.2)


@both_directions
@pytest.mark.parametrize("tolerance", [0.01, 0.04])
def test_the_error_stays_within_the_tolerance(tolerance, causal, monkeypatch):
    monkeypatch.setattr("kattn.backends.torch.onednn.FASTER", False)
    found, usage = run(long_clustered(), kattn.Refined(tolerance), causal)
    assert 1e-5 < found < 1.25 * tolerance
    assert usage.queries == 2 * 7000
    assert usage.key_share < 0.75


@both_directions
def test_short_rows_run_exactly(causal):
    found, usage = run(long_clustered(2000), kattn.Refined(), causal)
    assert found == 0
    assert usage.exact_share == usage.key_share == 1


@both_directions
def test_noise_runs_exactly(causal):
    found, usage = run(gaussian(5000, batch=1, heads=1, dim=64), kattn.Refined(), causal)
    assert found < 1e-5
    assert usage.exact_share == 1


@both_directions
def test_a_head_or_stretch_of_noise_gets_no_poor_answer(causal):
    tensors = clustered(7000, batch=1, dim=32, topics=20)
    for x in tensors:
        x[:, 0].normal_()
        x[:, 1, 5500:].normal_()
    out, exact = (kattn.attention(*tensors, method, is_causal=causal) for method in ("refined", "exact"))
    assert_near(out[:, 0], exact[:, 0], 0.05)
    assert_near(out[:, 1, 5500:], exact[:, 1, 5500:], 0.1)


@both_directions
def test_one_key_that_one_query_wants_is_found(causal):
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


def test_the_length_moves_no_decision_at_the_default_setting():
    tensors = long_clustered()
    full = kattn.attention(*tensors, kattn.Refined(), is_causal=True)
    for cut in (3072, 3100, 4097, 5500, 6200):
        short = kattn.attention(*(x[:, :, :cut] for x in tensors), kattn.Refined(), is_causal=True)
        assert (short - full[:, :, :cut]).abs().max() < 2e-5


def test_queries_after_a_cache_are_exact():
    query, key, value = clustered(300)
    assert run((query[:, :, -100:], key, value), REFINED, True)[0] == 0


@pytest.mark.parametrize("budget", [0, 50, 200])
def test_the_budget_is_hard(budget, device):
    tensors = gaussian(1024, batch=1, heads=1, device=device)  # noise, so that every query wants every cluster
    _, usage = run(tensors, kattn.Refined(tolerance=1e-4, budget=budget), False)
    landmarks = 64
    assert budget / 2 <= usage.keys / usage.queries - landmarks <= budget


@both_directions
def test_a_tiny_tolerance_gives_exact_attention(causal, device):
    assert run(gaussian(300, device=device), dataclasses.replace(REFINED, tolerance=1e-7), causal)[0] < 2e-5


@both_directions
def test_identical_tokens(causal):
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
