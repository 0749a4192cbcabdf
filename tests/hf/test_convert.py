import copy
import dataclasses

import pytest
import torch
import transformers
from transformers import masking_utils

import kattn
from kattn.conversion.hf.masks import Mask
from tests.hf.models import APPROXIMABLE, DECODERS, ENCODERS, SEQ2SEQS, UNAPPROXIMABLE, build, inputs, output
from tests.support import REFINED, assert_near, error

PERFORMER, NYSTROM = kattn.Performer(features=32), kattn.Nystrom(landmarks=8)
SMALL_REFINED = dataclasses.replace(REFINED, chunk=16, tolerance=0.5)
TEXT_CASES = [
    (f, m) for f in ENCODERS + DECODERS for m in (PERFORMER, NYSTROM, SMALL_REFINED) if f in ENCODERS or m != NYSTROM
]
pytestmark = [pytest.mark.filterwarnings("error:.*ran exact attention"), pytest.mark.usefixtures("no_gradients")]


def packed(sizes):
    positions = torch.cat([torch.arange(n) for n in sizes])[None]
    return {"input_ids": torch.randint(3, 100, positions.shape), "position_ids": positions}


def generate(model, batch, **options):
    batch = {name: x for name, x in batch.items() if name != "decoder_input_ids"}
    options |= {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "disable_compile": True}
    return torch.stack(model.generate(**batch, **options, output_logits=True, return_dict_in_generate=True)["logits"])


@pytest.mark.usefixtures("either_exact_path")
class TestExactEqualsStock:
    @pytest.mark.parametrize("family", APPROXIMABLE + UNAPPROXIMABLE)
    @pytest.mark.parametrize("side", [None, "left", "right"])
    def test_padded(self, family, side, device):
        model, batch = build(family).to(device), {name: x.to(device) for name, x in inputs(family, side).items()}
        expected = output(model, batch)
        assert_near(output(kattn.convert(model, kattn.Exact()), batch), expected)

    @pytest.mark.parametrize("family", ENCODERS + DECODERS + UNAPPROXIMABLE)
    def test_packed(self, family):
        model, batch = build(family), packed([40, 70, 5]) | ({} if family in ENCODERS else {"use_cache": False})
        expected = output(model, batch)
        assert_near(output(kattn.convert(model, kattn.Exact()), batch), expected)

    @pytest.mark.parametrize("family", DECODERS + UNAPPROXIMABLE + SEQ2SEQS)
    @pytest.mark.parametrize("cache", ["dynamic", "static"])
    def test_generate(self, family, cache):
        model, batch = build(family), inputs(family, "left")
        expected = generate(model, batch, cache_implementation=cache)
        assert_near(generate(kattn.convert(model, kattn.Exact()), batch, cache_implementation=cache), expected)


@pytest.mark.parametrize("family", APPROXIMABLE)
def test_convert_changes_the_output_and_restore_brings_it_back(family):
    model, batch = build(family), inputs(family, "right")
    expected, config, keys = output(model, batch), model.config.to_dict(), list(model.state_dict())
    assert kattn.convert(kattn.convert(model, "exact"), PERFORMER) is model
    assert error(output(model, batch), expected) > 1e-4
    assert kattn.restore(model) is model
    assert torch.equal(output(model, batch), expected)
    assert (model.config.to_dict(), list(model.state_dict())) == (config, keys)


