import copy
import json
import random

import pytest
import torch

import kattn
from kattn.cli import main
from kattn.data.windows import token_rows
from kattn.measuring.recall import plant
from kattn.models.transformer import KattnConfig, KattnForCausalLM
from kattn.train import heads, loop, stages
from tests.hf.models import build, tokenizer
from tests.support import assert_near, error

IDS = torch.randint(3, 100, (12, 60), generator=torch.Generator().manual_seed(0))
WINDOWED = kattn.Performer(features=16, window=8)
QUIET = {"say": lambda _: None}
LONG = torch.randint(3, 100, (4, 260), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def few_probes(monkeypatch):
    monkeypatch.setattr(heads, "_ROWS", 2)
    monkeypatch.setattr(heads, "_STEPS", 8)


def with_two_heads():
    """A decoder in which only the last key head of layer 0 and the first of layer 1 reach the output."""
    model = build("llama")
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight[:, :16] = 0
        model.model.layers[1].self_attn.o_proj.weight[:, 16:] = 0
    return model


def methods(model):
    return [status.method for status in kattn.layer_status(model)]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_heads_that_matter_stay_whole(precision, tmp_path, monkeypatch):
    model, window = with_two_heads(), kattn.Window(16)
    options = {"keep": 0.5, "precision": precision, "output": tmp_path, "resume": True, **QUIET}
    exact, report = model(LONG).logits, kattn.distill(model, LONG, window, **options)
    assert methods(model) == [kattn.Hybrid((head,), kattn.Refined(), window) for head in (1, 0)]
    assert all(x.requires_grad for x in model.parameters())
    assert_near(kattn.from_pretrained(tmp_path / "model")(LONG).logits, exact)
    assert report["before"]["top1_agreement"] < 0.9 < report["after"]["top1_agreement"]
    assert report["before"]["cache_mb"] < report["after"]["cache_mb"] < report["exact"]["cache_mb"]
    assert report["after"]["planted"] == 20
    monkeypatch.setattr("kattn.train.distillation.rank_heads", None)  # a resumed run reads its ranking
    assert kattn.distill(with_two_heads(), LONG, window, **options) == report
    with pytest.raises(ValueError, match=r"keep was 0\.5"):
        kattn.distill(with_two_heads(), LONG, window, **options | {"keep": 0.25})


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "bare"])
def test_a_decoder_keeps_some_heads_by_default(family):
    model = build("llama").model if family == "bare" else build(family)
    kattn.distill(model, IDS.view(6, -1), length=120, **QUIET)
    whole = [head for x in methods(model) if isinstance(x, kattn.Hybrid) for head in x.heads]
    assert len(whole) == (2 if family == "gpt2" else 1)
    assert {getattr(x, "rest", x) for x in methods(model)} - {kattn.Exact()} == {kattn.Window(60)}


def test_probes_ask_for_the_texts_words_and_fit_any_row():
    words = tokenizer()
    text = words("the otter, the violin and the harbour. " * 60)["input_ids"]
    for length in (48, 200, 2000):
        facts = heads._facts(text[:length], words, 16, random.Random(0))
        assert len(plant(text[:length], facts, 16, random.Random(0))[0]) == length
    assert any(
        "violin" in words.decode(fact.question) and words.decode(fact.answer).strip().isdigit() for fact in facts
    )


def test_one_of_kattns_own_models_reports_recall():
    model = KattnForCausalLM(KattnConfig(method=str(WINDOWED))).eval()
    assert kattn.distill(model, LONG, steps=0, **QUIET)["after"]["planted"] == 20


def test_with_no_head_kept_the_state_has_a_fixed_size():
    model = build("llama")
    kattn.distill(model, IDS, keep=0, length=60, **QUIET)
    assert methods(model) == [kattn.Window(30)] * 2


