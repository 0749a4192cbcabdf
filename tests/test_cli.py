import csv
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import kattn
from kattn.cli import main
from kattn.data.files import builtin_text
from kattn.data.outputs import claim
from tests.hf.models import build, tokenizer
from tests.support import gaussian

TEXT = builtin_text()[:1500]
QUICK = ["--method", "performer:features=8", "--seeds", "1"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build("llama").save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")


def measured(*arguments):
    assert main(["measure", *arguments, *QUICK, "--json", "report.json"]) == 0
    with open("report.json") as file:
        return json.load(file)


def test_measure_prints_a_table_and_writes_files(tmp_path, capsys):
    report = measured("llama", "--length", "600", "--recall", "2", "--layers", "--plots", "plots")
    printed = capsys.readouterr().out
    assert f"{report['outputs']['exact']['perplexity']:.3f}" in printed
    assert "600 tokens" in printed
    assert "model.layers.1.self_attn" in printed
    assert report["outputs"]["exact"]["planted"] == 2
    assert len(list((tmp_path / "plots").glob("*.png"))) == 3


def test_measure_takes_documents_tasks_and_decoding(capsys):
    options = ["--tasks", "keys", "--task-lengths", "200", "--decode", "4", "--documents", "2"]
    report = measured("llama", "--length", "300", *options)
    assert len({document["perplexity"] for document in report["documents"]["stock"]}) == 2
    assert {(answer["task"], answer["length"]) for answer in report["answers"]} == {("keys", 200)}
    assert report["outputs"][QUICK[1]]["decoded_kl"] > 0
    assert "Recommendation: leave the model alone" in capsys.readouterr().out


def test_a_text_as_windows_saves_it(tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    clean, windows = (
        measured("llama", "--text", name)["outputs"]["exact"]["perplexity"] for name in ("text.txt", "windows.txt")
    )
    assert windows == clean


def test_a_data_set(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/test.jsonl").write_text(
        "\n".join(json.dumps({"id": "x", "Text": line}) for line in TEXT.split("\n"))
    )
    sources = (["--dataset", "rows"], ["--text", "text.txt"])
    assert len({measured("llama", *source)["outputs"]["exact"]["perplexity"] for source in sources}) == 1


def test_a_table_needs_no_datasets(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "datasets", None)
    text = "\n".join(filter(str.strip, TEXT.split("\n")))
    Path("text.txt").write_text(text, encoding="utf-8")
    with open("rows.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=";").writerows([("id", "body"), *enumerate(text.split("\n"))])
    sources = (["--dataset", "rows.csv"], ["--text", "rows.csv"], ["--text", "text.txt"])
    assert len({measured("llama", *source)["outputs"]["exact"]["perplexity"] for source in sources}) == 1
    assert main(["measure", "llama", "--dataset", "some/name"]) == 1
    assert "pip install datasets" in capsys.readouterr().err


def test_an_image():
    build("vit").save_pretrained("vit")
    transformers.ViTImageProcessorPil(size={"height": 40, "width": 40}).save_pretrained("vit")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 50, 4), dtype=np.uint8)).save("image.png")
    assert "[1, 3, 80, 80]" in measured("vit", "--image", "image.png", "--length", "400")["subject"]


def test_a_sound():
    soundfile = pytest.importorskip("soundfile")
    build("whisper").save_pretrained("whisper")
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=2).save_pretrained("whisper")
    soundfile.write("sound.wav", np.random.default_rng(0).uniform(-1, 1, (44_100, 2)), 44_100)
    outputs = measured("whisper", "--audio", "sound.wav", "--method", "refined")["outputs"]
    assert outputs["refined"]["same_output"] == 1
    assert outputs["refined"]["top1_agreement"] == 1


def test_tensors():
    tensors = dict(zip(("query", "key", "value"), gaussian()))
    save_file(tensors, "qkv.safetensors")
    expected = kattn.measure_tensors(**tensors, methods=QUICK[1], seeds=1, is_causal=True).layers[0].error
    assert measured("--tensors", "qkv.safetensors", "--causal")["layers"][0]["error"] == pytest.approx(expected)


