import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

import kattn
from kattn.cli import main
from kattn.data.files import builtin_text
from kattn.data.outputs import claim
from kattn.train import accelerators, loop, run
from kattn.train.config import load_config
from kattn.train.folder import Folder
from kattn.train.starts import build_model
from tests.support import assert_near

ROOT = Path(__file__).parents[2]
SMOKE = str(ROOT / "configs/smoke.toml")
SHORT = ["train.steps=9", "train.warmup=2", "train.eval_every=3", "train.batch=8", "train.device=cpu"]
# Rows of unequal length, dropout and redrawn features: all that a resumed run has to get right.
LANGUAGE = [
    str(ROOT / "configs/language.toml"),
    "task.files=text.txt",
    "task.length=70",
    "model.width=16",
    "method.features=8",
    "model.dropout=0.1",
    "model.redraw_every=2",
    *SHORT,
]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    "OMP_NUM_THREADS": str(torch.get_num_threads()),
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(builtin_text()[:3000], encoding="utf-8")
    AcceleratorState._reset_state(reset_partial_state=True)


def train(*arguments, output="out"):
    assert main(["train", arguments[0], "--output", output, *arguments[1:]]) == 0
    return json.loads(Path(output, "metrics.json").read_text())


def last_weights(output):
    (checkpoint,) = Path(output).glob("checkpoint-*")
    sharded = checkpoint / "pytorch_model_fsdp.bin"
    weights = torch.load(sharded) if sharded.exists() else load_file(checkpoint / "model.safetensors")
    return torch.cat([x.flatten().float() for _, x in sorted(weights.items())])


def test_the_smoke_config_clearly_beats_its_baseline():
    metrics = train(SMOKE)
    assert metrics["accuracy"] > metrics["baseline"] + 0.3
    assert metrics["loss"] < 1
    assert all(point["attention_error"] > 0 for point in metrics["history"])
    assert Path("out/curves.png").exists()
    assert list(Path("out/tensorboard").iterdir())


def test_a_trained_language_model_generates_and_is_measured(capsys):
    metrics = train(*LANGUAGE)
    assert metrics["bits_per_byte"] == pytest.approx(metrics["loss"] / 0.693147, rel=1e-5)
    assert kattn.from_pretrained("out/model").generate(torch.tensor([[98, 99]]), max_new_tokens=4).shape == (1, 6)
    assert len(transformers.AutoTokenizer.from_pretrained("out/model")("a" * 500, truncation=True).input_ids) == 70
    assert main(["measure", "out/model", "--text", "text.txt"]) == 0
    assert "perplexity" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [["method=nystrom:landmarks=4", "task.pair=other"], ["method=refined:budget=16", "train.precision=bf16"]],
    ids=str,
)
def test_own_classification_data(options):
    rows = [
        {"text": f"{word} " * (60 + n), "other": "x " * n, "label": word} for n in range(30) for word in ("yes", "no")
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    metrics = train(str(ROOT / "configs/classification.toml"), "task.source=rows.jsonl", *SHORT, *options)
    assert metrics["accuracy"] == 1
    assert kattn.from_pretrained("out/model").config.id2label == {0: "no", 1: "yes"}


def test_the_model_is_chosen_on_validation(monkeypatch):
    losses, evaluate, seen = iter([2.0, 1.0, 3.0, 9.0]), run.evaluate, []

    def scripted(model, *arguments):
        seen.append(model.head.weight.clone())
        return evaluate(model, *arguments) | {"loss": next(losses)}

    monkeypatch.setattr(run, "evaluate", scripted)
    assert train(*LANGUAGE)["best_step"] == 6
    assert torch.equal(seen[3], seen[1])
    assert torch.equal(kattn.from_pretrained("out/model").head.weight, seen[1])


@pytest.mark.filterwarnings("error:.*checkpointing.*deprecated")
def test_accumulation_and_recomputation_change_nothing():
    train(*LANGUAGE, "model.dropout=0")
    train(*LANGUAGE, "model.dropout=0", "train.accumulation=4", "train.recompute=true", output="parts")
    assert_near(last_weights("parts"), last_weights("out"), 1e-4)


SPLIT = "train.split_sequences=true"
CLASSIFIER = [SMOKE, "method=nystrom:landmarks=4", "model.conv_kernel=3", "train.learning_rate=1e-4", *SHORT]


@pytest.mark.parametrize(
    ("settings", "options", "sharded"),
    [(LANGUAGE, [], False), (LANGUAGE, [], True), (LANGUAGE, [SPLIT], False), (CLASSIFIER, [SPLIT], False)],
    ids=["rows", "fsdp", "causal", "pooled"],
)
def test_two_processes_give_the_single_processs_result(settings, options, sharded):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        *("-m", "kattn", "train"),
    ]
    subprocess.run(
        [*launch, *settings, *options, "model.dropout=0", "train.device=auto", "--output", "two"],
        env=ENVIRONMENT
        | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_FSDP": str(sharded).lower()},
        check=True,
        timeout=200,
    )
    assert json.loads(Path("two/metrics.json").read_text())["processes"] == 2
    assert any(Path("two").glob("checkpoint-*/pytorch_model_fsdp.bin")) == sharded
    assert json.loads(Path("two/metrics.json").read_text())["loss"] == pytest.approx(
        train(*settings, "model.dropout=0")["loss"], rel=1e-4
    )
    assert_near(last_weights("two"), last_weights("out"), 1e-4)


