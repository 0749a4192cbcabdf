"""`distill`: shrink a model's cache, by finding the heads that need it and fitting any features to the others."""

import contextlib
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from kattn.checks import require_integer
from kattn.conversion.layers import NOT_CONVERTED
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
from kattn.measuring.reading import takes_cache
from kattn.measuring.samples import saved_tokenizer, text_length
from kattn.methods.hybrid import Hybrid
from kattn.methods.performer import Performer
from kattn.methods.window import Window
from kattn.train.accelerators import own_accelerator
from kattn.train.config import TrainSettings
from kattn.train.folder import Folder
from kattn.train.heads import Head, probe_texts, rank_heads, splittable, with_whole_heads
from kattn.train.loop import Loop
from kattn.train.lora import MOST_RANK, require_peft
from kattn.train.outcome import outcome
from kattn.train.stages import Adapters, Features, Lesson

_LENGTH = 2048
_VALIDATION_ROWS = 2
_KEEP = 0.19  # with `Window()`, a sixth of SmolLM2-135M's cache at 8,192 tokens


def distill(
    model: Any,
    data: Any,
    method: Choice | None = None,
    *,
    keep: float | None = None,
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
    """Leave a decoder's retrieving heads every key and give the others `method`, and train its features, if any.

    In place, but the model changes only once training has succeeded.

    Args:
        model: A transformers encoder or decoder.
        data: Texts, `Path`s of text files or tables, token ids, mappings with `input_ids` or `text`, or an
            iterable of these.
        method: A Window, a Performer or a Nystrom, as for `convert`. By default the model's own. If it has none, a
            decoder gets a `Window` of 1,024 keys or half a row, and an encoder `Performer(features=64, window=64)`.
        keep: The share of a decoder's key heads, and so of a long cache, that is kept, on `Refined`. At 0 the state has
            a fixed size. By default 0.19, but 0 if `method` is given or the model has one.
        steps: Of the first stage, which trains only the features.
        lora_steps: Of the second, which adds LoRA adapters and in the end merges them into the weights. Needs peft.
        length: Tokens a row: by default 2,048, and 8,192 for finding heads, or the model's limit. Train at the length
            that you will use.
        precision: "fp32", or "bf16" for autocast.
        held_out: Data to report on; by default the end of `data`.
        test_rows: How many rows of it to use.
        tokenizer: By default the one saved with the model.
        output: A folder for checkpoints, the model and `metrics.json`.
        resume: Continue the run in `output`, if there is one.

    Returns:
        The figures of the `exact` model on held-out rows, and of the converted one `before` and `after`. A language
        model's include its recall of facts beyond the window, and the size of its cache after a row.
    """
    _check_model(model, lora_steps)
    if precision not in ("fp32", "bf16"):
        raise ValueError(f"precision must be fp32 or bf16, not {precision!r}")
    require_integer("steps", steps, 0)
    require_integer("lora_steps", lora_steps, 0)
    require_integer("lora_rank", lora_rank, 1, MOST_RANK)
    require_integer("test_rows", test_rows, 1)
    tokenizer = tokenizer or saved_tokenizer(model)
    # Heads that average show their need for distant keys only in rows of several windows.
    probe_length = text_length(model.config, length or None)
    length = length or min(probe_length, _LENGTH)
    layers, (plan, keep) = find_layers(model), _plan(model, method, keep, length, lora_steps)
    apart = not (resume and output is not None and _validates_on_training(Folder(Path(output))))
    splits = _splits(model, data, held_out, tokenizer, length, test_rows, apart)
    rows = {name: [row - 1 for row in split.rows] for name, split in splits.splits.items()}
    reach = max(status.method.reach for status in plan)
    texts = probe_texts(rows["train"], probe_length, reach) if keep else []
    learned = [status._replace(method=status.method.learning()) for status in plan]
    first, second = (
        _settings(count, rate, batch, seed) for count, rate in ((steps, learning_rate), (lora_steps, lora_rate))
    )

    before, student = twin(model), twin(model)
    present = [layer.status() for layer in find_layers(model)]
    if plan != present:
        install(before, plan)
    identity = {"methods": [str(status.method) for status in learned], "weights": _checksum(model)}
    kept = {now.path for now, new in zip(present, learned) if now == new}

    # The stages cast for themselves, so Accelerate must not.
    with _workspace(model, output) as folder, own_accelerator("fp32", place=False) as accelerator:
        if accelerator.num_processes > 1:
            raise ValueError("distillation runs in one process")
        schedule: dict[str, Any] = {"steps": steps, "lora_steps": lora_steps, "validation_apart": apart}
        schedule |= {"keep": keep, "length": probe_length, "seed": seed}
        tables: dict[str, Any] = {"model": identity, "distill": schedule}
        folder.check(tables, resume)
        folder.write("run.json", tables)
        if keep:
            ranked = _ranked(model, lambda: rank_heads(model, plan, texts, tokenizer, seed), precision, folder, say)
            learned = with_whole_heads(layers, learned, ranked[: max(round(keep * len(ranked)), 1)])
            identity = identity | {"methods": [str(status.method) for status in learned]}
        install(student, learned)
        copy_tables(model, student, kept)
        lesson = Lesson(student, splits, getattr(tokenizer, "mask_token_id", None), precision, identity)

        def run(stage: Any, name: str) -> None:
            say(f"training the {name}")
            stage.take(Loop(stage, Folder(folder.path / name), accelerator, resume, say).run())
            accelerator.free_memory()  # or the next stage's checkpoints would hold this one's too

        features = Features(lesson, first)
        if fresh := [path for path in lesson.learners() if path not in kept]:
            features.start(fresh)
        if steps and lesson.learners():
            run(features, "features")
        adapters = Adapters(lesson, second, lora_rank) if lora_steps else None
        if adapters is not None:
            run(adapters, "adapters")
        say("measuring")
        models = {"exact": exact_twin(model), "before": before, "after": student}
        report = outcome(models, rows["test"], tokenizer, reach)
        if adapters is not None:
            student = adapters.wrapped.merge_and_unload()  # into the weights that it shares with the model
        install(model, learned)
        copy_tables(student, model, set(lesson.learners()))
        if output is not None:
            _publish(model, tokenizer, report, folder)
    return report


def _check_model(model: Any, lora_steps: int) -> None:
    require_layers(model)
    if getattr(model, "main_input_name", None) != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(f"distill takes a transformers encoder or decoder of text, not {type(model).__name__}")
    if lora_steps:
        require_peft()
    if lora_steps and model.get_output_embeddings() is None:
        raise ValueError(f"the LoRA stage compares predictions of tokens, which {type(model).__name__} does not make")


def _plan(
    model: Any, method: Choice | None, keep: float | None, length: int, lora_steps: int
) -> tuple[list[LayerStatus], float]:
    """The conversion to start from, and the share of its heads to make whole."""
    if keep is not None and (isinstance(keep, bool) or not isinstance(keep, int | float) or not 0 <= keep < 1):
        raise ValueError(f"keep must be a share of at least 0 and less than 1, not {keep!r}")
    layers = find_layers(model)
    plan = [layer.status() for layer in layers]
    if method is None and all(status.reason == NOT_CONVERTED for status in plan):
        method = Window(min(Window().keys, length // 2)) if layers[0].is_causal else Performer(features=64, window=64)
        keep = _KEEP if keep is None and layers[0].is_causal else keep
    plan = plan if method is None else make_plan(layers, method)
    methods, can_split = [status.method for status in plan], bool(splittable(layers, plan))
    if not can_split and not any(x.learning().learns or (lora_steps and x.needs_training) for x in methods):
        found = "; ".join(dict.fromkeys(status.reason or f"it has {status.method}" for status in plan))
        raise ValueError(f"no layer has a decoder's window, or features or landmarks to learn: {found}")
    if keep and not (can_split and takes_cache(model)):
        raise ValueError(f"keep is a share of a decoder's cache, and {type(model).__name__} has none to shrink")
    if keep and any(isinstance(x, Hybrid) for x in methods):
        raise ValueError("some heads are whole already; to choose them afresh, give a method for the others")
    return plan, keep or 0


def _ranked(model: Any, rank: Callable[[], list[Head]], precision: str, folder: Folder, say: Any) -> list[Head]:
    """The heads in the order of their need for distant keys. A resumed run reads it back."""
    if not (folder.path / "heads.json").is_file():
        say("finding the heads that retrieve")
        model.requires_grad_(False)  # until the workspace closes
        with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bf16"):
            folder.write("heads.json", {"ranked": rank()})
    return [(layer, head) for layer, head in folder.read("heads.json")["ranked"]]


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


def copy_tables(source: Any, target: Any, paths: set[str]) -> None:
    """What the layers at `paths` have learned, less that of any heads which only the target has whole."""
    for old, new in zip(find_layers(source), find_layers(target)):
        giver, taker = mechanism_of(old), mechanism_of(new)
        if old.path in paths and giver is not None and taker is not None and taker.method.learns:
            table, method = getattr(giver, giver.buffer).detach().clone(), taker.method
            if isinstance(method, Hybrid) and method.rest == giver.method:
                table = method.own_table(table, new.heads)
            taker.set_projections(table)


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
