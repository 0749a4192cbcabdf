"""Saved conversions in the usual loaders."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedModel

import kattn
from kattn.models import transformer
from tests.hf.models import VISION, build, inputs, output, tokenizer
from tests.hf.test_saving import edit_config
from tests.hf.test_switching import LEARNED, PERFORMER, train

PLAN = {"layers.0": kattn.Refined(0.5, fallback=False, chunk=16), "layers.1": "exact"}
BATCH = inputs("llama", "left")
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def register(monkeypatch):
    """`kattn.register`, undone after the test."""
    for owner in (PreTrainedModel, peft.PeftModel, peft.config.PeftConfigMixin):
        for name in ("from_pretrained", "_from_config", "set_attn_implementation", "load_adapter", "from_json_file"):
            if hasattr(owner, name):
                monkeypatch.setattr(owner, name, next(vars(x)[name] for x in owner.__mro__ if name in vars(x)))
    check = "_check_and_adjust_attn_implementation"
    monkeypatch.setattr(PreTrainedModel, check, getattr(PreTrainedModel, check))
    for kind in ("", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification"):
        mapping = getattr(transformers, f"AutoModel{kind}")._model_mapping
        monkeypatch.setattr(mapping, "_extra_content", dict(mapping._extra_content))
    return kattn.register.__wrapped__


def assert_same(loaded, model):
    assert [status[1:] for status in kattn.layer_status(loaded)] == [status[1:] for status in kattn.layer_status(model)]
    assert torch.equal(output(loaded, BATCH), output(model, BATCH))


def test_a_conversion_that_needs_no_training_opens_anywhere_and_comes_back(tmp_path, register):
    model = kattn.convert(build("llama"), PLAN)
    model.save_pretrained(tmp_path)
    assert "attn_implementation" not in (tmp_path / "config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded, build("llama"))
    assert_same(kattn.convert(loaded), model)
    assert_same(kattn.from_pretrained(tmp_path), model)
    assert {status.method for status in kattn.layer_status(kattn.convert(loaded))} == {kattn.Refined()}
    assert "kattn" not in kattn.restore(AutoModel.from_pretrained(tmp_path)).config.to_json_string()
    register()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path), build("llama"))
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="kattn"), model)


@pytest.mark.parametrize("family", ["llama", "clip", "bart"])
def test_any_stock_model_takes_the_name(family, tmp_path, register):
    register()
    model, expected = build(family), kattn.layer_status(kattn.convert(build(family)))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="kattn")
    assert torch.equal(output(loaded, inputs(family)), output(model, inputs(family)))
    built = type(model)._from_config(build(family).config, attn_implementation="kattn")
    model.set_attn_implementation("kattn")
    assert [kattn.layer_status(x) for x in (loaded, built, model)] == [expected] * 3


def test_a_trained_conversion_opens_after_register(tmp_path, register):
    model = train(kattn.convert(build("llama"), LEARNED))
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"kattn\.register"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    register()
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert_same(loaded, model)
    assert_same(transformers.pipeline("text-generation", str(tmp_path), device="cpu").model, model)
    assert_same(AutoModel.from_pretrained(tmp_path), model.model)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="kattn"), model)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="sdpa"), build("llama"))


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_formats_open_after_register(version, tmp_path, register):
    build("llama").save_pretrained(tmp_path)
    model = train(kattn.convert(build("llama"), PERFORMER))
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    tensors |= {name: x for name, x in model.state_dict().items() if ".kattn.projections_" in name}
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    method = {"name": "performer", "features": 16, "seed": 0}
    layers = [{"path": f"model.layers.{n}.self_attn", "method": method, "reason": None} for n in range(2)]
    marker = "converted by kattn, so load it with kattn.from_pretrained"
    saved = {"attn_implementation": marker, "kattn": {"format": version, "eager": False, "layers": layers}}
    edit_config(tmp_path, lambda config: config.update(saved))
    assert_same(kattn.from_pretrained(tmp_path), model)
    register()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_a_layer_that_calls_sdpa_itself_is_saved_too(tmp_path):
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)).eval()
    train(kattn.convert(model, {"head": PERFORMER})).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"kattn\.register"):
        AutoModel.from_pretrained(tmp_path)
    loaded, image = kattn.from_pretrained(tmp_path), inputs("vit")
    assert kattn.layer_status(loaded)[-1].method == PERFORMER
    assert torch.equal(loaded(**image).pooler_output, model(**image).pooler_output)


@pytest.mark.parametrize("saver", ["peft", "transformers"])
@pytest.mark.parametrize("method", [PLAN, LEARNED], ids=["untrained", "trained"])
def test_an_adapter_keeps_its_conversion(saver, method, tmp_path, register):
    base, folder = str(tmp_path / "base"), str(tmp_path / "adapter")
    build("llama").save_pretrained(base)
    model = train(kattn.convert(AutoModelForCausalLM.from_pretrained(base), method))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config) if saver == "peft" else model.add_adapter(config) or model
    model.eval().save_pretrained(folder)
    loaders = [
        lambda: AutoModelForCausalLM.from_pretrained(folder),
        lambda: peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder),
        lambda: peft.AutoPeftModelForCausalLM.from_pretrained(folder),
    ]
    for load in loaders:
        if method is PLAN:
            assert_same(kattn.convert(load()), model)
        else:
            with pytest.raises(KeyError, match=r"kattn\.register"):
                load()
    register()
    assert_same(AutoModelForCausalLM.from_pretrained(folder, attn_implementation="kattn"), model)
    for load in loaders if method is LEARNED else ():
        assert_same(load(), model)
    kattn.restore(model).save_pretrained(folder)
    assert "kattn" not in str(json.loads((tmp_path / "adapter/adapter_config.json").read_text())["auto_mapping"])


@pytest.mark.parametrize(
    ("head", "task"), [("CausalLM", "text-generation"), ("SequenceClassification", "text-classification")]
)
def test_kattns_own_model_opens_after_register(head, task, tmp_path, register):
    model = train(getattr(transformer, f"KattnFor{head}")(transformer.KattnConfig(method="performer"))).eval()
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="KattnConfig"):
        AutoModel.from_pretrained(tmp_path)
    register()
    pipeline = transformers.pipeline(task, str(tmp_path), device="cpu")
    assert pipeline("hello", **({"max_new_tokens": 2} if head == "CausalLM" else {}))
    for loaded in (pipeline.model, AutoModel.from_pretrained(tmp_path)):
        assert type(loaded) is type(model)
        assert torch.equal(loaded(**BATCH).logits, model(**BATCH).logits)
