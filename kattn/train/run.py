"""One training run, on Accelerate."""

import contextlib
import dataclasses
import math
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm

from kattn.data.examples import Data
from kattn.hf.loading import from_pretrained
from kattn.measuring.resources import clock, hardware
from kattn.methods.spelling import method_table
from kattn.models.transformer import HEADS, KattnConfig, KattnModel
from kattn.train.batches import Schedule, collate, count_targets
from kattn.train.config import Config
from kattn.train.curves import plot_curves
from kattn.train.evaluation import evaluate, metric_of, total_loss
from kattn.train.folder import Folder


@dataclass
class Progress:
    """What a checkpoint holds besides tensors. Batches, dropout and the learning rate follow from the step."""

    fingerprint: int
    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    seconds: float = 0.0  # in training steps
    data_seconds: float = 0.0  # of those, in making batches
    history: list[dict[str, float]] = field(default_factory=list)


def build_model(config: Config, data: Data) -> KattnModel:
    torch.manual_seed(config.train.seed)
    settings = config.model
    return HEADS[data.head](
        KattnConfig(
            vocab_size=data.vocab_size,
            hidden_size=settings.width,
            intermediate_size=settings.feed_forward,
            num_hidden_layers=settings.layers,
            num_attention_heads=settings.heads,
            max_position_embeddings=data.length,
            positions=settings.positions,
            dropout=settings.dropout,
            conv_kernel=settings.conv_kernel,
            redraw_every=settings.redraw_every,
            matching_init=settings.matching_init,
            query_bias=settings.query_bias,
            method=method_table(config.method),
            id2label=dict(enumerate(data.labels)) or None,
            label2id={label: n for n, label in enumerate(data.labels)} or None,
        )
    )


def train(
    config: Config, output: Path, *, resume: bool = False, say: Callable[[str], None] = tqdm.write
) -> dict[str, Any] | None:
    """Train, choose the model on validation, and test it. The main process returns what it writes to metrics.json."""
    precision = None if config.train.precision == "fp32" else config.train.precision
    accelerator = Accelerator(mixed_precision=precision, cpu=config.train.device == "cpu")
    try:
        return _Run(config, Folder(output), accelerator, resume, say).finish()
    finally:
        accelerator.end_training()


