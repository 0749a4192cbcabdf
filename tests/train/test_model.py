import json

import pytest
import torch
import transformers

import kattn
from kattn.models import transformer
from kattn.models.transformer import HEADS, KattnConfig, KattnForCausalLM
from kattn.nn.dropout import Dropout
from tests.support import assert_near

IDS = torch.randint(1, 257, (2, 40), generator=torch.Generator().manual_seed(0))


def build(head, **options):
    return HEADS[head](
        KattnConfig(**{"method": "performer:features=16", "conv_kernel": 3, "max_position_embeddings": 64} | options)
    ).eval()


def logits(model, ids, mask=None):
    return (model(ids, ids, mask, mask) if isinstance(model, HEADS["pair"]) else model(ids, mask)).logits


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(("positions", "pooling"), [("learned", "mean"), ("rope", "ends")])
def test_padding_changes_nothing(head, positions, pooling):
    model, mask = build(head, positions=positions, pooling=pooling), (torch.arange(40) >= 10).expand(2, -1)
    padded, plain = logits(model, IDS, mask), logits(model, IDS[:, 10:])
    assert_near(padded[:, 10:] if padded.ndim == 3 else padded, plain)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("converted", [False, True])
def test_saves_and_loads_with_the_methods_it_has(head, converted, tmp_path):
    model = build(head, redraw_every=5)
    if converted:
        kattn.convert(model, {"layers.0": "performer:features=8", "*": "refined"})
    model.layers[0].attention.mechanism.projections.normal_()
    model.save_pretrained(tmp_path)
    loaded = kattn.from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    assert torch.equal(logits(loaded, IDS), logits(model, IDS))
    halved = kattn.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(
        halved.layers[0].attention.mechanism.projections, model.layers[0].attention.mechanism.projections
    )
    with pytest.raises(ValueError, match="KattnConfig"):
        transformers.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("causal", [False, True])
def test_a_causal_classifier_sees_no_later_token(causal, tmp_path):
    build("token", causal=causal, conv_input=True).save_pretrained(tmp_path)
    model = kattn.from_pretrained(tmp_path)
    assert torch.allclose(model(IDS).logits[:, :20], model(IDS[:, :20]).logits, atol=1e-5) == causal


def test_generates_what_a_full_pass_predicts():
    model = build("causal")
    out = model.generate(IDS, max_new_tokens=6, do_sample=False)
    assert torch.equal(out[:, 40:], model(out).logits[:, 39:-1].argmax(-1))
    assert model.generate(IDS, max_new_tokens=3, num_beams=2).shape == (2, 43)


def test_is_measured_against_its_exact_self():
    model = build("causal")
    report = kattn.measure(model, IDS)
    assert report.outputs["converted"]["perplexity"] == pytest.approx(
        model(IDS, labels=IDS).loss.exp().item(), rel=1e-5
    )
    assert report.outputs["exact"]["perplexity"] == pytest.approx(
        kattn.convert(model, "exact")(IDS, labels=IDS).loss.exp().item(), rel=1e-5
    )


def test_what_it_cannot_do():
    with pytest.raises(ValueError, match="cannot be causal"):
        KattnForCausalLM(KattnConfig(method="nystrom"))
    with pytest.raises(ValueError, match="cannot be causal"):
        kattn.convert(build("causal"), "nystrom")
    with pytest.raises(ValueError, match="beyond the model's 64 positions"):
        build("sequence")(IDS.repeat(1, 2))


def test_dropout_is_unbiased_and_follows_the_global_generator():
    dropout, x = Dropout(0.3), torch.ones(1001, 333)
    torch.manual_seed(5)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(5)
    assert dropout(x).equal(first) and not first.equal(second)
    assert abs((first == 0).float().mean() - 0.3) < 0.005 and abs(first.mean() - 1) < 0.01
    assert dropout.eval()(x).equal(x)


def test_training_in_slabs_equals_the_whole_batch(monkeypatch):
    model = transformer.KattnForSequenceClassification(transformer.KattnConfig(dropout=0.0, method="performer"))
    ids = torch.randint(1, 257, (5, 40))
    mask = torch.arange(40) < torch.tensor([40, 3, 20, 39, 11])[:, None]
    monkeypatch.setattr(transformer, "_SLAB", 2 * 40 * 64)
    torch.testing.assert_close(model.train()(ids, mask).logits, model.eval()(ids, mask).logits)


def test_format_1_as_written(tmp_path):
    model = build("causal")
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["query_bias"], config["conv_input"], config["causal"]
    config |= {"format": 1, "method": [{"name": "performer", "features": 16, "seed": 0}] * 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(logits(kattn.from_pretrained(tmp_path), IDS), logits(model, IDS))


@pytest.mark.parametrize("method", ["performer:features=8,map=learned", "nystrom:landmarks=8,choice=learned"])
def test_learned_features_get_gradients_and_reload_in_fp32(method, tmp_path):
    model = build("sequence", method=method)
    logits(model, IDS).sum().backward()
    table = model.layers[1].attention.mechanism.projections
    table.data += table.grad.sign()
    model.save_pretrained(tmp_path)
    loaded = kattn.from_pretrained(tmp_path, dtype=torch.bfloat16).layers[1].attention.mechanism.projections
    assert table.grad.any() and loaded.requires_grad and loaded.equal(table)


def test_a_whole_row_is_the_span_between_its_ends():
    model, mask = build("sequence", pooling="ends"), (torch.arange(40) < 31).expand(2, -1)
    found = model(IDS, mask, spans=torch.tensor([[0, 30], [0, 29]]).expand(2, -1, -1)).logits
    assert_near(found[:, 0], model(IDS, mask).logits)
    assert not torch.allclose(found[:, 0], found[:, 1])
    with pytest.raises(ValueError, match="pooling"):
        build("sequence")(IDS, spans=torch.zeros(2, 1, 2, dtype=torch.long))
