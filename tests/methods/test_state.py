"""A causal Performer's state: in the function, the layer and the small transformer."""

import copy

import pytest
import torch

import kattn
from kattn.models.transformer import KattnConfig, KattnForCausalLM
from tests.support import assert_near, gaussian, with_gradients

METHODS = ["features=16", "features=16,window=7", "features=8,window=7,map=learned", "features=0,window=7", "map=elu"]
every_method = pytest.mark.parametrize("method", [f"performer:{options}" for options in METHODS])
STOPS = [1, 2, 5, 6, 30, 31, 32, 110, 111, 128]


def masks(device):
    mask = torch.ones(2, 128, dtype=torch.bool, device=device)
    mask[1, :9] = mask[1, 28:33] = False
    return [None, mask]


@every_method
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("carry", [False, True])
def test_steps_equal_the_full_pass_forward_and_backward(method, padded, carry, device):
    mask = masks(device)[padded]

    def in_steps(query, key, value):
        state, outs = kattn.CausalState() if carry else None, []
        for start, stop in zip([0, *STOPS], STOPS):
            seen = slice(start if carry else 0, stop)
            options = {"key_mask": None if mask is None else mask[:, seen], "is_causal": True, "state": state}
            outs.append(kattn.attention(query[:, :, start:stop], key[:, :, seen], value[:, :, seen], method, **options))
        return torch.cat(outs, 2)

    tensors = gaussian(128, heads=4, kv_heads=2, device=device)
    whole = with_gradients(lambda *x: kattn.attention(*x, method, key_mask=mask, is_causal=True), tensors)
    for ours, theirs in zip(with_gradients(in_steps, tensors), whole):
        assert_near(ours, theirs, 5e-5)


@every_method
@pytest.mark.parametrize("padded", [False, True])
def test_the_layer_carries_positions_and_taps_in_a_state_of_fixed_size(method, padded):
    layer = kattn.Attention(32, 4, method, num_kv_heads=2, rope=True, conv_kernel=5)
    x, mask, state, outs, sizes = torch.randn(2, 128, 32), masks("cpu")[padded], kattn.CausalState(), [], []
    for start, stop in zip([0, *STOPS], STOPS):
        part = None if mask is None else mask[:, start:stop]
        outs.append(layer(x[:, start:stop], key_mask=part, is_causal=True, state=state)[0])
        sizes.append(state.nbytes)
    assert_near(torch.cat(outs, 1), layer(x, key_mask=mask, is_causal=True)[0])
    assert sizes[-1] == sizes[4]


def test_single_tokens_still_count_after_a_million():
    method, state = kattn.Performer(4), kattn.CausalState()
    key, value = torch.zeros(1, 1, 1, 4, dtype=torch.bfloat16), torch.ones(1, 1, 1, 4, dtype=torch.bfloat16)
    kattn.attention(
        key, key.expand(1, 1, 4_000_000, 4), -value.expand(1, 1, 4_000_000, 4), method, is_causal=True, state=state
    )
    start = copy.copy(state)
    for _ in range(1000):
        kattn.attention(key, key, value, method, is_causal=True, state=state)
    assert state.summary[0].dtype == torch.float32
    assert_near(state.summary[1] - start.summary[1], torch.full((1, 1, 4), 1000 / 4e6), 0.01)
    assert_near(state.summary[0] - start.summary[0], torch.full((1, 1, 4, 4), 2000 / 4e6), 0.06)


def test_a_state_from_other_settings_is_refused():
    tensors, state = gaussian(40), kattn.CausalState()
    kattn.attention(*tensors, "performer:features=8,window=4", is_causal=True, state=state)
    for method in ("performer:features=8", "performer:features=9,window=4"):
        with pytest.raises(ValueError, match="state"):
            kattn.attention(*tensors, method, is_causal=True, state=state)


@pytest.mark.parametrize("positions", ["learned", "rope"])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_small_transformer_generates_from_its_state(positions, beams):
    config = KattnConfig(method="performer:features=16,window=4", positions=positions, conv_kernel=3)
    model, ids = KattnForCausalLM(config).eval(), torch.randint(1, 257, (2, 20))
    options = {"attention_mask": (torch.arange(20) >= torch.tensor([[0], [6]])).long(), "num_beams": beams}
    options |= {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    lengths = []
    model.layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    cached, plain = (model.generate(ids, use_cache=use, **options) for use in (True, False))
    assert lengths[:8] == [20] + [1] * 7
    assert_near(torch.stack(cached.logits), torch.stack(plain.logits))
