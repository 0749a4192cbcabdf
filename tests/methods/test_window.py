"""The states of Window and Hybrid, against their dense references; and Hybrid's options."""

import copy
import itertools
import json

import pytest
import torch

import kattn
from kattn.methods.spelling import method_table
from kattn.methods.state import REWIND
from tests.methods.references import reference
from tests.support import assert_near, gaussian, with_gradients

WINDOW = kattn.Window(40)
HYBRID = kattn.Hybrid((0, 2), kattn.Exact(), WINDOW)
every_method = pytest.mark.parametrize("method", [WINDOW, HYBRID], ids=str)
# Single tokens while the ring grows, as it first wraps, and after a call that goes round it more than once.
CUTS = [*range(12), 60, *range(70, 82), 250, *range(251, 258), 260]
ROUNDING = 1e-4  # of 16 bits


def tokens(**options):
    return gaussian(260, **{"heads": 8, "kv_heads": 4} | options)


def feed(method, tensors, cuts, state, mask=None, **options):
    outs = []
    for start, stop in itertools.pairwise(cuts):
        new, real = (x[:, :, start:stop] for x in tensors), None if mask is None else mask[:, start:stop]
        outs.append(kattn.attention(*new, method, is_causal=True, state=state, key_mask=real, **options))
    return torch.cat(outs, 2)


def padding(device="cpu"):
    mask = torch.ones(2, 260, dtype=torch.bool, device=device)
    mask[1, :9] = mask[1, 71:74] = mask[0, 253] = False
    return mask


@every_method
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("shape", [{}, {"dim": 40, "value_dim": 72}, {"heads": 4}], ids=str)
def test_steps_of_a_window_equal_the_reference(method, backend, shape, device):
    tensors = tokens(device=device, **shape)
    found = feed(method, tensors, CUTS, kattn.CausalState(), backend=backend)
    assert_near(found, reference(*tensors, method, True), ROUNDING if backend == "auto" else 2e-6)


@every_method
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_padding_is_never_read_or_counted(method, backend, device):
    tensors, mask = tokens(device=device), padding(device)
    spoilt = [tensors[0], *(x.masked_fill(~mask[:, None, :, None], torch.nan) for x in tensors[1:])]
    found = feed(method, spoilt, CUTS, kattn.CausalState(), mask, backend=backend)
    for b, real in enumerate(mask):
        expected = reference(*(x[b, None][:, :, real] for x in tensors), method, True)
        assert_near(found[b, None][:, :, real], expected, ROUNDING)


@every_method
def test_gradients_pass_through_the_state(method):
    tensors = tokens()
    stepped = with_gradients(lambda *x: feed(method, x, CUTS, kattn.CausalState()), tensors)
    for ours, theirs in zip(stepped, with_gradients(lambda *x: reference(*x, method, True), tensors)):
        assert_near(ours, theirs, 5e-5)


@every_method
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_crop_select_and_a_snapshot(method, backend):
    tensors, mask, state = tokens(), padding(), kattn.CausalState()
    expected = kattn.attention(*tensors, method, is_causal=True, key_mask=mask)
    feed(method, tensors, [0, 70], state, mask, backend=backend)
    snapshot, wrong = copy.copy(state), [1e3 * x for x in tensors]
    feed(method, wrong, [70, 90, *range(91, 71 + REWIND)], state, mask, backend=backend)
    with pytest.raises(ValueError, match=f"rewound by {REWIND}"):
        state.crop(69)
    state.crop(70)
    rows = torch.tensor([1, 1, 0])
    state.select(rows)
    found = feed(method, [x[rows] for x in tensors], [70, 71, 80, 81], state, mask[rows], backend=backend)
    assert_near(found, expected[rows, :, 70:81], ROUNDING)
    assert_near(feed(method, tensors, [70, 71], snapshot, mask, backend=backend), expected[:, :, 70:71], ROUNDING)


