import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import kattn
from kattn.nn.positions import convolve
from tests.support import assert_near, error

PERFORMER = kattn.Performer(features=16)
PADDING = torch.arange(40) >= torch.tensor([[40], [25]])


@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"bias": False}, {"kdim": 12, "vdim": 20}], ids=str)
@pytest.mark.parametrize("mask", ["none", "padding", "causal", "bias"])
def test_equals_multihead_attention(options, mask, device):
    source = nn.MultiheadAttention(32, 4, **options).to(device)
    for parameter in source.parameters():
        nn.init.normal_(parameter, std=0.2)
    inputs = [torch.randn(2, 40, width, device=device) for width in (32, source.kdim, source.vdim)]
    inputs = inputs if source.batch_first else [x.transpose(0, 1) for x in inputs]
    masks = {
        "none": {},
        "padding": {"key_padding_mask": PADDING.to(device)},
        "causal": {"attn_mask": torch.ones(40, 40, dtype=torch.bool, device=device).triu(1)},
        "bias": {"attn_mask": torch.randn(8, 40, 40, device=device)},
    }[mask]
    layer = kattn.Attention.from_multihead(source, kattn.Exact())
    assert_near(layer(*inputs, **masks)[0], source(*inputs, **masks)[0])
    assert layer.state_dict().keys() == source.state_dict().keys()


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("method", [kattn.Exact(), PERFORMER, kattn.Nystrom(landmarks=4)], ids=str)
def test_stands_in_inside_an_encoder_in_both_modes(method):
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True), 2)
    ours = copy.deepcopy(stock)
    for layer in ours.layers:
        layer.self_attn = kattn.Attention.from_multihead(layer.self_attn, method)
    x = torch.randn(2, 40, 32)
    trained = ours(x, src_key_padding_mask=PADDING)[~PADDING]
    with torch.no_grad():
        assert_near(ours.eval()(x, src_key_padding_mask=PADDING)[~PADDING], trained)
        assert_near(ours.layers[0](x), ours.layers[0].train()(x))
    assert (error(trained, stock(x, src_key_padding_mask=PADDING)[~PADDING]) < 1e-5) == (method == kattn.Exact())


def test_a_decoder_layer_leaks_nothing():
    layer = nn.TransformerDecoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    layer.self_attn = kattn.Attention.from_multihead(layer.self_attn, PERFORMER)
    layer.multihead_attn = kattn.Attention.from_multihead(layer.multihead_attn, kattn.Nystrom(landmarks=4))
    x, memory, mask = torch.randn(2, 40, 32), torch.randn(2, 40, 32), nn.Transformer.generate_square_subsequent_mask(40)
    changed = torch.cat([x[:, :20], torch.randn(2, 20, 32)], 1)
    assert_near(layer(changed, memory, mask)[:, :20], layer(x, memory, mask)[:, :20], 1e-6)


@pytest.mark.parametrize(("method", "causal"), [(PERFORMER, True), (kattn.Nystrom(landmarks=4), False)], ids=str)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("conv_input", [False, True])
def test_rope_and_convolution_count_real_tokens_of_a_document(method, causal, packed, conv_input, device):
    layer = kattn.Attention(32, 4, method, num_kv_heads=2, rope=True, conv_kernel=5, conv_input=conv_input).to(device)
    mask = torch.rand(2, 60, device=device) > 0.3
    ids = (torch.arange(60, device=device) >= (33 if packed else 60)).long().expand(2, -1)
    x = torch.randn(2, 60, 32, device=device).masked_fill(~mask[..., None], torch.nan)
    out, _ = layer(x, key_mask=mask, segment_ids=ids if packed else None, is_causal=causal)
    for row in range(2):
        for document in ids.unique():
            mine = mask[row] & (ids[row] == document)
            assert_near(out[row, mine], layer(x[row, mine], is_causal=causal)[0])
    out.sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize(("causal", "reached"), [(False, [8, 9, 10, 11, 12]), (True, [10, 11, 12, 13, 14])])
def test_the_convolutions_reach(causal, reached):
    layer = kattn.Attention(8, 2, kattn.Exact(), conv_kernel=5, bias=False)
    x = torch.zeros(20, 8).index_fill(0, torch.tensor(10), 1)
    with_taps = layer(x, is_causal=causal)[0]
    nn.init.zeros_(layer.conv_weight)
    assert (with_taps - layer(x, is_causal=causal)[0]).abs().sum(1).nonzero()[:, 0].tolist() == reached


