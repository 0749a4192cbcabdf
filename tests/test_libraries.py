"""Tiny random models from diffusers, timm and sentence-transformers."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch

import kattn
from tests.hf.models import build, tokenizer
from tests.methods.softmax import Softmax
from tests.support import assert_near, error

diffusers = pytest.importorskip("diffusers")
NYSTROM, REFINED = kattn.Nystrom(4), kattn.Refined(0.5, fallback=False)
SHAPE = {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "num_layers": 1}


def dit():
    model = diffusers.DiTTransformer2DModel(**SHAPE, sample_size=16, norm_num_groups=2, num_embeds_ada_norm=8)
    return model, {"hidden_states": torch.randn(1, 4, 16, 16), "class_labels": torch.tensor([1])}, 1, 0


def flux():
    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 4)}
    inputs = {"hidden_states": torch.randn(1, 64, 4), "encoder_hidden_states": torch.randn(1, 64, 8)}
    inputs |= {"pooled_projections": torch.randn(1, 8), "img_ids": torch.rand(64, 3), "txt_ids": torch.zeros(64, 3)}
    return diffusers.FluxTransformer2DModel(**SHAPE, **sizes, num_single_layers=1), inputs, 2, 0


def wan():
    model = diffusers.WanTransformer3DModel(**SHAPE, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=16)
    return model, {"hidden_states": torch.randn(1, 4, 4, 8, 8), "encoder_hidden_states": torch.randn(1, 64, 8)}, 1, 1


def unet():
    model = diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, cross_attention_dim=6,
        attention_head_dim=2, down_block_types=("CrossAttnDownBlock2D",), up_block_types=("UpBlock2D",),
    )  # fmt: skip
    return model, {"sample": torch.randn(1, 4, 8, 8), "encoder_hidden_states": torch.randn(1, 64, 6)}, 2, 2


def check(model, run, own, cross):
    """`own` layers have self-attention or joint attention, and `cross` attend to another sequence of their length."""
    stock = run()
    Softmax.calls.clear()
    kattn.convert(model, Softmax())
    assert_near(run(), stock)
    assert len(Softmax.calls) == own + cross
    kattn.convert(model, NYSTROM)
    assert error(run(), stock) > 1e-6
    methods = [status.method for status in kattn.layer_status(model)]
    assert (methods.count(NYSTROM), methods.count(kattn.Exact())) == (own, cross)
    kattn.restore(model)
    assert torch.equal(run(), stock)


@pytest.mark.parametrize("make", [dit, flux, wan, unet])
def test_diffusers_models(make):
    model, inputs, *counts = make()
    check(model.eval(), lambda: model(**inputs, timestep=torch.tensor([1])).sample, *counts)


def test_diffusers_checkpoints_and_compiles():
    model, inputs, *_ = wan()
    kattn.convert(model, REFINED)

    def gradient(run):
        out = run(**inputs, timestep=torch.tensor([1])).sample
        return torch.autograd.grad(out.square().sum(), model.patch_embedding.weight)[0]

    expected = gradient(model)
    model.enable_gradient_checkpointing()
    assert_near(gradient(model), expected)
    torch.compiler.reset()
    assert_near(gradient(torch.compile(model, fullgraph=True, backend="eager")), expected, 1e-4)


def test_a_diffusers_pipeline_converts_whole_and_saves(tmp_path):
    model = diffusers.UNet2DModel(
        sample_size=8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, attention_head_dim=4,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
    )  # fmt: skip
    pipeline = diffusers.DDPMPipeline(model.eval(), diffusers.DDPMScheduler())

    def run(pipeline=pipeline):
        options = {"generator": torch.manual_seed(0), "num_inference_steps": 1, "output_type": "np"}
        return torch.from_numpy(pipeline(**options).images)

    check(pipeline, run, 1, 0)
    kattn.convert(pipeline).save_pretrained(tmp_path)
    assert_near(run(diffusers.DiffusionPipeline.from_pretrained(tmp_path)), run(), 1e-4)


@pytest.fixture
def timm():
    """Its models need nothing of torchvision, which does not load with every build of torch."""
    if importlib.util.find_spec("timm") is None:
        pytest.skip("timm is not installed")
    parts = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ".models")
    names = [] if importlib.util.find_spec("torchvision") else [f"torchvision{part}" for part in parts]
    sys.modules.update({name: mock.MagicMock(FrozenBatchNorm2d=type("Frozen", (), {})) for name in names})
    try:
        return importlib.import_module("timm")
    finally:
        for name in names:
            del sys.modules[name]


def test_timms_vit(timm):
    model = timm.models.VisionTransformer(img_size=32, patch_size=4, embed_dim=16, depth=2, num_heads=2).eval()
    image = torch.randn(1, 3, 32, 32)
    check(model, lambda: model.forward_features(image), 2, 0)


def test_sentence_transformers_convert_save_and_open(tmp_path):
    library, texts = pytest.importorskip("sentence_transformers"), ["some words " * 20, "others " * 30]
    build("bert").bert.save_pretrained(tmp_path / "stock")
    tokenizer().save_pretrained(tmp_path / "stock")
    model = library.SentenceTransformer(str(tmp_path / "stock"), device="cpu")
    stock = model.encode(texts, convert_to_tensor=True)
    expected = kattn.convert(model, REFINED).encode(texts, convert_to_tensor=True)
    model.save(str(tmp_path / "converted"), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path / "converted"), device="cpu")
    assert torch.equal(loaded.encode(texts, convert_to_tensor=True), stock) and error(expected, stock) > 1e-6
    assert torch.equal(kattn.convert(loaded).encode(texts, convert_to_tensor=True), expected)
    assert len(kattn.calibrate(loaded, dict(tokenizer()(texts, padding=True, return_tensors="pt")), 0.2)) == 2
