"""Converting modules that call SDPA or hold an nn.MultiheadAttention."""

import copy
import functools
import logging
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as renamed
from torch.utils.checkpoint import checkpoint

import kattn
from tests.methods.softmax import Softmax
from tests.support import assert_near, error

NYSTROM, PERFORMER, REFINED = kattn.Nystrom(8), kattn.Performer(16), kattn.Refined(0.5, fallback=False, chunk=16)


def helper(*tensors):
    return renamed(*tensors)


class Attention(nn.Module):
    def __init__(self, attend=None):
        super().__init__()
        self.heads, self.q, self.kv, self.attend = 2, nn.Linear(16, 16), nn.Linear(16, 32), attend

    def project(self, x, memory):
        parts = (self.q(x), *self.kv(x if memory is None else memory).chunk(2, -1))
        return [part.unflatten(2, (2, -1)).transpose(1, 2) for part in parts]

    def forward(self, x, memory=None):
        return self.attend(*self.project(x, memory)).transpose(1, 2).flatten(2)


class Inner(nn.Module):
    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value)


class Processor:
    def __call__(self, *tensors):
        return helper(*tensors)


WAYS = {
    "function": lambda: F.scaled_dot_product_attention,
    "helper": lambda: helper,
    "partial": lambda: functools.partial(renamed, scale=0.3),
    "object": Processor,
    "module": Inner,
}


def stack():
    return nn.Sequential(Attention(helper), nn.GELU(), Attention(helper))


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_sdpa_is_reached_and_restored(way):
    model, x = Attention(WAYS[way]()), torch.randn(2, 50, 16)
    stock, keys = model(x), list(model.state_dict())
    assert error(kattn.convert(model, PERFORMER)(x), stock) > 1e-3
    assert [status[1:] for status in kattn.layer_status(model)] == [(PERFORMER, None)]
    assert_near(kattn.convert(model, Softmax())(x), stock)
    assert torch.equal(kattn.restore(model)(x), stock)
    assert (type(model), list(model.state_dict())) == (Attention, keys)


def test_no_other_module_or_thread_is_touched():
    first, second, x = Attention(helper), Attention(helper), torch.randn(1, 50, 16)
    stock, seen = second(x), []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: seen.append(second(x)))
        thread.start()
        thread.join()

    first.q.register_forward_hook(meanwhile)
    kattn.convert(first, NYSTROM)(x)
    with pytest.raises(RuntimeError):
        first(x[..., :3])
    assert torch.equal(seen[0], stock) and torch.equal(second(x), stock)


def test_patterns_and_the_summary(caplog):
    with caplog.at_level(logging.INFO, "kattn"):
        model = kattn.convert(stack(), {"2": "refined"})
    assert [status.method for status in kattn.layer_status(model)] == [kattn.Exact(), kattn.Refined()]
    assert caplog.messages == [
        "Sequential: 1 layer runs exact (no pattern matches it); 1 layer runs refined beyond 1,024 tokens"
    ]


def test_an_exact_layer_inside_a_converted_one_stays_exact():
    class Outer(Attention):
        def forward(self, x):
            return self.attend(x) if x.ndim == 3 else F.scaled_dot_product_attention(x, x, x)

    model, x = Outer(Attention(helper)), torch.randn(1, 50, 16)
    stock = model(x)
    with pytest.warns(UserWarning, match="without calling"):
        assert torch.equal(kattn.convert(model, {"attend": "exact", "*": NYSTROM})(x), stock)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_converted_and_restores_alone(clone):
    model, x = stack(), torch.randn(1, 50, 16)
    stock, converted, other = model(x), kattn.convert(model, PERFORMER)(x), clone(model)
    assert torch.equal(other(x), converted)
    assert torch.equal(kattn.restore(other)(x), stock) and torch.equal(model(x), converted)


