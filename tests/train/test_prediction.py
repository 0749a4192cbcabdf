import csv
import gzip
import io
import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import kattn
from kattn.cli import main
from kattn.data.files import builtin_text
from kattn.train import prediction

SHORT = ["train.steps=12", "train.warmup=2", "train.eval_every=12", "train.batch=8", "train.device=cpu"]
TEXTS = ["yes yes", "no " * 40, '=HYPERLINK("x")', "007", 'café; "no",\nno', "-1", "no", "yes " * 9]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    rows = [{"review": f"{word} " * n, "label": f"={word}"} for n in range(1, 30) for word in ("yes", "no")]
    pd.DataFrame(rows).to_csv(folder / "rows.csv", index=False)
    options = [f"task.source={folder / 'rows.csv'}", "task.input=review", "task.length=20", *SHORT]
    assert main(["train", "classification", *options, "--output", str(folder / "run")]) == 0
    return str(folder / "run")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"id": [f"r{n}" for n in range(len(TEXTS))], "review": TEXTS, "label": "old"})
    frame.to_csv("in.csv", index=False)
    return frame


def predicted(run, source, *options):
    assert main(["predict", run, source, "--output", "out.jsonl", *options]) == 0
    return [json.loads(line) for line in Path("out.jsonl").read_text("utf-8").splitlines()]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl.gz", "json", "parquet", "xlsx"])
def test_every_format_gives_each_rows_own_probabilities_in_order(suffix, classifier, table, monkeypatch, capsys):
    monkeypatch.setattr(prediction, "_POOL", 3)
    monkeypatch.setattr(prediction, "_BATCH_TOKENS", 24)
    table = table[~table.review.str.startswith("=")] if suffix == "xlsx" else table  # pandas would write a formula
    {
        "csv": lambda: None,
        "tsv": lambda: table.to_csv("in.tsv", sep="\t", index=False),
        "jsonl.gz": lambda: table.to_json("in.jsonl.gz", orient="records", lines=True),
        "json": lambda: table.to_json("in.json"),
        "parquet": lambda: table.to_parquet("in.parquet"),
        "xlsx": lambda: table.to_excel("in.xlsx", index=False),
    }[suffix]()
    rows = predicted(classifier, f"in.{suffix}")
    assert [(row["row"], row["review"]) for row in rows] == list(enumerate(table.review, 1))
    assert "1 rows are longer than 20 tokens" in capsys.readouterr().out
    model = kattn.from_pretrained(f"{classifier}/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{classifier}/model")
    for row in rows:
        alone = model(**tokenizer(row["review"], truncation=True, return_tensors="pt")).logits.softmax(-1)[0]
        assert [row["probability_=no"], row["probability_=yes"]] == pytest.approx(alone.tolist(), abs=1e-4)
    assert [row["label"] for row in rows[:2]] == ["=yes", "=no"]


def test_text_stays_text_in_every_output(classifier):
    for name in ("out.csv", "out.tsv", "out.parquet"):
        assert main(["predict", classifier, "in.csv", "--output", name, "--keep", "id", "--keep", "label"]) == 0
    for name, delimiter in (("out.csv", ","), ("out.tsv", "\t")):
        with open(name, encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file, delimiter=delimiter))
        assert [row["review"] for row in rows] == [f"'{text}" if text[0] == "=" else text for text in TEXTS]
        assert [rows[0][key] for key in ("id", "input_label", "label")] == ["r0", "old", "'=yes"]
    assert list(pd.read_parquet("out.parquet").review) == TEXTS


def test_nothing_is_overwritten_or_left_half_written(classifier, refused):
    Path("link.csv").symlink_to("in.csv")
    Path("bad.jsonl.gz").write_bytes(gzip.compress(b'{"review": "yes"}\n' * 300 + b"{"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments, message in [
        ([classifier, "in.csv", "--output", "in.csv"], "already exists"),
        ([classifier, "in.csv", "--output", "link.csv"], "already exists"),
        ([classifier, "in.csv", "--output", "out.xls"], "must end in one of .csv"),
        ([classifier, "bad.jsonl.gz", "--output", "out.csv"], "line 301 is not JSON"),
        ([classifier, "in.csv", "--output", "out.csv", "--keep", "who"], "no column 'who'"),
        ([classifier, "in.csv", "--output", "out.csv", "--pair", "id"], "takes no pairs"),
        ([".", "in.csv", "--output", "out.csv"], "holds no model"),
    ]:
        assert message in refused("predict", *arguments)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
    assert "no language model" in refused("generate", classifier, "--prompt", "yes")


def test_pairs_and_images(trained):
    def png(level):
        Image.new("L", (4, 4), level).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue()}

    labels = ["dark", "light"] * 15
    frame = pd.DataFrame({"text": "same", "other": labels, "img": [png(0), png(200)] * 15, "label": labels})
    frame.to_parquet("in.parquet")
    for name, options in [("pair", ["task.pair=other"]), ("image", ["task.input=img", "task.tokens=pixels"])]:
        trained("classification", "task.source=in.parquet", *options, *SHORT, output=name)
        assert [row["label"] for row in predicted(name, "in.parquet")] == labels
        Path("out.jsonl").unlink()


def test_generating(trained, refused, capsys):
    Path("a.txt").write_text(builtin_text()[:3000], encoding="utf-8")
    trained("language", "task.files=a.txt", "task.length=40", "model.width=16", "method.features=8", *SHORT)

    def text(*options):
        capsys.readouterr()
        assert main(["generate", "out", "--prompt", "The", *options]) == 0
        return capsys.readouterr().out

    assert text() == text("--seed", "0") != text("--seed", "1")
    model, ids = kattn.from_pretrained("out/model"), torch.tensor([[byte + 1 for byte in b"The"]])
    following = chr(model(ids).logits[0, -1].argmax() - 1)
    assert text("--temperature", "0", "--tokens", "1") == f"The{following}\n"
    assert "beyond the model's 40 positions" in refused("generate", "out", "--prompt", "The", "--tokens", "38")
    assert "prompt is empty" in refused("generate", "out", "--prompt", "")
    assert "temperature must be" in refused("generate", "out", "--prompt", "a", "--temperature", "nan")
    assert "is for kattn generate" in refused("predict", "out", "in.csv", "--output", "out.csv")
