import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kattn.data import files, language, listops, spool
from kattn.data.classification import Classification
from kattn.data.examples import IGNORED, Examples, trivial_accuracy
from kattn.data.language import Language
from kattn.data.lra import Pathfinder, Retrieval
from kattn.data.recall import Recall
from kattn.data.tokens import byte_ids, byte_tokenizer
from kattn.train.batches import Schedule
from kattn.train.config import load_config

CONFIGS = Path(__file__).parents[2] / "configs"
ROWS = [(f'review {n}, "NA"; café\nend', ["bad", "good"][n % 2]) for n in range(30)]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in (listops, spool):
        monkeypatch.setattr(module, "cached_assets_path", lambda *_: tmp_path)


def write_csv(name, rows=ROWS, header=("text", "label"), before="", encoding="utf-8", **dialect):
    with open(name, "w", newline="", encoding=encoding) as file:
        file.write(before)
        csv.writer(file, **dialect).writerows([header, *rows])
    return name


def contents(data):
    return sorted(
        (bytes((row - 1).astype(np.uint8)).decode(), data.labels[label])
        for s in data.splits.values()
        for row, label in zip(s.rows, s.targets)
    )


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("[MAX 4 3 [MIN 2 3 ] 1 0 [MED 1 5 8 9 2 ] ]", 5),
        ("( ( ( [MED 2 ) 5 ) ] )", 3),
        ("[SM 9 9 [MIN 7 4 ] ]", 2),
        ("7", 7),
    ],
)
def test_the_listops_evaluator(expression, value):
    assert listops.evaluate(expression) == value


def test_generated_listops_is_right_distinct_and_cached(monkeypatch):
    task = listops.ListOps(train_rows=40, test_rows=5)
    data = task.load()
    rows = [(data.tokenizer.decode(row), label) for s in data.splits.values() for row, label in zip(s.rows, s.targets)]
    assert len(set(rows)) == 50
    for text, label in rows:
        assert listops.evaluate(text) == label
        assert 500 <= len(text.split()) <= 2000
        assert np.cumsum([(symbol[0] == "[") - (symbol == "]") for symbol in text.split()]).max() <= 9
    monkeypatch.setattr(listops, "generate", None)
    assert task.load().fingerprint() == data.fingerprint()


def test_each_recall_question_was_told_its_answer():
    test = Recall(length=64, pairs=8, train_rows=1, test_rows=20).load().splits["test"]
    for row, targets in zip(test.rows, test.targets):
        (asked,) = np.nonzero(targets != IGNORED)
        assert len(asked) == 8
        for at in asked:
            told, again = np.nonzero(row == row[at])[0]
            assert (again, row[told + 1]) == (at, targets[at])