class _Run:
    def __init__(
        self, config: Config, folder: Folder, accelerator: Accelerator, resume: bool, say: Callable[[str], None]
    ) -> None:
        self.config, self.settings, self.folder, self.accelerator = config, config.train, folder, accelerator
        self.is_main = accelerator.is_main_process
        self.say = say if self.is_main else lambda _: None
        shares = accelerator.num_processes * self.settings.accumulation
        if self.settings.batch % shares:
            raise ValueError(
                f"train.batch ({self.settings.batch}) must be a multiple of processes × accumulation ({shares})"
            )
        self.micro_batch = self.settings.batch // shares
        folder.check(config.tables(), resume)
        with accelerator.main_process_first():
            self.data = config.task.load()
        for note in self.data.notes:
            self.say(note)
        self.schedule = Schedule(self.data.splits["train"], self.settings.batch, self.settings.seed)
        # Validation runs on a plain copy, which no wrapper has sharded or cast.
        self.plain = build_model(config, self.data).to(accelerator.device).eval()
        model = build_model(config, self.data)
        if self.settings.recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=self.settings.weight_decay)
        self.model, self.optimizer = accelerator.prepare(model.train(), optimizer)
        self.progress = Progress(self.data.fingerprint())
        for name in folder.checkpoints()[-1:]:
            self._resume(name)
        accelerator.wait_for_everyone()
        if self.is_main:
            folder.write("run.json", config.tables())
            folder.tidy()

    def _resume(self, name: str) -> None:
        saved = Progress(**self.folder.read(Path(name, "progress.json"))["progress"])
        if saved.fingerprint != self.progress.fingerprint:
            raise ValueError(f"the data has changed since {self.folder.path} was started")
        self.accelerator.load_state(str(self.folder.path / name))
        self.progress = saved
        self.say(f"resuming after step {saved.step:,}")

    def finish(self) -> dict[str, Any] | None:
        progress, steps, losses = self.progress, self.settings.steps, []
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(tqdm(total=steps, initial=progress.step, disable=None if self.is_main else True))
            log = (
                stack.enter_context(SummaryWriter(self.folder.path / "tensorboard", purge_step=progress.step + 1))
                if self.is_main
                else None
            )
            while progress.step < steps:
                losses.append(self._step())
                bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
                bar.update()
                if log:
                    log.add_scalar("train/loss", losses[-1], progress.step)
                if progress.step % self.settings.eval_every == 0 or progress.step == steps:
                    self._checkpoint(sum(losses) / len(losses), log)
                    losses = []
        return self._test() if self.is_main else None

    def _step(self) -> float:
        accelerator, settings, progress = self.accelerator, self.settings, self.progress
        start = clock(accelerator.device)
        batch = self.data.splits["train"][self.schedule.rows(progress.step)]
        mine = np.arange(settings.batch).reshape(accelerator.num_processes, settings.accumulation, -1)[
            accelerator.process_index
        ]
        parts, count = [collate(batch[rows], accelerator.device) for rows in mine], count_targets(batch)
        progress.data_seconds += clock(accelerator.device) - start

        torch.manual_seed(
            int(np.random.default_rng([settings.seed, progress.step, accelerator.process_index]).integers(2**62))
        )
        total = torch.zeros((), device=accelerator.device)
        for n, (inputs, targets) in enumerate(parts, 1):
            with accelerator.no_sync(self.model) if n < len(parts) else contextlib.nullcontext():
                # Each target weighs the same wherever it falls; the processes' gradients are then averaged.
                loss = total_loss(self.model(**inputs).logits, targets) * (accelerator.num_processes / count)
                accelerator.backward(loss)
            total += loss.detach()
        norm = accelerator.clip_grad_norm_(self.model.parameters(), settings.clip or 1e30)
        mean = float(accelerator.reduce(total, "mean"))
        # In fp16, the loss scaler expects to meet overflowing gradients, and skips those steps.
        self._require_finite(
            mean if accelerator.scaler else mean + float(norm), "the loss or its gradient", progress.step + 1
        )

        rising, falling = (
            (progress.step + 1) / max(settings.warmup, 1),
            (settings.steps - progress.step) / max(settings.steps - settings.warmup, 1),
        )
        for group in self.optimizer.param_groups:
            group["lr"] = settings.learning_rate * min(rising, falling, 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        progress.step += 1
        progress.seconds += clock(accelerator.device) - start
        return mean

    def _require_finite(self, number: float, what: str, step: int) -> None:
        if not math.isfinite(number):
            kept = "".join(f"; {self.folder.path / name} is kept" for name in self.folder.checkpoints()[-1:])
            raise ValueError(f"{what} is not finite at step {step:,}{kept}")

    def _checkpoint(self, train_loss: float, log: SummaryWriter | None) -> None:
        progress, folder, name = self.progress, self.folder, f"checkpoint-{self.progress.step:09d}"
        weights = self.accelerator.get_state_dict(self.model)
        self.accelerator.wait_for_everyone()
        self.accelerator.save_state(str(folder.scratch(name)))
        self.accelerator.wait_for_everyone()
        if log is not None:
            self.plain.load_state_dict(weights)
            rows = self.data.splits["validation"]
            figures = evaluate(self.plain, rows[range(len(rows))[: self.settings.eval_rows or None]], self.micro_batch)
            self._require_finite(figures["loss"], "the validation loss", progress.step)
            for key, value in figures.items():
                log.add_scalar(f"validation/{key}", value, progress.step)
            log.flush()
            progress.history.append({"step": progress.step, "train_loss": train_loss, **figures})
            self.say(
                f"step {progress.step:,}: "
                + ", ".join(f"{key} {value:.4f}" for key, value in list(progress.history[-1].items())[1:])
            )
            with folder.publishing(name) as scratch:
                self._keep_best(figures.get("accuracy", -figures["loss"]), scratch / "best")
                Folder(scratch).write("progress.json", {"progress": dataclasses.asdict(progress)})
            folder.tidy()
        self.accelerator.wait_for_everyone()

    def _keep_best(self, score: float, path: Path) -> None:
        """Each checkpoint carries the best model so far, so that it stands alone."""
        progress = self.progress
        if progress.best_score is not None and score < progress.best_score:
            shutil.copytree(self.folder.path / self.folder.checkpoints()[-1] / "best", path)
            return
        progress.best_score, progress.best_step = score, progress.step
        self.plain.save_pretrained(path)
        if self.data.tokenizer is not None:
            self.data.tokenizer.save_pretrained(path)

    def _test(self) -> dict[str, Any]:
        folder, progress, device = self.folder, self.progress, self.accelerator.device
        best = folder.path / folder.checkpoints()[-1] / "best"
        if not (folder.path / "model").exists():
            with folder.publishing("model") as scratch:
                shutil.copytree(best, scratch)
        model = from_pretrained(best).to(device)
        with folder.publishing("curves.png") as scratch:
            plot_curves({str(self.config.method): progress.history}, metric_of(model), self.data.baseline, scratch)
        metrics = evaluate(model, self.data.splits["test"], self.micro_batch) | {
            "baseline": self.data.baseline,
            "method": str(self.config.method),
            "best_step": progress.best_step,
            "steps_per_second": progress.step / progress.seconds,
            "data_share": progress.data_seconds / progress.seconds,
            "peak_bytes": _peak_bytes(device),
            "hardware": hardware(device),
            "notes": self.data.notes,
            "history": progress.history,
        }
        folder.write("metrics.json", metrics)
        return metrics


def _peak_bytes(device: torch.device) -> int | None:
    """Of the GPU's tensors, or of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
