import json
from pathlib import Path

import pytest

from kattn.data import listops
from kattn.data.examples import IGNORED
from kattn.train import loop

RECALL = ["smoke", "task.length=50", "task.train_rows=64", "task.test_rows=8", "train.batch=8", "train.warmup=1"]
GROWING = [*RECALL, "train.steps=8", "train.eval_every=1", "train.curriculum=0.75", "train.batch_tokens=130"]


def test_rows_double_within_the_tokens_of_a_step_and_a_resumed_run_agrees(trained, monkeypatch):
    step, collate, shapes = loop.Loop._step, loop.collate, []

    def recording(*arguments):
        inputs, targets = collate(*arguments)
        shapes.append((*targets.shape, int((targets[0] != IGNORED).sum())))
        return inputs, targets

    monkeypatch.setattr(loop, "collate", recording)
    unbroken = trained(*GROWING)
    assert shapes == [shape for shape in [(8, 8, 2), (8, 16, 4), (4, 32, 4), (2, 50, 4)] for _ in range(2)]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.Loop, "_step", lambda self: 1 / 0 if self.progress.step == 3 else step(self))
        trained(*GROWING, output="broken")
    assert trained("broken/run.json", "--resume", output="broken")["history"] == unbroken["history"]


def test_a_run_ends_at_its_target_accuracy_and_stays_ended(trained):
    history = trained(*GROWING, output="whole")["history"]
    best = max(history[:-1], key=lambda point: point["accuracy"])
    for _ in range(2):
        assert trained(*GROWING, f"train.stop_at={best['accuracy']}", "--resume")["history"] == history[: best["step"]]


def test_a_run_from_before_curricula_is_not_resumed_under_one(trained, refused):
    trained(*RECALL, "train.steps=2")
    tables = json.loads(Path("out/run.json").read_text()) | {"format": 1}
    del tables["train"]["curriculum"]
    Path("out/run.json").write_text(json.dumps(tables))
    again = ["train", *RECALL, "train.steps=2", "train.curriculum=0.5", "--output", "out", "--resume"]
    assert "train.curriculum was 0" in refused(*again)


def test_performer_learns_recall_from_short_rows(trained):
    options = ["method=performer:features=64", "task.length=32", "task.test_rows=50", "train.eval_every=300"]
    assert trained("recall", *options, "train.steps=300", "train.learning_rate=6e-3")["accuracy"] > 0.8


def test_short_listops_is_right():
    short = listops.ListOps().shortened(None, 32, 20)
    texts = [" ".join(listops.SYMBOLS[token - 1] for token in row) for row in short.rows]
    assert [listops.evaluate(text) for text in texts] == list(short.targets)
    assert len(texts) == 20 and all(8 <= len(row) <= 32 for row in short.rows)


def test_every_subexpression_gets_its_place_and_value():
    batch = listops.with_subexpressions(listops.ListOps().shortened(None, 256, 4))
    for row, spans, values in zip(batch.rows, batch.spans, batch.targets, strict=True):
        symbols = [listops.SYMBOLS[token - 1] for token in row]
        assert [first for first, _ in spans] == [n for n, symbol in enumerate(symbols) if symbol in listops.OPERATORS]
        assert [listops.evaluate(" ".join(symbols[first : last + 1])) for first, last in spans] == list(values)


def test_subexpressions_are_trained_on_and_only_whole_rows_are_judged(trained, refused, monkeypatch, tmp_path):
    monkeypatch.setattr(listops, "cached_assets_path", lambda *_: tmp_path)
    sizes = ["task.shortest=20", "task.length=100", "task.train_rows=64", "task.test_rows=7", "train.steps=3"]
    count, counts = loop.count_targets, []
    monkeypatch.setattr(loop, "count_targets", lambda batch: counts.append(count(batch) / len(batch)) or count(batch))
    metrics = trained("listops_curriculum", *sizes)
    assert len(counts) == 3 and min(counts) > 1
    assert metrics["accuracy"] * 7 == pytest.approx(round(metrics["accuracy"] * 7))
    assert "model.pooling=ends" in refused("train", "listops_curriculum", "model.pooling=mean", "--output", "other")