@pytest.mark.filterwarnings("default:.*needs training")
def test_convert_then_measure(capsys):
    assert main(["convert", "llama", "--output", "out", "--layer", "layers.0", "performer:features=8"]) == 0
    assert "needs training" in capsys.readouterr().err
    assert [s.method for s in kattn.layer_status(kattn.from_pretrained("out"))] == [kattn.Performer(8), kattn.Refined()]
    assert main(["measure", "out", "--length", "100"]) == 0
    assert "converted" in capsys.readouterr().out


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def test_convert_keeps_companions_and_leaves_other_copies_of_the_weights():
    kept = ["modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "sparse_linear.pt", "LICENSE"]
    own = files_in("llama")
    for name in [*kept, "pytorch_model.bin", "onnx/model.onnx", ".git/HEAD"]:
        Path("llama", name).parent.mkdir(exist_ok=True)
        Path("llama", name).write_text(name)
    assert main(["convert", "llama", "--output", "llama/out"]) == 0
    assert files_in("llama/out") == {*own, *kept}
    assert [Path("llama/out", name).read_text() for name in kept] == kept


def test_convert_writes_nothing_beside_its_output():
    Path("parent/out").mkdir(parents=True)
    os.utime("parent", (0, 0))  # permissions would not stop root, but any new entry moves this
    assert main(["convert", "llama", "--output", "parent/out"]) == 0
    assert Path("parent").stat().st_mtime == 0


def test_convert_refuses_a_folder_in_use(capsys):
    with claim(Path("out")):
        assert main(["convert", "llama", "--output", "out"]) == 1
    assert "in use by another" in capsys.readouterr().err


@pytest.mark.parametrize("moment", ["moving.json", "config.json"])
def test_convert_clears_what_a_killed_run_left(moment, monkeypatch):
    rename = Path.rename

    def snapshot(self, target):
        if target.name == moment:
            shutil.copytree("first", "killed")
        return rename(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", snapshot)
        assert main(["convert", "llama", "--output", "first"]) == 0
    assert main(["convert", "llama", "--output", "killed"]) == 0
    assert files_in("killed") == files_in("llama")


def test_running_out_of_memory_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr("kattn.cli.measure._check", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert main(["measure"]) == 1
    assert "out of memory" in capsys.readouterr().err


def test_convert_calibrates(capsys):
    assert main(["convert", "llama", "--output", "out", "--text", "text.txt", "--max-error", "0.1"]) == 0
    assert "checked" in capsys.readouterr().out
    assert kattn.layer_status(kattn.from_pretrained("out"))[0].method.tolerance > kattn.Refined().tolerance


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("measure llama --text missing.txt", "no such file: missing.txt"),
        ("measure llama --text empty.txt", "no text"),
        ("measure llama --text utf16.txt", "not UTF-8"),
        ("measure llama --length 5000", "beyond the model's 2048 positions"),
        ("measure llama --method nosuch", "unknown method"),
        ("measure llama --method performer:size=3", "no option 'size'"),
        ("measure llama --method nystrom --length 100", "cannot be causal"),
        ("measure llama --audio text.txt", "takes text"),
        ("measure llama --device gpu", "cannot use device"),
        ("measure llama --json no/such.json", "cannot write"),
        ("measure llama --text text.txt --json text.txt", "overwrite"),
        ("measure llama --json llama/config.json", "overwrite"),
        ("measure llama --json llama/model.safetensors", "overwrite"),
        ("measure llama --dataset missing.csv", "no such file: missing.csv"),
        ("measure llama --length 1000000000", "--length must be at most 1,048,576"),
        ("distill llama --data text.txt --output out --length 1000000000", "--length must be at most 1,048,576"),
        ("measure llama --method performer:features=1000000000", "at most 65,536"),
        ("measure llama --seeds 1000000000", "seeds must be at most 1,000"),
        ("measure llama --tasks riddles", "unknown task"),
        ("measure llama --task-lengths 100", "go with --tasks"),
        ("measure llama --documents 1000000000", "at most 1,000"),
        ("measure ./missing", "no such model folder"),
        ("measure --tensors text.txt", "not a safetensors file"),
        ("convert llama --output llama", "already exists"),
        ("convert llama --output out --max-error 0.1", "go together"),
        ("convert llama --output out --method nystrom", "cannot be causal"),
    ],
)
def test_bad_input_gets_one_line(command, message, tmp_path, capsys):
    (tmp_path / "empty.txt").write_text(" \n")
    (tmp_path / "utf16.txt").write_text(TEXT, encoding="utf-16")
    capsys.readouterr()
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_an_unknown_flag_gets_one_line(capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(["measure", "--speed"])
    assert len(capsys.readouterr().err.splitlines()) == 1