@pytest.mark.parametrize("causal", [False, True])
def test_the_inputs_convolution_is_a_depthwise_one_before_the_layer(causal):
    layer, plain = kattn.Attention(8, 2, PERFORMER, conv_kernel=3, conv_input=True), kattn.Attention(8, 2, PERFORMER)
    plain.load_state_dict(layer.state_dict(), strict=False)
    x = torch.randn(2, 20, 8)
    mixed = nn.functional.conv1d(x.mT, layer.conv_weight[:, None], padding=1 + causal, groups=8)[..., :20].mT
    expected = plain(mixed, is_causal=causal)[0]
    assert_near(layer(x, is_causal=causal)[0], expected)
    if causal:
        state = kattn.CausalState()
        assert_near(torch.cat([layer(part, is_causal=True, state=state)[0] for part in x.split(7, 1)], 1), expected)
    with pytest.raises(ValueError, match="one tensor"):
        layer(x, x, x + 1)


def test_rope_makes_order_matter():
    x = torch.randn(10, 8)
    for rope in (False, True):
        layer = kattn.Attention(8, 2, kattn.Exact(), rope=rope)
        assert (error(layer(x.flip(0))[0].flip(0), layer(x)[0]) > 1e-3) == rope


def train(run, layer, inputs, steps=3):
    """Two forward passes and one backward pass a step."""
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (run(inputs).square().mean() + run(2 * inputs).square().mean()).backward()
        optimizer.step()
    return layer.in_proj_weight.detach()


def redrawing(every=1):
    torch.manual_seed(0)
    return kattn.Attention(16, 2, PERFORMER, redraw_every=every), torch.randn(4, 30, 16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_redrawing_is_safe_under_checkpointing(reentrant):
    (plain, x), (checkpointed, _), (fixed, _) = redrawing(), redrawing(), redrawing(every=0)
    expected = train(lambda x: plain(x)[0], plain, x)
    ours = train(
        lambda x: checkpoint(lambda x: checkpointed(x)[0], x, use_reentrant=reentrant), checkpointed, x.requires_grad_()
    )
    assert_near(ours, expected, 1e-6)
    assert error(train(lambda x: fixed(x)[0], fixed, x), expected) > 1e-4


def test_the_schedule_survives_a_save_and_ignores_other_optimizers():
    (layer, x), (resumed, _) = redrawing(every=2), redrawing(every=2)
    train(lambda x: layer(x)[0], layer, x, steps=3)
    assert torch.equal(layer.mechanism.projections, PERFORMER.draw(8, 1))
    resumed.load_state_dict(layer.state_dict())
    resumed(x)
    torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1).step()
    assert torch.equal(resumed.mechanism.projections, PERFORMER.draw(8, 1))
    train(lambda x: resumed(x)[0], resumed, x, steps=1)
    assert torch.equal(resumed.mechanism.projections, PERFORMER.draw(8, 2))


def _train_one_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    layer, x = redrawing()
    wrapped = nn.parallel.DistributedDataParallel(layer)
    torch.save(train(lambda x: wrapped(x)[0], layer, x.chunk(2)[rank]), f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_redrawing_under_ddp_equals_one_process(tmp_path):
    torch.multiprocessing.spawn(_train_one_rank, (str(tmp_path),), nprocs=2)
    layer, x = redrawing()
    expected = train(lambda x: layer(x)[0], layer, x)
    for rank in range(2):
        assert_near(torch.load(tmp_path / f"{rank}.pt"), expected, 1e-6)


def test_projections_stay_fp32(device):
    layer = kattn.Attention(16, 2, PERFORMER).to(device, torch.bfloat16)
    assert torch.equal(layer.mechanism.projections, PERFORMER.draw(8).to(device))
    assert layer(torch.randn(1, 9, 16).to(device, torch.bfloat16))[0].dtype == torch.bfloat16


def test_dropout_applies_to_exact_in_training_only():
    layer, x = kattn.Attention(16, 2, kattn.Exact(), dropout=0.5), torch.randn(1, 9, 16)
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert torch.equal(layer.eval()(x)[0], layer(x)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"need_weights": True}, "need_weights=False"),
        ({"attn_mask": torch.randn(9, 9)}, "Exact"),
        ({"attn_mask": torch.ones(9, 9, dtype=torch.bool).tril(-1)}, "Exact"),
        ({"key_padding_mask": torch.ones(1, 9)}, "-inf"),
    ],
)
def test_what_it_cannot_do_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        kattn.Attention(16, 2, PERFORMER)(torch.randn(1, 9, 16), **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "taps"), [(3, 7), (70, 1), (130, 35), (90, 71)])
def test_gradients_of_the_convolution(causal, length, taps):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3, length, 4), (3, taps)]]
    assert torch.autograd.gradcheck(lambda *x: convolve(*x, None, None, causal), inputs, fast_mode=True)