@pytest.mark.parametrize(("family", "method"), TEXT_CASES, ids=str)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(family, method, side, device):
    # In float64, or rounding in the layers before could tip one of Refined's choices.
    model = kattn.convert(build(family).to(device, torch.float64), method)
    batch = {name: x.to(device) for name, x in inputs(family, side).items()}
    real, positions = batch["attention_mask"][1].bool(), (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    alone = model(input_ids=batch["input_ids"][1:, real], position_ids=positions[1:, real]).logits[0]
    assert_near(model(**batch, position_ids=positions).logits[1, real], alone)


@pytest.mark.parametrize(("family", "method"), TEXT_CASES, ids=str)
@pytest.mark.parametrize("marked_by", ["positions", "positions without a cache", "boundaries"])
def test_packed_documents_equal_each_alone(family, method, marked_by):
    model, batch = kattn.convert(build(family).double(), method), packed([70, 90])
    extra = {"boundaries": {"cu_seq_lens_q": torch.tensor([0, 70, 160])}, "positions": {}}.get(
        marked_by, {"use_cache": False}
    )
    alone = model(**{name: x[:, 70:] for name, x in batch.items()}).logits
    assert_near(model(**batch, **extra).logits[:, 70:], alone)


def test_constant_positions_are_not_packing():
    model, batch = (
        build("distilbert"),
        {"input_ids": torch.randint(3, 100, (1, 50)), "position_ids": torch.zeros(1, 50).long()},
    )
    expected = output(model, batch)
    assert_near(output(kattn.convert(model), batch), expected)


@pytest.mark.parametrize("family", SEQ2SEQS)
@pytest.mark.parametrize("method", [PERFORMER, NYSTROM, SMALL_REFINED], ids=str)
def test_a_decoder_leaks_nothing(family, method):
    if family == "t5" and method != PERFORMER:
        with pytest.raises(ValueError, match=r"dense position bias.*pools queries"):
            kattn.convert(build(family), method)
        return
    model, batch = kattn.convert(build(family), method), inputs(family, "right")
    expected = model(**batch).logits[:, :50]
    batch["decoder_input_ids"][:, 50:] = 7
    assert_near(model(**batch).logits[:, :50], expected, 2e-6)


def test_cross_attention_keeps_queries_that_line_up_with_padding():
    model, batch = kattn.convert(build("bart"), PERFORMER), inputs("bart", "right")
    alone = model(input_ids=batch["input_ids"][1:, :70], decoder_input_ids=batch["decoder_input_ids"][1:]).logits
    assert_near(model(**batch).logits[1:], alone)


@pytest.mark.parametrize("family", DECODERS + SEQ2SEQS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_performers_cached_generation_equals_uncached(family, cache):
    model, batch = kattn.convert(build(family), PERFORMER), inputs(family, "left")
    assert_near(generate(model, batch, cache_implementation=cache), generate(model, batch, use_cache=False), 1e-4)


@pytest.mark.parametrize(
    "search", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"cache_implementation": "static"}], ids=str
)
def test_refined_keeps_every_kind_of_generation(search):
    model, prompt = build("llama"), torch.randint(3, 10, (1, 200))
    options = {"max_new_tokens": 8, "do_sample": False, "disable_compile": True, **search}
    expected = model.generate(prompt, **options)
    assert torch.equal(
        kattn.convert(model, dataclasses.replace(REFINED, tolerance=0.002)).generate(prompt, **options), expected
    )


def test_the_default_is_refined_and_leaves_short_inputs_exact():
    model, batch = build("llama"), inputs("llama", "left")
    expected = model(**batch).logits
    assert torch.equal(kattn.convert(model)(**batch).logits, expected)
    assert [status.method for status in kattn.layer_status(model)] == [kattn.Refined()] * 2


@pytest.mark.parametrize("family", ["bert", "modernbert", "llama", "gemma3"])
@pytest.mark.parametrize("method", [PERFORMER, kattn.Refined()], ids=str)
def test_no_dense_mask_is_built(family, method, monkeypatch):
    model = kattn.convert(build(family), method)
    monkeypatch.setattr(Mask, "dense", lambda *_: pytest.fail("built a dense mask"))
    assert output(model, inputs(family, "right", length=600)).isfinite().all()


@pytest.mark.filterwarnings("default:.*ran exact attention")
@pytest.mark.parametrize("kind", ["dense", "overlay", "blocks"])
def test_a_mask_that_cannot_be_expressed_is_honoured_exactly(kind):
    def run(model):
        ids = inputs("llama")["input_ids"]
        blocks = torch.where(torch.arange(100) < 40, 0, -1).expand(2, -1)
        overlay = {"overlay": {"or_mask_function": lambda b, h, q, k: k < 40}, "blocks": {"block_sequence_ids": blocks}}
        if kind == "dense":
            return model(ids, attention_mask=(torch.arange(100) % 3 == 0).expand(2, 1, 100, 100)).logits
        mask = masking_utils.create_causal_mask(
            model.config, model.model.embed_tokens(ids), None, None, **overlay[kind]
        )
        return model(ids, attention_mask=mask).logits

    expected = run(build("llama"))
    with pytest.warns(UserWarning, match="dense mask or a custom overlay"):
        assert_near(run(kattn.convert(build("llama"), PERFORMER)), expected)


@pytest.mark.parametrize(
    ("family", "method", "reasons"),
    [
        ("modernbert", PERFORMER, [None, "sliding window"]),
        ("gemma3", PERFORMER, ["sliding window", None]),
        ("t5", PERFORMER, ["position bias"] * 3 + [None, "position bias", None]),
        ("bart", NYSTROM, [None, "cannot be causal", "pools queries", "cannot be causal", "pools queries"]),
        ("clip", NYSTROM, ["cannot be causal"] * 2 + [None] * 2),
    ],
)
def test_status_says_why_a_layer_stays_exact(family, method, reasons):
    for status, reason in zip(kattn.layer_status(kattn.convert(build(family), method)), reasons, strict=True):
        assert (status.method, status.reason) == (method, None) if reason is None else reason in status.reason


