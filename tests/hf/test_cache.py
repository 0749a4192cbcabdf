"""Exact and Refined in transformers' cache, against the stock model."""

import copy
import itertools

import pytest
import torch
import transformers as hf

import kattn
from kattn.conversion.hf.held import Held
from kattn.models.cache import find_cache
from tests.hf.models import build
from tests.support import assert_near

# The first holds 16-bit keys and uses landmarks from the 72nd token on. The others need 1,024 tokens.
SMALL = kattn.Refined(0.02, fallback=False, chunk=64)
CASES = [(SMALL, 300, 0.02), (kattn.Refined(), 1300, 0.02), (kattn.Exact(), 1300, 2e-5)]
every_method = pytest.mark.parametrize(("method", "length", "bound"), CASES, ids=str)
NAME = next(name for name, x in build("llama")(torch.ones(1, 1).long()).items() if find_cache([x]) is not None)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(method, family="llama"):
    return kattn.convert(build(family), method), build(family)


def prompts(length, padding=0):
    ids, mask = torch.randint(3, 100, (2, length)), torch.ones(2, length, dtype=torch.long)
    mask[1, :padding] = 0
    return ids, mask


def feed(model, ids, mask, cuts, cache=None):
    """The logits of the tokens between the first cut and the last, and the cache."""
    cache, logits = hf.DynamicCache() if cache is None else cache, []
    for start, stop in itertools.pairwise(cuts):
        logits.append(model(ids[:, start:stop], attention_mask=mask[:, :stop], **{NAME: cache}).logits)
    return torch.cat(logits, 1), cache


def is_held(cache):
    return all(isinstance(layer, Held) for layer in cache.layers)


@every_method
@pytest.mark.parametrize("padding", [0, 130])
def test_any_pieces(method, length, bound, padding):
    (model, stock), (ids, mask) = pair(method), prompts(length, padding)
    expected = stock(ids, attention_mask=mask).logits
    for cuts in ([0, length], [0, 30, 100, length - 160, *range(length - 150, length - 145), length]):
        logits, cache = feed(model, ids, mask, cuts)
        assert is_held(cache)
        assert_near(logits, expected, bound)


@every_method
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 100},
        {"num_return_sequences": 2, "do_sample": True, "top_k": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_generate(method, length, bound, options, family):
    (ids, mask), outs = prompts(length, 40), []
    for model in pair(method, family):
        settings = {
            "max_new_tokens": 5,
            "min_new_tokens": 5,
            "output_logits": True,
            "output_scores": True,
            "return_dict_in_generate": True,
        }
        outs.append(model.generate(ids, attention_mask=mask, **settings | options))
    assert isinstance(find_cache(outs[0].values()).layers[1], Held)
    if "num_beams" in options and not method.is_exact:  # beams that nearly tie may swap
        assert_near(outs[0].sequences_scores, outs[1].sequences_scores, bound)
        return
    assert outs[0].sequences.equal(outs[1].sequences)
    assert_near(torch.stack(outs[0].logits), torch.stack(outs[1].logits), bound)


@every_method
def test_assisted_decoding(method, length, bound):
    (model, stock), ids = pair(method), prompts(length)[0][:1]
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "return_dict_in_generate": True}
    out = model.generate(ids, assistant_model=build("llama", num_hidden_layers=1), **options)
    assert is_held(find_cache(out.values()))
    assert out.sequences.equal(stock.generate(ids, **options).sequences)


@every_method
@pytest.mark.parametrize("removed", [3, 200, 290])
def test_crop_and_a_copied_prefix(method, length, bound, removed):
    (model, stock), (ids, mask) = pair(method), prompts(length, 20)
    _, prefix = feed(model, ids, mask, [0, length])
    cache, other = copy.deepcopy(prefix), torch.cat([ids[:, :-removed], ids[:, -removed:].flip(1)], 1)
    cache.crop(-removed)
    logits, _ = feed(model, other, mask, [length - removed, length], cache)
    assert is_held(cache)
    assert_near(logits, stock(other, attention_mask=mask).logits[:, -removed:], bound)
    assert_near(prefix.layers[0].keys, feed(stock, ids, mask, [0, length])[1].layers[0].keys, 1e-3)


@every_method
def test_a_cache_passes_between_the_converted_model_and_the_stock_one(method, length, bound):
    (model, stock), (ids, mask), cache, logits = pair(method), prompts(length + 200, 20), None, []
    for runner, cuts in ((stock, [0, length]), (model, [length, length + 150]), (stock, [length + 150, length + 200])):
        found, cache = feed(runner, ids, mask, cuts, cache)
        assert is_held(cache) == (runner is model)
        logits.append(found)
    assert_near(torch.cat(logits[1:], 1), stock(ids, attention_mask=mask).logits[:, length:], bound)


@every_method
@pytest.mark.parametrize("edit", ["in place", "assignment", "hidden", "shown", "dense mask"])
def test_an_edit_is_never_missed(method, length, bound, edit):
    (ids, mask), found = prompts(length + 1, 150), []
    for model in pair(method):
        cache, later = feed(model, ids, mask, [0, length])[1], mask.clone()
        untouched = feed(model, ids, mask, [length, length + 1], copy.deepcopy(cache))[0]
        if edit == "in place":
            cache.layers[0].values[:, :, 100:] *= -1
        elif edit == "assignment":
            cache.layers[0].values = cache.layers[0].values + 1
        else:
            later[:, :-20] = edit == "shown"
        later = later[:, None, None].bool() if edit == "dense mask" else later
        found.append(model(ids[:, -1:], attention_mask=later, **{NAME: cache}).logits)
        assert (found[-1] - untouched).norm() > 0.025 * untouched.norm()
    assert_near(*found, bound)


def test_a_short_cache_is_left_as_it_is():
    (model, stock), (ids, mask) = pair(kattn.Refined()), prompts(1024)
    logits, cache = feed(model, ids, mask, [0, 1000, 1023, 1024])
    assert not any(isinstance(layer, Held) for layer in cache.layers)
    assert_near(logits, stock(ids).logits)
