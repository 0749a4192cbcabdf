"""`distill`: fit a converted model's features to its own exact attention."""

import contextlib
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm.auto import tqdm

from kattn.checks import require_integer
from kattn.conversion.plan import (
    Choice,
    LayerStatus,
    find_layers,
    install,
    make_plan,
    mechanism_of,
    require_layers,
)
from kattn.data.companions import copy_companions, find_companions
from kattn.data.examples import Data, Examples
from kattn.data.outputs import claim
from kattn.data.settings import from_table
from kattn.data.windows import spread, token_rows
from kattn.measuring.copies import exact_twin, twin
from kattn.measuring.samples import saved_tokenizer, text_length
from kattn.measuring.tasks import choose_task
from kattn.methods.performer import Performer
from kattn.train.accelerators import own_accelerator
from kattn.train.config import TrainSettings
from kattn.train.folder import Folder
from kattn.train.loop import Loop
from kattn.train.lora import MOST_RANK, require_peft
from kattn.train.stages import Adapters, Features, Lesson

_LENGTH = 2048
_VALIDATION_ROWS = 2


def distill(
    model: Any,
    data: Any,
    method: Choice | None = None,
    *,
    steps: int = 300,
    lora_steps: int = 0,
    length: int | None = None,
    batch: int = 1,
    learning_rate: float = 0.04,
    lora_rate: float = 5e-4,
    lora_rank: int = 8,
    precision: str = "fp32",
    held_out: Any = None,
    test_rows: int = 8,
    tokenizer: Any = None,
    output: str | os.PathLike[str] | None = None,
    resume: bool = False,
    seed: int = 0,
    say: Callable[[str], None] = tqdm.write,
) -> dict[str, Any]:
    """Make a text model's features learned, and train them until each layer matches its exact output. In place.

    The model changes only once training has succeeded.

    Args:
        model: A transformers encoder or decoder.
        data: Texts, `Path`s of text files or tables, token ids, mappings with `input_ids` or `text`, or an
            iterable of these.
        method: A Performer or a Nystrom, as for `convert`. By default the model's own, or if it has none,
            `Performer(features=64, window=256)` for a decoder and a window of 64 for an encoder.
        steps: Of the first stage, which trains only the features.
        lora_steps: Of the second, which adds LoRA adapters and in the end merges them into the weights. Needs peft.
        length: Tokens a row: by default 2,048, or the model's limit. Train at the length that you will use.
        precision: "fp32", or "bf16" for autocast.
        held_out: Data to report on; by default the end of `data`.
        test_rows: How many rows of it to use.
        tokenizer: By default the one saved with the model.
        output: A folder for checkpoints, the model and `metrics.json`.
        resume: Continue the run in `output`, if there is one.

    Returns:
        The figures of the `exact` model on held-out rows, and of the converted one `before` and `after`.
    """
    plan, layers = _plan(model, method, lora_steps), find_layers(model)
    if precision not in ("fp32", "bf16"):
        raise ValueError(f"precision must be fp32 or bf16, not {precision!r}")
    require_integer("steps", steps, 0)
    require_integer("lora_steps", lora_steps, 0)
    require_integer("lora_rank", lora_rank, 1, MOST_RANK)
    require_integer("test_rows", test_rows, 1)
    tokenizer = tokenizer or saved_tokenizer(model)
    length = text_length(model.config, length) if length else min(text_length(model.config, None), _LENGTH)
    apart = not (resume and output is not None and _validates_on_training(Folder(Path(output))))
    splits = _splits(model, data, held_out, tokenizer, length, test_rows, apart)
    learned = [status._replace(method=status.method.learning()) for status in plan]
    first, second = (
        _settings(count, rate, batch, seed) for count, rate in ((steps, learning_rate), (lora_steps, lora_rate))
    )

    before, student = twin(model), twin(model)
    present = [layer.status() for layer in find_layers(model)]
    if plan != present:
        install(before, plan)
    install(student, learned)
    identity = {"methods": [str(status.method) for status in learned], "weights": _checksum(model)}
    lesson = Lesson(student, splits, getattr(tokenizer, "mask_token_id", None), precision, identity)
    kept = {layer.path for layer, now, new in zip(layers, present, learned) if now == new}
    _copy_tables(model, student, kept)

    # The stages cast for themselves, so Accelerate must not.
    with _workspace(model, output) as folder, own_accelerator("fp32", place=False) as accelerator:
        if accelerator.num_processes > 1:
            raise ValueError("distillation runs in one process")
        schedule = {"steps": steps, "lora_steps": lora_steps, "validation_apart": apart}
        tables: dict[str, Any] = {"model": identity, "distill": schedule}
        folder.check(tables, resume)
        folder.write("run.json", tables)

        def run(stage: Any, name: str) -> None:
            say(f"training the {name}")
            stage.take(Loop(stage, Folder(folder.path / name), accelerator, resume, say).run())
            accelerator.free_memory()  # or the next stage's checkpoints would hold this one's too

        features = Features(lesson, first)
        features.start([path for path in lesson.learners() if path not in kept])
        if steps and lesson.learners():
            run(features, "features")
        adapters = Adapters(lesson, second, lora_rank) if lora_steps else None
        if adapters is not None:
            run(adapters, "adapters")
        say("measuring")
        report = _report(lesson, exact_twin(model), {"before": before, "after": student})
        if adapters is not None:
            student = adapters.wrapped.merge_and_unload()  # into the weights that it shares with the model
        install(model, learned)
        _copy_tables(student, model, set(lesson.learners()))
        if output is not None:
            _publish(model, tokenizer, report, folder)
    return report


