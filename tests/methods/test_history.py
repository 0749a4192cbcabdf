"""`CausalState` under Exact and Refined."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kattn
from tests.support import assert_near, clustered, error, gaussian, with_gradients

SMALL = kattn.Refined(fallback=False, chunk=128)


def in_pieces(tensors, method, cuts, state=None, mask=None, **options):
    state = kattn.CausalState() if state is None else state
    outs = [
        kattn.attention(
            *(x[:, :, start:stop] for x in tensors),
            method,
            is_causal=True,
            state=state,
            key_mask=None if mask is None else mask[:, start:stop],
            **options,
        )
        for start, stop in itertools.pairwise(cuts)
    ]
    return torch.cat(outs, 2)


def tokens(length, batch=2):
    return clustered(length, batch=batch, heads=4, kv_heads=2, value_dim=8, topics=4, noise=0.2)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@given(cuts=st.sets(st.integers(129, 699), max_size=6), padded=st.booleans())
def test_any_pieces_equal_one_pass(backend, cuts, padded):
    torch.manual_seed(0)
    tensors, usage = tokens(700), kattn.Usage()
    mask = (torch.rand(2, 700) > 0.1) & (torch.arange(700) >= torch.tensor([[0], [200]])) if padded else None
    out = in_pieces(tensors, SMALL, [0, *sorted(cuts), 700], mask=mask, usage=usage, backend=backend)
    whole, exact = (
        kattn.attention(*tensors, x, is_causal=True, key_mask=mask, backend=backend) for x in (SMALL, "exact")
    )
    assert usage.exact_share < 0.7
    assert_near(out, whole)
    assert_near(out, exact, SMALL.tolerance)


@pytest.mark.parametrize(("method", "bound"), [("refined", 0.045), ("exact", 2e-6)])
def test_decoding_at_the_default_setting_appends_in_place(method, bound):
    tensors, state, usage = tokens(3300, batch=1), kattn.CausalState(), kattn.Usage()
    first = in_pieces(tensors, method, [0, 30, 1020, *range(1021, 1030), 3150], state)
    outs, places = [first], set()
    for n in range(3150, 3300):
        outs.append(in_pieces(tensors, method, [n, n + 1], state, usage=usage))
        places.add(state.rows[0].recent.words.data_ptr())
    assert len(places) <= 4
    assert (usage.key_share < 0.8) == (method == "refined")
    assert_near(torch.cat(outs, 2), kattn.attention(*tensors, "exact", is_causal=True, backend="torch"), bound)


def test_the_state_takes_little_more_than_16_bits_a_number():
    tensors, state = clustered(8000, batch=1, heads=9, kv_heads=3, dim=64), kattn.CausalState()
    in_pieces(tensors, "refined", [0, 8000], state)
    share = state.nbytes / (tensors[1].nbytes + tensors[2].nbytes)
    assert share <= (0.6 if state.rows[0].recent.layout.is_narrow else 1.15)


def test_a_snapshot_and_a_selection_go_their_own_ways():
    tensors, state = tokens(700), kattn.CausalState()
    expected = kattn.attention(*tensors, SMALL, is_causal=True)[:, :, 300:]
    in_pieces(tensors, SMALL, [0, 300], state)
    snapshot = copy.copy(state)
    in_pieces([x.flip(2) for x in tensors], SMALL, [300, 700], state)
    snapshot.select(torch.tensor([1, 1, 0]))
    later = [torch.stack([x[1].flip(1), x[1], x[0]]) for x in tensors]
    assert_near(in_pieces(later, SMALL, [300, 700], snapshot)[1:].flip(0), expected)


@pytest.mark.parametrize("length", [0, 100, 390, 499])
def test_crop(length):
    tensors, state, usage = tokens(900), kattn.CausalState(), kattn.Usage()
    in_pieces([torch.cat([x[:, :, :length], 3 * x[:, :, length:].flip(2)], 2) for x in tensors], SMALL, [0, 500], state)
    state.crop(length)
    out = in_pieces(tensors, SMALL, [length, 900], state, usage=usage)
    assert usage.exact_share < 1
    assert_near(out, kattn.attention(*tensors, "exact", is_causal=True)[:, :, length:], SMALL.tolerance)


def test_keys_that_come_without_their_queries_are_indexed_later():
    (query, key, value), state, usage = tokens(900), kattn.CausalState(), kattn.Usage()
    exact = kattn.attention(query, key, value, "exact", is_causal=True)
    first = kattn.attention(
        query[:, :, 500:510], key[:, :, :510], value[:, :, :510], SMALL, is_causal=True, state=state
    )
    assert_near(first, exact[:, :, 500:510], 1e-3)
    assert (
        1e-3 < error(in_pieces((query, key, value), SMALL, [510, 900], state, usage=usage), exact[:, :, 510:]) < 0.045
    )


def test_gradients_flow_through_a_state():
    tensors = tokens(400)
    whole = with_gradients(lambda *x: kattn.attention(*x, SMALL, is_causal=True), tensors)
    for ours, theirs in zip(with_gradients(lambda *x: in_pieces(x, SMALL, [0, 150, 200, 400]), tensors), whole):
        assert_near(ours, theirs, 1e-4)


@pytest.mark.parametrize("change", [{"batch": 3}, {"heads": 4}, {"dim": 32}, {"value_dim": 8}])
def test_a_state_of_another_shape_or_method_is_refused(change):
    state = kattn.CausalState()
    in_pieces(gaussian(), SMALL, [0, 200], state)
    with pytest.raises(ValueError, match="state has"):
        in_pieces(gaussian(**change), SMALL, [0, 5], state)
    with pytest.raises(ValueError, match="started with refined"):
        in_pieces(gaussian(), "performer", [0, 5], state)