def test_language_splits_hold_each_byte_once():
    text = "".join(f"línea {n}\n" for n in range(200))
    Path("a.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    data = Language(["*.txt", "a.txt"], length=50).load()
    joined = np.concatenate([part for s in data.splits.values() for part in (s.rows[0][:1], *s.targets)])
    assert data.tokenizer.decode(joined) == text
    assert 3 < data.baseline < 5


def test_a_language_is_learned_from_a_tables_text():
    Path("a.txt").write_text("\n".join(text for text, _ in ROWS), encoding="utf-8")
    assert Language([write_csv("a.csv")]).load().fingerprint() == Language(["a.txt"]).load().fingerprint()


def test_a_large_language_is_judged_on_a_spread_of_rows(monkeypatch):
    monkeypatch.setattr(language, "_MOST_JUDGED", 40)
    Path("a.txt").write_text("".join(f"{n:09d} " for n in range(200)))
    data = Language(["a.txt"], length=10).load()
    assert [int(data.tokenizer.decode(row)) for row in data.judged("test").rows] == [190, 193, 196, 199]
    assert data.notes[1] == "test: 4 evenly spaced rows of 10 are used"


def test_a_language_is_learned_from_a_data_set():
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": [text for text, _ in ROWS]}).to_parquet("set/train.parquet")
    assert Language(dataset="set").load().fingerprint() == Language([write_csv("a.csv")]).load().fingerprint()


@pytest.mark.parametrize("task", [Language(["big.csv"]), Classification("big.csv", length=9000)], ids=lambda x: x.name)
def test_a_large_corpus_stays_on_disk(task, monkeypatch):
    write_csv("big.csv", [(f"{n} word " * 1000, n % 2) for n in range(600)])
    expected = task.load().fingerprint()
    for module, name in ((spool, "_IN_MEMORY"), (files, "_PIECE"), (language, "_COUNTED")):
        monkeypatch.setattr(module, name, 2**14)
    tracemalloc.start()
    try:
        assert task.load().fingerprint() == expected
        assert tracemalloc.get_traced_memory()[1] < Path("big.csv").stat().st_size / 3
    finally:
        tracemalloc.stop()
    assert list(Path().iterdir()) == [Path("big.csv")]


def test_the_saved_tokenizer_gives_the_training_ids(tmp_path):
    import transformers

    byte_tokenizer().save_pretrained(tmp_path / "t")
    text = "a <pad> é\t\x7f\u00ad漢\n"
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "t")(text).input_ids == byte_ids(text.encode()).tolist()
    )


@pytest.mark.parametrize(
    "saved_as",
    [
        {},
        {"delimiter": ";"},
        {"delimiter": "\t"},
        {"header": (" Text", "LABEL")},
        {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL},
        {"before": "Reviews, by label\n\n"},
        {"rows": [(), *ROWS[:5], ("", ""), *ROWS[5:], ()]},
    ],
    ids=str,
)
def test_tables_as_people_save_them(saved_as):
    assert contents(Classification(write_csv("rows.csv", **saved_as)).load()) == sorted(ROWS)


def test_a_tsv_with_bare_quotes():
    rows = [(f'"so {n}' if n % 3 else f'it" {n}', str(n % 2)) for n in range(20)]
    Path("rows.tsv").write_text("\n".join(map("\t".join, [("text", "label"), *rows])))
    assert contents(Classification("rows.tsv").load()) == sorted(rows)


