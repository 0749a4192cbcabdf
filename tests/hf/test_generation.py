"""`generate` from a state that drops keys."""

import pytest
import torch

import kattn
from kattn.measuring.reading import cache_bytes
from kattn.models.cache import StateLayer, find_cache
from tests.hf.models import DECODERS, build, inputs
from tests.support import assert_near

WINDOWED = kattn.Performer(features=16, window=8)
HYBRID = kattn.Hybrid((1,), kattn.Refined(), kattn.Window(20))
MIXED = {"layers.0": kattn.Window(20), "layers.1": HYBRID}
OPTIONS = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0, "eos_token_id": None}


def generate(model, batch, tokens=6, **options):
    torch.manual_seed(0)
    return model.generate(**batch, max_new_tokens=tokens, **OPTIONS | options)


def logits(result):
    return torch.stack(result.logits)


def cache_of(result):
    return find_cache(result.values())


@pytest.mark.parametrize("family", [*DECODERS, "bart"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_logits_equal_the_full_pass(family, options):
    model, batch = kattn.convert(build(family), WINDOWED), inputs(family, "left")
    batch.pop("decoder_input_ids", None)
    cached = generate(model, batch, **options)
    assert isinstance(cache_of(cached).layers[-1], StateLayer)
    assert_near(logits(cached), logits(generate(model, batch, use_cache=False, **options)), 1e-4)


@pytest.mark.parametrize(
    "method", [WINDOWED, kattn.Performer(16), "performer:features=8,window=8,map=learned"], ids=str
)
def test_the_state_is_fp32_and_does_not_grow(method):
    model, batch = kattn.convert(build("llama").bfloat16(), method), inputs("llama")
    short, long = (cache_of(generate(model, batch, tokens)).layers[0].state for tokens in (2, 30))
    assert short.nbytes == long.nbytes and long.summary[0].dtype == torch.float32


@pytest.mark.parametrize("exact_layer", ["layers.0", "layers.1"])
def test_chunks_and_continuing_beside_a_layer_left_exact(exact_layer):
    model, batch = kattn.convert(build("llama"), {exact_layer: "exact", "*": WINDOWED}), inputs("llama", "left")
    whole = generate(model, batch, 10, use_cache=False)
    first = generate(model, batch, 4, prefill_chunk_size=16)
    name, cache = next((name, x) for name, x in first.items() if x is cache_of(first))
    assert sorted(type(layer).__name__ for layer in cache.layers) == ["DynamicLayer", "StateLayer"]
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 4), value=1)
    second = generate(model, {"input_ids": first.sequences, "attention_mask": mask, name: cache})
    assert_near(torch.cat([logits(first), logits(second)]), logits(whole), 1e-4)


def test_what_needs_the_past_keys_is_an_error():
    model, ids = kattn.convert(build("llama"), WINDOWED), inputs("llama")["input_ids"][:1]
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)assist|crop"):
        generate(model, {"input_ids": ids}, assistant_model=build("llama", num_hidden_layers=1))
    name, cache = next(item for item in model(ids).items() if find_cache(item) is not None)
    with pytest.raises(ValueError, match="cannot be rewound"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="dense mask"):
        model(ids[:, :1], attention_mask=torch.zeros(1, 1, 1, 101), **{name: cache})


def test_another_model_cannot_continue_a_state():
    model, ids = kattn.convert(build("llama"), WINDOWED), inputs("llama")["input_ids"]
    name, cache = next(item for item in model(ids).items() if find_cache(item) is not None)
    with pytest.raises(ValueError, match="only the model that made it"):
        kattn.restore(model)(ids[:, :1], **{name: cache})


def test_autocast_still_runs_the_method():
    model, batch = kattn.convert(build("llama"), WINDOWED), inputs("llama")
    expected = model(**batch).logits
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(model(**batch).logits.float(), expected, 0.03)
        assert isinstance(cache_of(generate(model, batch)).layers[0], StateLayer)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"prefill_chunk_size": 16}, {"cache_implementation": "static"}],
    ids=str,
)
@pytest.mark.parametrize("length", [16, 100])
def test_windows_and_whole_heads_equal_the_full_pass(options, length):
    model, batch = kattn.convert(build("llama"), MIXED), inputs("llama", length=length)
    batch["attention_mask"][1, :7] = 0
    cached = generate(model, batch, 12, **options)
    assert all(isinstance(x, StateLayer) for x in cache_of(cached).layers) == ("cache_implementation" not in options)
    whole = generate(model, batch, 12, use_cache=False, num_beams=options.get("num_beams", 1))
    assert_near(logits(cached), logits(whole), 2e-4)


def test_a_hybrid_takes_an_assistant_and_reloads(tmp_path):
    kattn.convert(build("llama"), MIXED).save_pretrained(tmp_path)
    model, batch = kattn.from_pretrained(tmp_path), {"input_ids": inputs("llama")["input_ids"][:1]}
    assert [status.method for status in kattn.layer_status(model)] == [*MIXED.values()]
    assisted = generate(model, batch, 12, assistant_model=build("llama", num_hidden_layers=1))
    assert isinstance(cache_of(assisted).layers[1], StateLayer)
    assert assisted.sequences.equal(generate(model, batch, 12, use_cache=False).sequences)


def test_whole_heads_are_clustered_in_a_smaller_cache():
    stock, batch = build("llama", head_dim=32), inputs("llama", length=1300)
    model = kattn.convert(build("llama", head_dim=32), HYBRID)
    exact = kattn.convert(build("llama", head_dim=32), kattn.Hybrid((1,), kattn.Exact(), HYBRID.rest))
    cached = generate(model, batch)
    assert cache_of(cached).layers[0].state.parts[0].rows[0].index is not None
    assert cache_bytes(cache_of(cached)) < 0.6 * cache_bytes(cache_of(generate(stock, batch)))
    assert_near(logits(cached), exact(cached.sequences[:, :-1]).logits[:, -6:].transpose(0, 1), 0.03)
