import json
from pathlib import Path

import pytest
import torch

import kattn
from kattn.cli import main
from kattn.data.tokens import symbol_tokenizer
from kattn.train import run
from kattn.train.config import load_config
from tests.hf.models import build

WORDS = [f"w{n}" for n in range(99)]
ROWS = ["classification", "task.source=rows.jsonl", "model.pretrained=start"]
SHORT = ["train.steps=10", "train.warmup=1", "train.eval_every=5", "train.accumulation=1", "train.learning_rate=2e-3"]


@pytest.fixture(autouse=True)
def rows(trained):
    rows = [{"text": f"{word} " * (20 + n), "label": word} for n in range(20) for word in ("w5", "w6", "w7")]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return rows


def save(model):
    model.save_pretrained("start")
    symbol_tokenizer(WORDS).save_pretrained("start")
    return model


@pytest.mark.parametrize(("family", "lora"), [("bert", 0), ("modernbert", 2), ("gpt2", 2)])
def test_a_classifier_is_tuned_and_saved_as_it_was_validated(family, lora, trained, rows, monkeypatch):
    pytest.importorskip("peft")
    before = dict(save(build(family)).base_model.named_parameters())
    evaluate, seen, ids = run.evaluate, [], torch.arange(3, 40)[None]

    def watching(model, *arguments):
        seen.append(model(ids).logits.detach())
        return evaluate(model, *arguments)

    monkeypatch.setattr(run, "evaluate", watching)
    metrics = trained(*ROWS, *SHORT, f"model.lora={lora}", "method=refined:budget=16")
    model = kattn.from_pretrained("out/model")
    assert metrics["accuracy"] == 1
    assert kattn.Refined(budget=16) in [status.method for status in kattn.layer_status(model)]
    torch.testing.assert_close(model(ids).logits, seen[metrics["best_step"] // 5 - 1], atol=1e-4, rtol=1e-4)
    changed = {name for name, x in model.base_model.named_parameters() if not x.equal(before.get(name, x))}
    assert changed and any("embed" in name or "wte" in name for name in changed) == (not lora)
    assert main(["predict", "out", "rows.jsonl", "--output", "out.jsonl"]) == 0
    assert [json.loads(line)["label"] for line in Path("out.jsonl").read_text().splitlines()] == [
        row["label"] for row in rows
    ]


def test_a_converted_decoder_keeps_its_features_and_learns_a_language(trained, capsys):
    model = kattn.convert(build("llama"), "performer:features=8,window=8,map=learned")
    for name, x in model.named_parameters():
        x.data.add_(0.5 * ("projections" in name))
    tables = [x for name, x in save(model).named_parameters() if "projections" in name]
    Path("a.txt").write_text(" ".join(WORDS[10:15] * 200))
    options = ["language", "task.files=a.txt", "task.length=24", "model.pretrained=start", *SHORT]
    trained(*options, "train.learning_rate=0", output="still")
    kept = [x for name, x in kattn.from_pretrained("still/model").named_parameters() if "projections" in name]
    assert len(kept) == 2 and all(map(torch.equal, kept, tables))
    metrics = trained(*options, "train.learning_rate=1e-2", "train.steps=20")
    assert metrics["bits_per_token"] < metrics["baseline"]
    assert main(["generate", "out", "--prompt", "w10 w11", "--tokens", "2", "--temperature", "0"]) == 0
    assert capsys.readouterr().out.endswith("w10 w11 w12 w13\n")


def test_the_small_transformers_method_and_rate_are_not_a_pretrained_models():
    config = load_config(Path(ROWS[0]), ROWS[1:])
    assert (config.method, config.train.learning_rate) == (None, 5e-5)
    assert load_config(Path(ROWS[0]), [*ROWS[1:], "method.budget=7"]).method == kattn.Refined(budget=7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*ROWS, "model.width=32"], "does not go with model.pretrained"),
        ([*ROWS, "task.pair=label"], "no task.pair"),
        ([*ROWS, "task.length=9000"], "beyond the model's 2048 positions"),
        ([*ROWS[:2], "model.lora=4"], "needs model.pretrained"),
        (["smoke", ROWS[2]], "classification or language, not recall"),
        (["language", "task.files=rows.jsonl", ROWS[2]], "sees later tokens"),
    ],
)
def test_refusals(arguments, message, refused):
    save(build("bert"))
    assert message in refused("train", *arguments, "--output", "out")
    assert not Path("out").exists()