def test_heads_can_be_made_whole_beside_learned_features(tmp_path):
    model = build("llama")
    kattn.distill(model, IDS, WINDOWED, steps=3, **QUIET)
    table, learned = model.model.layers[0].self_attn.kattn.projections_0.clone(), WINDOWED.learning()
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight[:, :16] = model.model.layers[1].self_attn.o_proj.weight[:] = 0
    kattn.distill(model, IDS, keep=0.25, steps=0, **QUIET)
    assert methods(model) == [kattn.Hybrid((1,), kattn.Refined(), learned), learned]
    assert model.model.layers[0].self_attn.kattn.projections_0.equal(table[[0, 1, 4]])
    kattn.distill(model, IDS, steps=2, output=tmp_path, **QUIET)
    assert not model.model.layers[0].self_attn.kattn.projections_0.equal(table[[0, 1, 4]])
    assert kattn.from_pretrained(tmp_path / "model")(IDS).logits.equal(model(IDS).logits)
    with pytest.raises(ValueError, match="whole already"):
        kattn.distill(model, IDS, keep=0.5)


@pytest.mark.parametrize(
    ("family", "keep", "message"),
    [
        ("llama", 1, "less than 1"),
        ("llama", torch.nan, "share"),
        ("bert", 0.2, "none to"),
        ("llama", None, "too few"),
    ],
)
def test_a_share_that_cannot_be_kept_is_named(family, keep, message):
    with pytest.raises(ValueError, match=message):
        kattn.distill(build(family), IDS, keep=keep)


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", WINDOWED), ("gpt2", kattn.Performer(16)), ("bert", WINDOWED), ("bert", kattn.Nystrom(8, solve="ridge"))],
    ids=str,
)
def test_it_brings_the_model_nearer_and_changes_only_the_features(family, method, tmp_path):
    model = build(family)
    weights, exact = copy.deepcopy(model.state_dict()), model(IDS[-1:]).logits
    before, generator = kattn.convert(model, method)(IDS[-1:]).logits, torch.get_rng_state()
    started = copy.deepcopy(model)
    kattn.distill(started, IDS, steps=0, **QUIET)
    report = kattn.distill(model, IDS, steps=40, batch=4, output=tmp_path, **QUIET)
    after = model(IDS[-1:]).logits
    assert error(after, exact) < 0.9 * min(error(before, exact), error(started(IDS[-1:]).logits, exact))
    assert set(report) == {"exact", "before", "after"}
    assert all(x.equal(model.state_dict()[name]) for name, x in weights.items())
    assert torch.get_rng_state().equal(generator)
    assert kattn.from_pretrained(tmp_path / "model")(IDS[-1:]).logits.equal(after)


@pytest.mark.parametrize(
    ("family", "method"), [("llama", WINDOWED), ("gpt2", "performer:features=0,window=8")], ids=str
)
def test_lora_is_merged_and_reloads(family, method, tmp_path):
    pytest.importorskip("peft")
    model, ids = build(family), IDS[:4]
    exact, plain = model(ids).logits, kattn.convert(build(family), method)
    kattn.distill(model, ids, method, steps=5, lora_steps=30, lora_rate=1e-2, held_out=ids, output=tmp_path, **QUIET)
    assert error(model(ids).logits, exact) < 0.8 * error(plain(ids).logits, exact)
    assert all(x.requires_grad and "lora" not in name for name, x in model.named_parameters())
    assert_near(kattn.from_pretrained(tmp_path / "model")(ids).logits, model(ids).logits)


def test_an_interrupted_run_leaves_the_model_and_resumes_to_the_same_weights(tmp_path, monkeypatch):
    whole, broken, step = build("llama"), build("llama"), loop.Loop._step
    options = {"method": WINDOWED, "steps": 56, **QUIET}
    kattn.distill(whole, IDS, **options)

    def failing(self):
        if self.progress.step == 53:
            raise KeyboardInterrupt
        return step(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Loop, "_step", failing)
        kattn.distill(broken, IDS, output=tmp_path, **options)
    assert kattn.layer_status(broken)[0].reason == "not converted"
    with pytest.raises(ValueError, match="--resume"):
        kattn.distill(broken, IDS, output=tmp_path, **options)
    said = []
    kattn.distill(broken, IDS, output=tmp_path, resume=True, **options | {"say": said.append})
    assert "resuming after step 50" in said
    assert all(x.equal(broken.state_dict()[name]) for name, x in whole.state_dict().items())


