"""torch.compile, torch.export, torch.jit.trace and ONNX."""

import onnxruntime
import pytest
import torch
from torch import nn
from transformers import masking_utils

import kattn
from tests.hf.models import build
from tests.support import assert_near, error
from tests.test_modules import Attention, Inner, helper

# It approximates beyond 64 tokens when causal, and beyond two clusters when not.
REFINED = kattn.Refined(0.5, fallback=False, chunk=64)
PERFORMER, NYSTROM = kattn.Performer(16), kattn.Nystrom(8)
LENGTH = torch.export.Dim("length", min=2, max=2048)


class Text(nn.Module):
    def __init__(self, family, method):
        super().__init__()
        self.model = kattn.convert(build(family, num_hidden_layers=1).base_model, method)
        self.options = {"use_cache": False} if family == "llama" else {}

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask, **self.options).last_hidden_state


class Encoder(nn.Module):
    def __init__(self, method):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
        self.rest = nn.Sequential(Attention(helper), Attention(Inner()))
        kattn.convert(self, method)

    def forward(self, ids, mask):
        return self.rest(self.layer(self.embed(ids), src_key_padding_mask=mask == 0))


def model_of(family, method):
    return (Encoder(method) if family == "torch" else Text(family, method)).eval()


def text(length):
    return torch.randint(3, 100, (2, length)), (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()


@pytest.mark.parametrize("family", ["bert", "llama", "torch"])
@torch.no_grad()
def test_an_export_from_a_short_input_is_right_at_every_length(family):
    model = model_of(family, REFINED)
    program = torch.export.export(model, text(12), dynamic_shapes=[{1: LENGTH}] * 2).module()
    for batch in map(text, (5, 64, 300)):
        assert_near(program(*batch), model(*batch))
    assert error(program(*batch), kattn.restore(model)(*batch)) > 1e-4


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("family", "method"), [("bert", REFINED), ("bert", PERFORMER), ("torch", REFINED)], ids=str)
@torch.no_grad()
def test_a_trace_is_right_at_other_lengths(family, method):
    model = model_of(family, method)
    traced = torch.jit.trace(model, text(600), check_trace=False)
    for batch in map(text, (5, 300)):
        assert_near(traced(*batch), model(*batch))


@pytest.mark.parametrize("family", ["bert", "llama", "torch"])
def test_it_compiles_whole_with_the_same_gradients(family):
    torch.compiler.reset()
    model, batch = model_of(family, REFINED), text(200)
    outs = [run(*batch) for run in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)]
    weights, first = torch.randn_like(outs[0]), next(model.parameters())
    assert_near(*outs)
    assert_near(*(torch.autograd.grad(out, first, weights)[0] for out in outs), 1e-4)


@torch.no_grad()
def test_the_default_compiles_whole_with_a_cache_and_no_mask():
    torch.compiler.reset()
    model = kattn.convert(build("llama", num_hidden_layers=1))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for length in (20, 1100):
        ids = text(length)[0]
        assert_near(compiled(ids).logits, model(ids).logits, 1e-3)


@torch.no_grad()
def test_compiled_packed_documents_stay_apart_at_any_length():
    torch.compiler.reset()
    model = Text("llama", REFINED).model
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    for sizes in ([150, 90], [300]):
        positions = torch.cat([torch.arange(n) for n in sizes])[None]
        batch = {"input_ids": positions % 97 + 3, "position_ids": positions, "use_cache": False}
        assert_near(compiled(**batch)[0], model(**batch)[0])


@pytest.mark.filterwarnings("ignore:.*ran exact attention")
@pytest.mark.parametrize("is_expected", [False, True])
@torch.no_grad()
def test_a_compiled_overlay_is_never_taken_for_a_causal_mask(is_expected):
    torch.compiler.reset()
    model, positions = Text("llama", REFINED).model, torch.arange(100)[None] % 60
    model.layers[0].self_attn.kattn.may_have_overlay = is_expected

    def run(x):
        blocks = torch.where(positions < 20, 0, -1)
        mask = masking_utils.create_causal_mask(model.config, x, None, None, positions, block_sequence_ids=blocks)
        return model(inputs_embeds=x, attention_mask=mask, position_ids=positions, use_cache=False)[0]

    x, compiled = torch.randn(1, 100, 32), torch.compile(run, backend="eager")
    try:
        assert_near(compiled(x), run(x))
    except RuntimeError as refusal:
        assert not is_expected and "outside torch.compile" in str(refusal)


@pytest.mark.parametrize(("family", "method"), [("bert", NYSTROM), ("llama", PERFORMER), ("torch", PERFORMER)], ids=str)
@torch.no_grad()
def test_onnx_runtime_agrees_at_every_length(family, method):
    model = model_of(family, method)
    program = torch.onnx.export(model, text(100), dynamic_shapes=[{1: LENGTH}] * 2, optimize=False, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for ids, mask in map(text, (5, 64, 333)):
        (out,) = session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})
        assert_near(torch.from_numpy(out), model(ids, mask), 1e-4)


def test_onnx_refuses_refined_and_names_the_way_out():
    model = kattn.convert(Attention(helper)).eval()
    with pytest.raises(Exception, match=r"Use torch\.export, or kattn\.restore"):
        torch.onnx.export(model, (torch.randn(2, 9, 16),), dynamic_shapes=[{1: LENGTH}], verbose=False)