def test_json_lines_parquet_and_data_sets():
    records = [{"text": text, "label": label} for text, label in ROWS]
    Path("set").mkdir()
    Path("set/train.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    assert contents(Classification("set/train.jsonl").load()) == sorted(ROWS)
    pytest.importorskip("datasets").Dataset.from_list(records).to_parquet("rows.parquet")
    assert contents(Classification("rows.parquet").load()) == contents(Classification("set").load()) == sorted(ROWS)


@pytest.mark.parametrize("folder", ["set", "set [1]"])
def test_a_folder_of_tables_is_read_as_its_files_are(folder):
    pytest.importorskip("datasets")
    Path(folder).mkdir()
    write_csv(f"{folder}/train.csv", delimiter=";")
    write_csv(f"{folder}/test.csv", [("NA", "good")], before="Held out\n\n")
    data = Classification(folder).load()
    assert (contents(data), len(data.splits["test"])) == (sorted([*ROWS, ("NA", "good")]), 1)


@pytest.mark.parametrize("name", ["text", "image"])
def test_the_hub_tasks_on_data_of_their_layout(name):
    datasets = pytest.importorskip("datasets")
    images = [Image.new("RGB", (32, 32), (n, n, n)) for n in range(30)]
    columns = {"text": [text for text, _ in ROWS]} if name == "text" else {"img": images}
    for split in ("train", "test"):
        datasets.Dataset.from_dict(columns | {"label": [n % 2 for n in range(30)]}).to_parquet(f"set/{split}.parquet")
    data = load_config(CONFIGS / f"{name}.toml", ["task.source=set"]).task.load()
    assert [len(split) for split in data.splits.values()] == [27, 3, 30]
    assert data.splits["test"].rows[7].tolist() == (
        [8] * 1024 if name == "image" else byte_ids(ROWS[7][0].encode()).tolist()
    )


def test_retrieval():
    for part in ("train", "eval", "test"):
        Path(f"new_aan_pairs.{part}.tsv").write_text("1.0\tA\tB\tb'abc'\tb'defghijkl'\n0.0\tA\tC\tb'abc'\tb'x'\n")
    data = Retrieval(".", length=8).load()
    assert [data.tokenizer.decode(row) for row in data.splits["test"].pairs] == ["b'defghi", "b'x'"]
    assert (data.head, data.splits["test"].targets) == ("pair", [1, 0])
    assert "1 of 2 rows are longer than 8" in data.notes[0]


def test_retrieval_takes_quotes_as_text():
    for part in ("train", "eval", "test"):
        Path(f"new_aan_pairs.{part}.tsv").write_text('1\tA\tB\ta\t"open\n0\tA\tC\t"b"\tshut"\n')
    data = Retrieval(".").load()
    test = data.splits["test"]
    assert [data.tokenizer.decode(row) for row in test.rows + test.pairs] == ["a", '"b"', '"open', 'shut"']


def test_pathfinder():
    Path("imgs/0").mkdir(parents=True)
    Path("metadata").mkdir()
    for n in range(21):
        Image.new("L", (32, 32), n).save(f"imgs/0/sample_{n}.png")
    Path("imgs/0/sample_20.png").write_bytes(b"")
    Path("metadata/0.npy").write_text(
        "".join(f"imgs/0 sample_{n}.png {n} {n % 2} 1.0 6 2 0.5 1 1\n" for n in range(21))
    )
    data = Pathfinder(".").load()
    assert (data.length, [len(split) for split in data.splits.values()]) == (1024, [16, 2, 2])
    assert all((row[0] - 1) % 2 == label for s in data.splits.values() for row, label in zip(s.rows, s.targets))
    assert data.notes == ["1 empty image files are left out"]


def test_words_come_from_the_training_rows_and_cuts_are_counted():
    data = Classification(
        write_csv("a.csv"), test=write_csv("b.csv", [("Review unheard of", "bad")]), tokens="words", length=3
    ).load()
    assert data.tokenizer.decode(data.splits["test"].rows[0]) == "review <unk> <unk>"
    assert data.notes[0] == "train: 27 of 27 rows are longer than 3 tokens and keep their start"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"label": "stars"}, "no column 'stars'; its columns are text, label"),
        (ROWS, {"test": "test.csv"}, "test.csv, line 2 has the label 'fine', which no training row has"),
        ([("a", "good"), ("b", "Good")], {}, "line 3 has the label 'Good', but others have 'good'"),
        ([("a", "1"), ("b", "01")], {}, "use one spelling"),
        ([("a", "fine"), ("b", "Fine."), ("c", "bad")], {}, "use one spelling"),
        *(
            ([("a", "good"), ("b", "bad"), ("c", mark)], {}, "line 4 has the label .* marks a missing value")
            for mark in ("NA", "NULL", "#N/A", "n/a", "nan", "#VALUE!")
        ),
        ([("a", "1"), ("b", "0"), ("c", "None")], {}, "line 4 has the label 'None' among numbers"),
        ([("a", "1"), ("b", "0.73")], {}, "line 3 has the label '0.73', which is a score"),
        ([("a", n) for n in range(30)], {}, "ids or scores"),
        ([("a", ["x", "y"]), ("b", ["x"])], {}, "line 2 .* is a list"),
        (ROWS, {"classes": ["good", "fine"]}, "'bad', which is not in task.classes"),
        ([("a", "1"), ("b", "")], {}, "line 3 has no label"),
        ([("a", "1"), ("b", "c", "0")], {}, "line 3 has 3 cells"),
        ([("a", "1"), ("b", "0")], {}, "too few"),
        ([], {}, "no rows"),
        (ROWS, {"tokens": "pixels"}, "cannot read"),
    ],
)
def test_bad_tables(rows, options, message):
    write_csv("test.csv", [("a", "fine")])
    with pytest.raises(ValueError, match=message):
        Classification(write_csv("rows.csv", rows), **options).load()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "b", "label": NaN}', "rows.jsonl, line 2 has no label"),
        ('{"text": "b", "label": [1, 2]}', "rows.jsonl, line 2 .* is a list"),
        ('{"text": "b\\ud83d", "label": 0}', "rows.jsonl, line 2 .* lone surrogate"),
    ],
)
def test_bad_json_lines(line, message):
    Path("rows.jsonl").write_text('{"text": "a", "label": 1}\n' + line)
    with pytest.raises(ValueError, match=message):
        Classification("rows.jsonl").load()