def test_the_numba_step_equals_torchs():
    tensors = [3 * x for x in tokens(dim=40, value_dim=72)]
    narrow, plain = (feed(WINDOW, tensors, CUTS, kattn.CausalState(), backend=x) for x in ("numba", "torch"))
    assert not narrow.equal(plain)
    assert_near(narrow, plain, 3 * ROUNDING)


def test_a_window_holds_16_bits_and_does_not_grow():
    tensors, state, sizes = tokens(dim=64, value_dim=64), kattn.CausalState(), []
    for cuts in ([0, 100], [100, 101, 260]):
        feed(WINDOW, tensors, cuts, state)
        sizes.append(state.nbytes)
    assert sizes[0] == sizes[1] < 0.53 * 2 * tensors[1][:, :, : 4 + WINDOW.keys + REWIND].nbytes


@pytest.mark.parametrize("place", [1, 2])
def test_a_bad_token_spoils_its_window_and_no_more(place):
    tensors = list(tokens())
    tensors[place][:, :, 20, 3] = torch.inf
    found = feed(WINDOW, tensors, [0, *range(19, 64)], kattn.CausalState())
    assert (~found.isfinite().all(3)).any(0).any(0).nonzero()[:, 0].tolist() == list(range(20, 60))


def test_a_state_passes_between_backends_and_out_of_inference_mode():
    tensors, state, outs = tokens(), kattn.CausalState(), []
    with torch.inference_mode():
        outs.append(feed(WINDOW, tensors, [0, 100], state, backend="torch"))
    for start, backend in zip(range(100, 120, 5), ["torch", "auto", "auto", "torch"]):
        outs.append(feed(WINDOW, tensors, [start, start + 1, start + 4, start + 5], state, backend=backend))
    assert_near(torch.cat(outs, 2), reference(*tensors, WINDOW, True)[:, :, :120], ROUNDING)
    with pytest.raises(ValueError, match="state has 2 rows"):
        feed(WINDOW, [x[:1] for x in tensors], [120, 121], state)


def test_a_hybrids_features_are_those_of_its_other_heads():
    learned, tensors = kattn.Performer(8, window=9, map="learned"), tokens()
    hybrid, table = kattn.Hybrid((1,), kattn.Refined(), learned), learned.draw(16, heads=(8, 4))
    table = table + 0.1 * torch.randn_like(table)
    own = hybrid.own_table(table, (8, 4))
    assert own.shape == hybrid.draw(16, heads=(8, 4)).shape
    expected = kattn.attention(*tensors, learned, is_causal=True, projections=table)
    expected[:, 2:4] = kattn.attention(*tensors, "exact", is_causal=True)[:, 2:4]
    assert_near(feed(hybrid, tensors, CUTS, kattn.CausalState(), projections=own), expected, 5e-5)


def test_only_a_hybrids_whole_heads_count_as_exact():
    usage = kattn.Usage()
    kattn.attention(*tokens(), HYBRID, is_causal=True, usage=usage)
    assert usage.exact_share == 0.5


@pytest.mark.parametrize("heads", [(1,), (0, 2)])
def test_a_hybrid_is_spelled_and_saved(heads):
    method = kattn.Hybrid(heads, kattn.Refined(0.02, chunk=64), kattn.Performer(8, window=9))
    assert kattn.parse_method(str(method)) == method
    assert kattn.parse_method(json.loads(json.dumps(method_table(method)))) == method


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("hybrid:heads=0", "needs the options whole, rest"),
        ("hybrid:heads=(),whole=exact,rest=window", "empty"),
        ("hybrid:heads=-1,whole=exact,rest=window", "at least 0"),
        ("hybrid:heads=0,whole=window,rest=window", "whole must be"),
        ("hybrid:heads=4,whole=exact,rest=(window:keys=8)", "4 key heads"),
        ("hybrid:heads=(0,1,2,3),whole=exact,rest=(window:keys=8)", "not all"),
        ("window:keys=0", "at least 1"),
    ],
)
def test_bad_options_are_named(spelling, message):
    with pytest.raises(ValueError, match=message):
        kattn.attention(*tokens(), spelling)