KILLED = """
import os, pkgutil, signal, sys
from kattn.cli import main
owner, name, calls = pkgutil.resolve_name("kattn.train." + sys.argv[1]), sys.argv[2], iter(range(int(sys.argv[3]) - 1))
original = getattr(owner, name)
def doomed(*args):
    if next(calls, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*args)
setattr(owner, name, doomed)
main(sys.argv[4:])
"""


def test_a_run_killed_again_and_again_ends_with_the_same_weights():
    # Before any checkpoint, inside writing one, between two, and before the test.
    for moment in ["loop:Loop _step 2", "loop:Loop _keep_best 2", "folder:Folder tidy 2", "run _test 1"]:
        command = [sys.executable, "-c", KILLED, *moment.split(), "train", *LANGUAGE, "--output", "killed", "--resume"]
        assert subprocess.run(command, env=ENVIRONMENT, check=False).returncode == -signal.SIGKILL
    resumed, unbroken = train(*LANGUAGE, "--resume", output="killed"), train(*LANGUAGE)
    assert torch.equal(last_weights("killed"), last_weights("out"))
    assert (resumed["history"], resumed["loss"]) == (unbroken["history"], unbroken["loss"])


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(monkeypatch, capsys):
    factors, loss = iter([1, 1, 1, 1, torch.nan]), run.total_loss
    monkeypatch.setattr(run, "total_loss", lambda *x: loss(*x) * next(factors, 1))
    assert main(["train", *LANGUAGE, "--output", "out"]) == 1
    assert "not finite at step 5" in capsys.readouterr().err
    assert Folder(Path("out")).checkpoints() == ["checkpoint-000000003"]
    assert last_weights("out").isfinite().all()


def test_an_existing_folder_is_never_overwritten(capsys):
    train(*LANGUAGE)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for extra, message in [
        (["out"], "--resume"),
        ([".", "--resume"], "holds no kattn run"),
        (["out", "--resume", "train.seed=1"], "train.seed was 0"),
    ]:
        assert main(["train", *LANGUAGE, "--output", *extra]) == 1
        assert message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    Path("text.txt").write_text(builtin_text()[3000:6000], encoding="utf-8")
    assert main(["train", *LANGUAGE, "--output", "out", "--resume"]) == 1
    assert "the data has changed" in capsys.readouterr().err


def test_the_users_copies_of_checkpoints_are_neither_used_nor_deleted(monkeypatch):
    names, step = ["checkpoint-best", "checkpoint-000000003-keep", "checkpoint-000000500"], loop.Loop._step

    def copying(self):
        for name in names if self.progress.step == 3 else ():
            shutil.copytree("out/checkpoint-000000003", Path("out", name))
        return step(self)

    expected = train(*LANGUAGE, output="plain")
    monkeypatch.setattr(loop.Loop, "_step", copying)
    assert train(*LANGUAGE)["loss"] == train(*LANGUAGE, "--resume")["loss"] == expected["loss"]
    assert {path.name for path in Path("out").glob("checkpoint-*")} == {*names, "checkpoint-000000009"}
    assert Path("out/model/model.safetensors").read_bytes() == Path("plain/model/model.safetensors").read_bytes()