@pytest.mark.parametrize("count", [3, 9, 12])
def test_no_row_serves_two_splits(count, monkeypatch):
    seen, load = [], stages.Features.load
    monkeypatch.setattr(stages.Features, "load", lambda self: seen.append(load(self)) or seen[0])
    kattn.distill(build("llama"), IDS[:count], WINDOWED, steps=1, **QUIET)
    assert all(seen[0].splits.values())
    assert sorted((row - 1).tolist() for x in seen[0].splits.values() for row in x.rows) == sorted(IDS[:count].tolist())


def test_a_run_that_set_no_validation_row_aside_still_resumes(tmp_path, monkeypatch):
    options = {"method": WINDOWED, "steps": 2, "output": tmp_path, "resume": True, **QUIET}
    with monkeypatch.context() as patch:
        patch.setattr("kattn.train.distillation._validates_on_training", lambda _: True)
        report = kattn.distill(build("llama"), IDS[:2], **options)
    settings = json.loads((tmp_path / "run.json").read_text())
    del settings["distill"]["validation_apart"]
    (tmp_path / "run.json").write_text(json.dumps(settings))
    assert kattn.distill(build("llama"), IDS[:2], **options) == report


def test_distilling_again_goes_on_from_the_learned_features():
    model = build("llama")
    kattn.distill(model, IDS, WINDOWED, steps=3, **QUIET)
    logits = model(IDS).logits
    kattn.distill(model, IDS, steps=0, **QUIET)
    assert model(IDS).logits.equal(logits)


def test_every_form_of_data_gives_the_same_rows():
    padded = {
        "input_ids": torch.nn.functional.pad(IDS, (0, 3)),
        "attention_mask": (torch.arange(63) < 60).expand(12, -1),
    }
    for data in (IDS, IDS.tolist(), list(IDS.split(5)), padded, [{"input_ids": row} for row in IDS.tolist()]):
        assert [row.tolist() for row in token_rows(data, None, 64)] == IDS.tolist()


@pytest.mark.parametrize(
    ("family", "data", "method", "message"),
    [
        ("llama", IDS, "refined", "no layer has"),
        ("llama", IDS, "nystrom", "cannot be causal"),
        ("bart", IDS, None, "encoder or decoder of text"),
        ("llama", IDS[:2], None, "too little text"),
        ("llama", IDS + 1000, None, "outside the model's vocabulary"),
        ("llama", IDS.float(), None, "must be integers"),
        ("llama", "some text", None, "need a tokenizer"),
    ],
)
def test_what_cannot_be_distilled_is_named(family, data, method, message):
    with pytest.raises(ValueError, match=message):
        kattn.distill(build(family), data, method)


def test_the_command(tmp_path, capsys):
    build("llama").save_pretrained(tmp_path / "stock")
    tokenizer().save_pretrained(tmp_path / "stock")
    (tmp_path / "text.txt").write_text("It was the best of times, it was the worst of times. " * 20)
    (tmp_path / "stock" / "modules.json").write_text("[]")
    options = ["--method", str(WINDOWED), "--steps", "2", "--length", "50", "--output", str(tmp_path / "out")]
    assert main(["distill", str(tmp_path / "stock"), "--data", str(tmp_path / "*.txt"), *options]) == 0
    printed = capsys.readouterr().out
    assert "after: top1_agreement" in printed and "cache_mb" in printed and "Recall was not measured" in printed
    assert (tmp_path / "out" / "model" / "modules.json").read_text() == "[]"
    assert kattn.layer_status(kattn.from_pretrained(tmp_path / "out" / "model"))[0].method.learns
