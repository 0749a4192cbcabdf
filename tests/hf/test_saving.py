import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kattn
from tests.hf.models import APPROXIMABLE, build, inputs, output, tokenizer

PERFORMER = kattn.Performer(features=32)


def projections(model):
    return [x for name, x in model.state_dict().items() if "projections" in name]


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def saved(tmp_path):
    kattn.convert(build("llama"), PERFORMER).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", APPROXIMABLE)
def test_save_load_save_load(family, tmp_path):
    model, batch = kattn.convert(build(family), PERFORMER), inputs(family, "right")
    for x in projections(model):
        x.normal_()  # so that no seed could bring them back
    expected, status = output(model, batch), kattn.layer_status(model)
    for name, shard in [("first", "1GB"), ("second", "20KB")]:
        model.save_pretrained(tmp_path / name, max_shard_size=shard)
        loaded = kattn.from_pretrained(tmp_path / name)
        assert (type(loaded), kattn.layer_status(loaded)) == (type(model), status)
        assert torch.equal(output(loaded, batch), expected)
        model = loaded
    assert torch.equal(output(kattn.restore(model), batch), output(build(family), batch))


def test_projections_stay_fp32(tmp_path):
    model = kattn.convert(build("llama"), PERFORMER)
    expected = [x.clone() for x in projections(model)]
    model.bfloat16().save_pretrained(tmp_path)
    loaded = kattn.from_pretrained(tmp_path, dtype=torch.float16)
    assert loaded.dtype == torch.float16
    assert all(x.dtype == torch.float32 and x.equal(y) for x, y in zip(projections(loaded), expected, strict=True))


def test_other_loaders_fail_and_name_the_way(saved):
    with pytest.raises(ValueError, match=r"kattn\.from_pretrained"):
        transformers.AutoModel.from_pretrained(saved)
    with pytest.raises(ValueError, match=r"kattn\.from_pretrained"):
        transformers.pipeline("text-generation", str(saved))


def test_loading_fails_without_kattn_too(saved):
    code = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    assert (
        "kattn.from_pretrained"
        in subprocess.run([sys.executable, "-c", code, saved], capture_output=True, text=True).stderr
    )


def test_a_tower_does_not_load_unconverted(tmp_path):
    kattn.convert(build("clip"), PERFORMER).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"kattn\.from_pretrained"):
        transformers.CLIPVisionModel.from_pretrained(tmp_path)


def test_a_loaded_model_works_in_a_pipeline(saved):
    model, words = kattn.from_pretrained(saved), tokenizer()
    options = {"max_new_tokens": 6, "do_sample": False}
    expected = words.decode(
        model.generate(**words("hello there", return_tensors="pt"), **options)[0], skip_special_tokens=True
    )
    assert (
        transformers.pipeline("text-generation", model, tokenizer=words, device="cpu")("hello there", **options)[0][
            "generated_text"
        ]
        == expected
    )


def test_a_restored_model_saves_as_stock(saved, tmp_path):
    kattn.restore(kattn.from_pretrained(saved)).save_pretrained(tmp_path / "stock")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    assert torch.equal(output(stock, inputs("llama")), output(build("llama"), inputs("llama")))
    with pytest.raises(ValueError, match="not a converted model"):
        kattn.from_pretrained(tmp_path / "stock")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["kattn"].update(format=4), "upgrade"),
        (lambda config: config["kattn"]["layers"].pop(), "describes 1 attention layers"),
        (lambda config: config.update(architectures=["pipeline"]), "model_class"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(saved, change, message):
    edit_config(saved, change)
    with pytest.raises(ValueError, match=message):
        kattn.from_pretrained(saved)


def test_missing_projections_are_refused(saved):
    tensors = {
        name: x.clone() for name, x in load_file(saved / "model.safetensors").items() if "projections_1" not in name
    }
    save_file(tensors, saved / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(ValueError, match="lacks the projections"):
        kattn.from_pretrained(saved)


def test_format_1_as_written(tmp_path):
    """Spelled out here, so that a change of format cannot pass unnoticed."""
    model = build("llama")
    model.save_pretrained(tmp_path)
    saved = torch.randn(4, 8)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    save_file(
        tensors | {"model.layers.1.self_attn.kattn.projections_1": saved},
        tmp_path / "model.safetensors",
        metadata={"format": "pt"},
    )
    methods = [
        {"name": "refined", "tolerance": 0.03, "budget": None, "fallback": True, "chunk": 1024},
        {"name": "performer", "features": 4, "seed": 0},
    ]
    layers = [
        {"path": f"model.layers.{n}.self_attn", "method": method, "reason": None} for n, method in enumerate(methods)
    ]
    marker = "converted by kattn, so load it with kattn.from_pretrained"
    edit_config(
        tmp_path,
        lambda config: config.update(attn_implementation=marker, kattn={"format": 1, "eager": False, "layers": layers}),
    )
    loaded = kattn.from_pretrained(tmp_path)
    assert [status.method for status in kattn.layer_status(loaded)] == [kattn.Refined(0.03), kattn.Performer(4)]
    assert torch.equal(projections(loaded)[0], saved)