def test_a_checkpoint_moved_away_is_asked_for(monkeypatch, capsys):
    losses = iter([1.0, 2.0])

    def worsening(*_):
        for path in Path("out").glob("checkpoint-0*"):
            path.rename("out/checkpoint-best")
        return {"loss": next(losses)}

    monkeypatch.setattr(run, "evaluate", worsening)
    assert main(["train", *LANGUAGE, "--output", "out"]) == 1
    assert "best model, of step 3, has left out" in capsys.readouterr().err


@pytest.mark.parametrize("extra", [[], ["--resume"]])
def test_a_folder_in_use_is_refused(extra, capsys):
    with claim(Path("out")):
        assert main(["train", *LANGUAGE, "--output", "out", *extra]) == 1
        assert "in use by another" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "model": {}, "distill": {}}', "another kind of run"),
        ('{"name": "mine"}', "not written by kattn"),
        ("[]", "not written by kattn"),
        ("{", "is damaged"),
    ],
)
def test_resuming_something_else_gets_a_sentence(content, message, capsys):
    Path("out").mkdir()
    Path("out/run.json").write_text(content)
    assert main(["train", *LANGUAGE, "--output", "out", "--resume"]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == [content]


def test_the_configs_precision_wins_over_the_environment_and_earlier_runs(monkeypatch):
    train(*LANGUAGE)
    train(*LANGUAGE, "train.precision=bf16", output="half")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")
    theirs = accelerators.Accelerator()
    train(*LANGUAGE, output="again")
    assert last_weights("again").equal(last_weights("out"))
    assert not last_weights("half").equal(last_weights("out"))
    assert (theirs.mixed_precision, theirs.gradient_accumulation_steps) == ("bf16", 3)


def test_fsdp1_is_told_to_keep_the_parameters_that_the_optimizer_holds(monkeypatch):
    seen, make = [], accelerators.Accelerator

    def spying(**options):
        seen.append(FullyShardedDataParallelPlugin(fsdp_version=1).use_orig_params)
        return make(**options)

    monkeypatch.setenv("FSDP_USE_ORIG_PARAMS", "false")
    monkeypatch.setattr(accelerators, "Accelerator", spying)
    with accelerators.own_accelerator("fp32"):
        assert seen == [True]


def test_validation_needs_no_float64_on_the_device():
    config, dtypes = load_config(Path(SMOKE), ["method=exact", "task.train_rows=1"]), set()
    data = config.task.load()
    model = build_model(config, data).eval()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            dtypes.add(getattr(out := function(*args, **kwargs or {}), "dtype", None))
            return out

    with Watch():
        run.evaluate(model, data.splits["test"], 100)
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_resuming_runs_no_code_from_a_checkpoint():
    train(*LANGUAGE)
    for name in ("optimizer.bin", "random_states_0.pkl"):
        torch.save(Trap(), Path("out/checkpoint-000000009", name))
    with pytest.raises(pickle.UnpicklingError):
        main(["train", *LANGUAGE, "--output", "out", "--resume"])
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "unknown key train.step"),
        ("trian.steps=5", "section.key=value"),
        ("train.steps=many", "train.steps must be of type int"),
        ("train.steps=0", "at least 1"),
        ("model.positions=sinusoidal", "one of learned, rope, none"),
        ("model.width=1000000", "model.width must be at most 16,384"),
        ("model.width=16384", "weights of the layers and embeddings must be at most"),
        ("task.length=1000000000", "task.length must be at most 1,048,576"),
        ("task.train_rows=1000000000", "rows × the greater"),
        ("train.batch=1000000000", "train.batch must be at most"),
        ("train.precision=fp16", "needs a GPU"),
        ("model.heads=3", "multiple of num_heads"),
        ("train.accumulation=5", "multiple of processes"),
        ("method.features=3", "no option 'features'"),
        ("task.name=language", "unknown key task.pairs"),
    ],
)
def test_a_wrong_setting_gets_one_line_and_no_folder(override, message, capsys):
    assert main(["train", SMOKE, override, "train.device=cpu", "--output", "out"]) == 1
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert message in line
    assert not Path("out").exists()
