"""What a model runs, what `layer_status` reports and what gets saved stay the same thing."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers

import kattn
from tests.hf.models import build, inputs, output
from tests.support import error

PERFORMER, LEARNED = kattn.Performer(16), kattn.Performer(16, map="learned")
pytestmark = pytest.mark.usefixtures("no_gradients")


def train(model):
    """Stands for training: no seed brings these projections back."""
    for name, x in model.state_dict().items():
        if "projections" in name:
            x.normal_(std=0.3)
    return model


def reloaded(model, folder):
    model.save_pretrained(folder)
    loaded = kattn.from_pretrained(folder)
    assert kattn.layer_status(loaded) == kattn.layer_status(model)
    return loaded


def test_a_second_convert_keeps_learned_features():
    model, batch = train(kattn.convert(build("llama"), LEARNED)), inputs("llama")
    expected, parameters = output(model, batch), list(model.parameters())
    assert torch.equal(output(kattn.convert(model, LEARNED), batch), expected)
    assert all(x is y for x, y in zip(model.parameters(), parameters, strict=True))  # an optimizer may hold them
    assert error(output(kattn.convert(kattn.restore(model), LEARNED), batch), expected) > 1e-3


def test_converting_a_kattn_layer_to_its_own_method_keeps_its_features():
    layer, x = train(kattn.Attention(16, 2, LEARNED)), torch.randn(1, 50, 16)
    expected = layer(x)[0]
    assert torch.equal(kattn.convert(layer, LEARNED)(x)[0], expected)
    assert torch.equal(kattn.convert(kattn.convert(layer, "nystrom"), LEARNED)(x)[0], expected)


@pytest.mark.parametrize("restored", ["wrapper", "inner"])
def test_a_wrapper_and_then_its_model(restored):
    inner = build("bert")
    wrapper, config = torch.nn.Sequential(inner), inner.config.to_dict()
    kattn.convert(wrapper, PERFORMER)
    kattn.convert(inner)
    kattn.restore(wrapper if restored == "wrapper" else inner)
    assert (inner.config._attn_implementation, inner.config.to_dict()) == ("sdpa", config)
    assert {status.reason for status in kattn.layer_status(wrapper)} == {"not converted"}


def test_each_model_in_a_wrapper_saves_its_own_conversion(tmp_path):
    models = train(kattn.convert(torch.nn.ModuleDict({name: build(name) for name in ("bert", "llama")}), PERFORMER))
    for name, model in models.items():
        assert torch.equal(output(reloaded(model, tmp_path / name), inputs(name)), output(model, inputs(name)))


@pytest.mark.parametrize(
    ("family", "part"),
    [("llama", "model"), ("llama", "model.layers.1"), ("bart", "model.encoder"), ("clip", "vision_model")],
)
def test_a_converted_part_is_saved_with_the_whole(family, part, tmp_path):
    model, batch = build(family), inputs(family, "right")
    stock = output(model, batch)
    train(kattn.convert(model.get_submodule(part), PERFORMER))
    assert all((s.method == PERFORMER) == s.path.startswith(part) for s in kattn.layer_status(model))
    assert torch.equal(output(reloaded(model, tmp_path), batch), output(model, batch))
    kattn.restore(model.get_submodule(part))
    assert torch.equal(output(model, batch), stock) and "kattn" not in model.config.to_json_string()


def test_a_restored_part_is_saved_with_the_whole(tmp_path):
    model, batch = train(kattn.convert(build("bart"), PERFORMER)), inputs("bart", "right")
    kattn.restore(model.model.encoder)
    assert [status.reason for status in kattn.layer_status(model)] == ["not converted"] + [None] * 4
    assert torch.equal(output(reloaded(model, tmp_path), batch), output(model, batch))


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_set_attn_implementation_switches_a_conversion_off_and_on(clone, tmp_path):
    model, batch = clone(train(kattn.convert(build("llama"), LEARNED))), inputs("llama", "left")
    expected, stock = output(model, batch), output(build("llama", attn_implementation="eager"), batch)
    model.set_attn_implementation("eager")
    assert {status[1:] for status in kattn.layer_status(model)} == {(kattn.Exact(), "not converted")}
    assert torch.equal(output(model, batch), stock)
    model.save_pretrained(tmp_path / "off")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "off", attn_implementation="eager")
    assert torch.equal(output(loaded, batch), stock)
    model.set_attn_implementation("kattn")
    assert torch.equal(output(reloaded(model, tmp_path / "on"), batch), expected)


def test_restore_keeps_an_implementation_that_was_set_since():
    model = kattn.convert(build("llama"))
    model.set_attn_implementation("eager")
    assert kattn.restore(model).config._attn_implementation == "eager"


def test_a_converted_model_is_freed_without_a_collection():
    gc.disable()
    try:
        model = weakref.ref(kattn.convert(build("llama"), PERFORMER))
        assert model() is None
    finally:
        gc.enable()


def test_cross_attention_converted_alone_leaks_nothing():
    model, batch = build("bart"), inputs("bart")
    kattn.convert(model.model.decoder.layers[0].encoder_attn, kattn.Nystrom(landmarks=8))
    expected = model(**batch).logits[:, :50]
    batch["decoder_input_ids"][:, 50:] = 7
    assert error(model(**batch).logits[:, :50], expected) < 2e-6