@pytest.mark.parametrize(
    ("family", "method", "message"),
    [
        ("mpnet", None, "no layer that uses"),
        ("gpt2", NYSTROM, "use Refined, Performer or Exact"),
        ("mistral_window", PERFORMER, "sliding window"),
        ("gemma2", PERFORMER, "soft-caps"),
        ("gpt_oss", PERFORMER, "sinks"),
        ("bert", {"layer.7": PERFORMER}, "matches no attention layer"),
        ("bert", "longformer", "unknown method"),
    ],
)
def test_an_error_leaves_the_model_untouched(family, method, message):
    model = build(family)
    before = (model.config.to_dict(), model.config._attn_implementation, str(model))
    with pytest.raises(ValueError, match=message):
        kattn.convert(model, method)
    assert (model.config.to_dict(), model.config._attn_implementation, str(model)) == before


def test_methods_by_pattern():
    model = kattn.convert(build("bert", num_hidden_layers=12), {"layer.1": "nystrom", "*.layer.[0-3].*": PERFORMER})
    assert [s.method for s in kattn.layer_status(model)] == [PERFORMER, kattn.Nystrom(), PERFORMER, PERFORMER] + [
        kattn.Exact()
    ] * 8


def test_a_model_that_shares_the_config_is_not_switched():
    first, batch = build("bert"), inputs("bert", "right")
    second = type(first)(first.config).eval()
    expected = output(second, batch)
    kattn.convert(first, PERFORMER)
    assert torch.equal(output(second, batch), expected)
    assert not hasattr(second.config, "kattn")


def test_a_copy_stays_converted_and_restores_alone():
    model, batch = kattn.convert(build("t5"), PERFORMER), inputs("t5")
    clone = copy.deepcopy(model)
    assert torch.equal(output(clone, batch), output(model, batch))
    assert torch.equal(output(kattn.restore(clone), batch), output(build("t5"), batch))
    assert not torch.equal(output(model, batch), output(clone, batch))


def test_the_need_for_training_is_told_once():
    with pytest.warns(UserWarning, match="needs training") as caught:
        output(kattn.convert(build("bert"), NYSTROM), inputs("bert"))
    assert len(caught) == 1


def test_modules_of_kattn_layers_convert_and_restore():
    layer, x = kattn.Attention(16, 2, PERFORMER), torch.randn(1, 50, 16)
    expected = layer(x)[0]
    assert error(kattn.convert(layer, NYSTROM)(x)[0], expected) > 1e-3
    assert torch.equal(kattn.restore(layer)(x)[0], expected)


@pytest.mark.parametrize(
    ("family", "method"),
    [("bert", NYSTROM), ("gpt2", PERFORMER), ("gemma3", SMALL_REFINED), ("t5", PERFORMER)],
    ids=str,
)
def test_trainer_with_and_without_checkpointing(family, method, tmp_path):
    batch = inputs(family, "right")
    batch["labels"] = batch.get("decoder_input_ids", batch["input_ids"]).clone()
    rows = [{name: x[row] for name, x in batch.items()} for row in range(2)]
    weights = []
    for checkpointing in (False, True):
        model = kattn.convert(build(family), method)
        options = {
            "max_steps": 2,
            "optim": "sgd",
            "learning_rate": 0.1,
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
        }
        arguments = transformers.TrainingArguments(tmp_path, gradient_checkpointing=checkpointing, **options)
        with torch.enable_grad():
            transformers.Trainer(model, arguments, train_dataset=rows).train()
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    start = torch.nn.utils.parameters_to_vector(build(family).parameters())
    assert_near(weights[1] - start, weights[0] - start, 1e-3)
    assert_near(
        output(kattn.from_pretrained(tmp_path / "checkpoint-2"), inputs(family)), output(model.eval(), inputs(family))
    )


@pytest.mark.parametrize(("family", "is_limited"), [("bert", True), ("gpt2", True), ("llama", False)])
def test_status_admits_that_short_models_never_reach_an_approximation(family, is_limited, caplog):
    model = build(family, **{"n_positions" if family == "gpt2" else "max_position_embeddings": 512})
    with caplog.at_level("INFO", "kattn"):
        kattn.convert(model)
    reason = "the model's 512 positions are too few for refined to approximate"
    expected = (kattn.Exact(), reason) if is_limited else (kattn.Refined(), None)
    assert [status[1:] for status in kattn.layer_status(model)] == [expected] * 2
    assert (reason if is_limited else "2 layers run refined beyond 1,024 tokens") in caplog.text


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_dropout_applies_to_approximated_calls(dropout):
    model, batch = kattn.convert(build("llama", attention_dropout=dropout), PERFORMER).train(), inputs("llama")
    assert torch.equal(output(model, batch), output(model, batch)) == (dropout == 0)