def test_a_forward_that_a_library_has_hooked_is_reached():
    model, x = Attention(helper), torch.randn(1, 50, 16)
    expected = kattn.convert(copy.deepcopy(model), NYSTROM)(x)
    model.forward = functools.partial(model.forward)
    assert torch.equal(kattn.convert(model, NYSTROM)(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    model, x = kattn.convert(stack(), NYSTROM), torch.randn(1, 50, 16, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert_near(x.grad, expected)


@pytest.mark.parametrize("way", ["helper", "module"])
@pytest.mark.parametrize("method", [NYSTROM, REFINED], ids=str)
def test_cross_attention_of_equal_lengths_is_exact(way, method):
    model, (x, memory) = Attention(WAYS[way]()), torch.randn(2, 1, 100, 16)
    stock = model(x, memory)
    assert torch.equal(kattn.convert(model, method)(x, memory=memory), stock)
    assert "pools queries" in kattn.layer_status(model)[0].reason


@pytest.mark.parametrize("method", [NYSTROM, PERFORMER, REFINED], ids=str)
def test_torchs_decoder_leaks_nothing(method):
    model = kattn.convert(nn.Transformer(16, 2, 1, 1, 16, batch_first=True).eval(), method)
    (source, target), mask = torch.randn(2, 1, 100, 16), nn.Transformer.generate_square_subsequent_mask(100)
    expected = model(source, target, tgt_mask=mask)[:, :50]
    target[:, 50:] = 7
    assert_near(model(source, target, tgt_mask=mask)[:, :50], expected, 2e-6)


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_torchs_encoder_leaves_its_fast_path_only_to_approximate(padded):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2).eval()
    x, real = torch.randn(2, 60, 16), torch.arange(60) < torch.tensor([[60], [40 if padded else 60]])
    run = functools.partial(model, x, src_key_padding_mask=~real if padded else None)
    stock = run()
    kattn.convert(model)
    assert torch.equal(run(), stock)
    Softmax.calls.clear()
    kattn.convert(model, Softmax())
    assert_near(run()[real], stock[real])
    assert len(Softmax.calls) == 2


@torch.no_grad()
def test_attention_converted_without_its_layer_is_not_bypassed():
    layer, x = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval(), torch.randn(1, 60, 16)
    expected = kattn.convert(copy.deepcopy(layer), NYSTROM)(x)
    kattn.convert(layer.self_attn, NYSTROM)
    assert_near(layer(x), expected)


@pytest.mark.parametrize("shape", [(30, 16), (30, 2, 16)])
@pytest.mark.parametrize("averaged", [False, True])
def test_multihead_attention_still_gives_its_weights(shape, averaged):
    layer, x = nn.MultiheadAttention(16, 2), torch.randn(shape)
    options = {"attn_mask": torch.ones(30, 30).bool().triu(1), "average_attn_weights": averaged}
    stock, weights = layer(x, x, x, **options)
    out, found = kattn.convert(layer, PERFORMER)(x, x, x, **options)
    assert error(out, stock) > 1e-3 and found.shape == weights.shape
    assert_near(found, weights)


def test_meeting_no_attention_is_told():
    class Switched(nn.Module):
        def forward(self, x, fused=False):
            return F.scaled_dot_product_attention(x, x, x) if fused else x

    with pytest.raises(ValueError, match="no layer that uses scaled_dot_product_attention"):
        kattn.convert(nn.Sequential(nn.Linear(4, 4)))
    model, x = kattn.convert(Switched()), torch.randn(1, 1, 9, 4)
    with pytest.warns(UserWarning, match="without calling"):
        model(x)
    assert "without calling" in kattn.layer_status(model)[0].reason
    model(x, True)
    assert kattn.layer_status(model)[0].method == kattn.Refined()


def test_a_pipeline_is_converted_by_its_components():
    pipeline = SimpleNamespace(components={"unet": stack(), "scheduler": None})
    assert kattn.convert(pipeline, {"unet.0": "refined"}) is pipeline
    assert [status.reason is None for status in kattn.layer_status(pipeline)] == [True, False]


def test_calibrate_and_measure():
    model, x = stack(), torch.randn(2, 200, 16)
    measured = kattn.measure(model, x, NYSTROM).layers
    assert [result.layer for result in measured if result.method == str(NYSTROM) and result.error > 0] == ["0", "2"]
    results = kattn.calibrate(model, x, 0.3)
    assert [result.status for result in results] == kattn.layer_status(model)
    assert all(result.checked_error <= 0.3 and result.status.method.name == "refined" for result in results)