@pytest.mark.parametrize(
    ("train", "test", "classes", "names"),
    [
        (["0", "1", "0.0", "1"], ["0.0", "1.0"], [], ["0", "1"]),
        (["cafe\u0301", "th\xe9", "caf\xe9", "the\u0301"], ["cafe\u0301", "th\xe9"], [], ["caf\xe9", "th\xe9"]),
        (["FALSE", "TRUE"] * 2, ["False", "true"], [], ["FALSE", "TRUE"]),
        (["EU", "NA"] * 2, ["EU", "NA"], ["NA", "EU"], ["EU", "NA"]),
        (["0.5", "1.0"] * 2, ["0.5", "1"], ["0.5", "1"], ["0.5", "1.0"]),
    ],
)
def test_one_class_however_programs_spell_it(train, test, classes, names):
    files = {name: write_csv(name, [("x", label) for label in labels]) for name, labels in [("a", train), ("b", test)]}
    data = Classification(files["a"], files["b"], files["b"], classes=classes).load()
    assert (data.labels, data.splits["train"].targets, data.splits["test"].targets) == (names, [0, 1, 0, 1], [0, 1])
    assert data.notes == [f"2 classes, with their rows: {names[0]!r} 2, {names[1]!r} 2"]


def test_the_baseline_takes_the_better_trivial_rule():
    train = Examples([np.array([1]), np.array([1]), np.array([2])], [0, 0, 1])
    assert trivial_accuracy({"train": train, "test": train}) == 1
    assert trivial_accuracy({"train": train, "test": Examples([np.array([2])] * 4, [0, 0, 0, 1])}) == 0.75


def test_an_epoch_covers_every_row_in_batches_of_like_length():
    lengths = np.random.default_rng(0).integers(1, 1000, 1003)
    schedule = Schedule(Examples([np.ones(n) for n in lengths], []), 8, seed=0)
    batches = np.array([schedule.rows(step) for step in range(126)])
    assert set(batches.flatten()) == set(range(1003))
    assert lengths[batches].max(1).mean() < 1.1 * lengths.mean()
    assert not np.array_equal(schedule.rows(126), batches[0])
    assert np.array_equal(schedule.rows(5), batches[5])


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_every_config_loads(path):
    needed = {"language": ["task.files=a.txt"], "classification": ["task.source=a.csv"]}.get(path.stem, [])
    config = load_config(Path(path.stem), [*needed, "method=performer:features=8", "train.learning_rate=1"])
    assert (config.method.features, config.train.learning_rate) == (8, 1.0)


def test_a_file_comes_before_a_shipped_config_of_its_name():
    Path("smoke").mkdir()
    assert load_config(Path("smoke")).task.length == 32
    Path("smoke.toml").write_text('[task]\nname = "recall"\nlength = 99')
    assert load_config(Path("smoke.toml")).task.length == 99
    with pytest.raises(ValueError, match="none of the shipped configs: classification, image"):
        load_config(Path("smok"))