def _plan(model: Any, method: Choice | None, lora_steps: int) -> list[LayerStatus]:
    """The conversion to start from."""
    layers = require_layers(model)
    plan = [layer.status() for layer in layers]
    if getattr(model, "main_input_name", None) != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(f"distill takes a transformers encoder or decoder of text, not {type(model).__name__}")
    if lora_steps:
        require_peft()
    if lora_steps and model.get_output_embeddings() is None:
        raise ValueError(f"the LoRA stage compares predictions of tokens, which {type(model).__name__} does not make")
    if method is None and all(status.reason == "not converted" for status in plan):
        method = Performer(features=64, window=256 if layers[0].is_causal else 64)
    plan = plan if method is None else make_plan(layers, method)
    if not any(status.method.learning().learns or (lora_steps and status.method.needs_training) for status in plan):
        found = "; ".join(dict.fromkeys(status.reason or f"it has {status.method}" for status in plan))
        raise ValueError(f"no layer has a Performer's features or Nystrom's landmarks to learn: {found}")
    return plan


def _validates_on_training(folder: Folder) -> bool:
    """Whether the folder's run is from 0.2.0, which set no row aside from under ten. It resumes on the same rows."""
    started = folder.read("run.json") if (folder.path / "run.json").is_file() else {}
    return "distill" in started and not started["distill"].get("validation_apart")


def _splits(model: Any, data: Any, held_out: Any, tokenizer: Any, length: int, test_rows: int, apart: bool) -> Data:
    rows = token_rows(data, tokenizer, length)
    if held_out is not None:
        test = spread(token_rows(held_out, tokenizer, length), test_rows)
    else:
        cut = len(rows) - min(test_rows, max(len(rows) // 10, 1))
        rows, test = rows[:cut], rows[cut:]
    spare = max(min(len(rows) // 10, _VALIDATION_ROWS), int(apart))
    if len(rows) <= spare or not test:
        raise ValueError(
            f"there is too little text for a row of {length} tokens to train on, one to validate on and one to "
            "hold out (a str is taken as the text itself, and a pathlib.Path as a file)"
        )
    vocabulary = len(model.get_input_embeddings().weight)
    if any(row.min() < 0 or row.max() >= vocabulary for row in (*rows, *test)):
        raise ValueError(f"the data has token ids outside the model's vocabulary of {vocabulary}")
    parts = {"train": rows[: len(rows) - spare], "validation": rows[-max(spare, 1) :], "test": test}
    splits = {name: Examples([row + 1 for row in part], [0] * len(part)) for name, part in parts.items()}
    return Data("sequence", vocabulary + 1, length, [], splits, math.nan)


def _settings(steps: int, rate: float, batch: int, seed: int) -> TrainSettings:
    table = {"steps": max(steps, 1), "warmup": steps // 20, "batch": batch, "learning_rate": rate, "seed": seed}
    return from_table(TrainSettings, table | {"clip": 0, "eval_every": 50}, "distill")


def _checksum(model: Any) -> int:
    """Of a sample of the weights: enough to tell a resumed run that its model has changed."""
    sample = [x.detach().flatten()[:64].float().cpu() for x in model.parameters() if not x.is_meta]
    return zlib.crc32(torch.cat(sample).numpy().tobytes())


def _copy_tables(source: Any, target: Any, paths: set[str]) -> None:
    for old, new in zip(find_layers(source), find_layers(target)):
        giver, taker = mechanism_of(old), mechanism_of(new)
        if old.path in paths and giver is not None and taker is not None and taker.method.learns:
            taker.set_projections(getattr(giver, giver.buffer).detach().clone())


@contextlib.contextmanager
def _workspace(model: Any, output: str | os.PathLike[str] | None) -> Iterator[Folder]:
    """A folder to work in. Afterwards the global generator, and which weights are frozen, are as before."""
    trainable = [(x, x.requires_grad) for x in model.parameters()]
    devices = [model.device] if model.device.type == "cuda" else []
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices), torch.enable_grad():
        path = Path(scratch if output is None else output)
        try:
            with claim(path):
                yield Folder(path)
        finally:
            for x, requires_grad in trainable:
                x.requires_grad_(requires_grad)


@torch.no_grad()
def _report(lesson: Lesson, exact: Any, rivals: dict[str, Any]) -> dict[str, Any]:
    scores: dict[str, list[dict[str, float]]] = {name: [] for name in ("exact", *rivals)}
    for row in lesson.data.splits["test"].rows:
        task = choose_task(
            exact, lesson.batch({"input_ids": torch.from_numpy(row)[None].to(exact.device)}), lesson.mask_token_id
        )
        reference = task.run(exact)
        for name, found in scores.items():
            found.append(task.score(reference if name == "exact" else task.run(rivals[name]), reference))

    def mean(figure: str, rows: list[dict[str, float]]) -> float:
        values = [row[figure] for row in rows]
        return math.exp(fmean(map(math.log, values))) if figure == "perplexity" else fmean(values)

    return {name: {figure: mean(figure, rows) for figure in rows[0]} for name, rows in scores.items()}


def _publish(model: Any, tokenizer: Any, report: dict[str, Any], folder: Folder) -> None:
    folder.tidy()
    if not (folder.path / "model").exists():
        with folder.publishing("model") as scratch:
            model.save_pretrained(scratch)
            if tokenizer is not None:
                tokenizer.save_pretrained(scratch)
            # Another tokenizer's files would mix with the source's.
            if model.name_or_path and (tokenizer is None or tokenizer.name_or_path == model.name_or_path):
                copy_companions(_companions(model.name_or_path, folder.path), scratch)
    folder.write("metrics.json", report)


def _companions(name: str, output: Path) -> dict[str, Path]:
    """None, if the place that the model came from is out of reach by now: that is no reason to lose the run."""
    try:
        return find_companions(name, output)
    except (OSError, ValueError):
        return {}
