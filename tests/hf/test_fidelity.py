"""Wherever it does not approximate, a converted model gives the stock model's answer, at padded positions too."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import kattn
from kattn.conversion.hf.masks import Mask
from scripts.architectures import compare, tiny
from tests.hf.models import UNAPPROXIMABLE, build, inputs
from tests.support import assert_near

pytestmark = pytest.mark.usefixtures("no_gradients")


def logits(model, batch):
    return model(**batch).logits


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("diffllama", {}),  # attends twice
        ("falcon", {"alibi": True}),  # adds to its mask
        ("gemma4_text", {"num_kv_shared_layers": 1, "num_hidden_layers": 4, "per_layer_config": None,
                         "layer_types": ["sliding_attention", "full_attention"] * 2}),  # slices its mask
        ("deepseek_v4", {}),  # extends its mask
        ("timesfm", {"attn_implementation": "eager"}),  # names its eager function differently
        ("sam", {}),  # has heads of several sizes
        ("paligemma", {}),  # has an overlay in the prompt alone
        ("mllama", {}),  # looks into its cache
        ("moonshine", {}),  # is causal only if it gets no mask
        ("colpali", {}),  # is causal only if it gets one
    ],
)  # fmt: skip
def test_a_sample_of_the_architectures(kind, changes):
    result = compare.check(kind, **changes)
    # Older versions of these two are refused: one has no attention interface, and the other needs a real tensor.
    is_older = kind in ("falcon", "deepseek_v4") and Version(transformers.__version__) < Version("5.27")
    assert result["outcome"] in (("equal", "refused") if is_older else ("equal",)), result["why"]


def test_the_comparison_notices_a_dropped_mask(monkeypatch):
    monkeypatch.setattr(Mask, "key_mask", lambda *_: None)
    assert compare.check("bert")["outcome"] == "wrong"


@pytest.mark.parametrize("family", ["llama", "gpt2", "modernbert"])
@pytest.mark.parametrize(
    "positions", [[*range(20), *range(19, 39)], [0] * 5 + [*range(35)], [*range(30), *range(15, 25)]]
)
def test_only_a_restart_is_a_new_document(family, positions):
    model, batch = (
        build(family),
        {"input_ids": torch.randint(3, 100, (1, 40)), "position_ids": torch.tensor([positions])},
    )
    expected = logits(model, batch)
    assert_near(logits(kattn.convert(model), batch), expected)


def test_a_document_of_one_token_is_kept_apart():
    model, ids = kattn.convert(build("llama")), torch.randint(3, 100, (1, 9))
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 3, 0, 0, 1, 2, 3]])).logits
    assert_near(packed, torch.cat([model(part).logits for part in ids.split([4, 1, 4], 1)], 1))


@pytest.mark.parametrize("family", ["bert", "modernbert", "llama", "gemma3", "bart"])
@pytest.mark.parametrize(("side", "stock"), [("left", "eager"), ("left", "sdpa"), ("right", "sdpa")])
def test_the_default_equals_stock_at_every_position_of_1024(family, side, stock):
    model, batch = build(family, attn_implementation=stock), inputs(family, side, length=1024)
    expected = logits(model, batch)
    assert_near(logits(kattn.convert(model), batch), expected)


@pytest.mark.parametrize("family", UNAPPROXIMABLE)
def test_windowed_and_capped_models_convert_and_skip_masked_keys(family, monkeypatch):
    model, batch = build(family), inputs(family, "left", length=700)
    expected = logits(model, batch)
    monkeypatch.setattr(Mask, "dense", lambda *_: pytest.fail("built a dense mask"))
    assert_near(logits(kattn.convert(model), batch), expected)
    assert all(status.method == kattn.Exact() and status.reason for status in kattn.layer_status(model))


@pytest.mark.parametrize("family", UNAPPROXIMABLE)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_window_goes_on_from_a_cache(family, cache):
    model, batch = build(family, sliding_window=300), inputs(family, "left", length=1100)
    options = {"max_new_tokens": 2, "prefill_chunk_size": 550, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    expected = torch.stack(model.generate(**batch, **options).logits)
    assert_near(torch.stack(kattn.convert(model).generate(**batch, **options).logits), expected)


def test_a_model_that_selects_its_keys_is_left_to_itself():
    model = tiny.outline("minimax_m3_vl", 40, tiny.RECIPES[0]).model.language_model
    with pytest.raises(ValueError, match="block_indices"):
        kattn.convert(model, kattn.Exact())


def sharpened_eager(module, query, key, value, mask, scaling, sharpness=1.0, **_):
    return modeling_llama.eager_attention_forward(module, query, key, value, mask, scaling * sharpness)


class Sharpened(torch.nn.Module):
    """An attention layer whose function has an argument of its own, which only the caller gives."""

    def __init__(self):
        super().__init__()
        self.config = transformers.LlamaConfig(attn_implementation="eager")
        self.head_dim, self.num_key_value_groups = 8, 1

    def forward(self, x, **kwargs):
        function = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, sharpened_eager)
        return function(self, x, x, x, None, scaling=0.3, **kwargs)[0]


def test_an_argument_that_the_stock_function_reads_is_not_dropped():
    stock, x = Sharpened(), torch.randn(1, 2, 50, 8)
    model = kattn.convert(copy.deepcopy(stock), compare.FAITHFUL)
    assert_near(model(x, use_cache=True), stock(x))
    with pytest.warns(UserWarning, match="given sharpness"):
        assert_near(model(x, sharpness=3.0), stock(x, sharpness=3.0))


def test_a_layer_that_attends_twice_to_its_cache_keeps_the_keys(monkeypatch):
    def twice(module, query, *args, **kwargs):
        return once(module, query, *args, **kwargs)[0] - once(module, query.flip(-1), *args, **kwargs)[0] / 2, None

    once = ALL_ATTENTION_FUNCTIONS["kattn"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "kattn", twice)
    model, batch = kattn.convert(build("llama"), kattn.Performer(16)), inputs("llama")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    cached, plain = (torch.stack(model.generate(**batch, **options, use_cache=on).logits) for on in (True, False))
    assert_near(cached, plain, 1e-4)
