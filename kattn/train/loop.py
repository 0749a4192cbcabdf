"""The training loop, on Accelerate: steps, validation, checkpoints and resuming."""

import contextlib
import dataclasses
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm

from kattn.measuring.resources import clock
from kattn.train.batches import collate, count_targets
from kattn.train.curriculum import Curriculum
from kattn.train.folder import Folder, checkpoint_name
from kattn.train.job import Job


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


class Loop:
    def __init__(
        self, job: Job, folder: Folder, accelerator: Accelerator, resume: bool, say: Callable[[str], None]
    ) -> None:
        self.job, self.settings, self.folder, self.accelerator = job, job.settings, folder, accelerator
        self.is_main = accelerator.is_main_process
        self.say = say if self.is_main else lambda _: None
        self.row_shares = 1 if self.settings.split_sequences else accelerator.num_processes
        shares = self.row_shares * self.settings.accumulation
        if self.settings.batch % shares:
            raise ValueError(
                f"train.batch ({self.settings.batch}) must be a multiple of processes × accumulation ({shares})"
            )
        folder.check(job.tables(), resume)
        with accelerator.main_process_first():
            self.data = job.load()
        for note in self.data.notes:
            self.say(note)
        self.curriculum = Curriculum(job, self.data, shares)
        self.micro_batch = self.curriculum.size(self.data.length) // shares
        model, groups = job.build()
        optimizer = torch.optim.AdamW(groups, weight_decay=self.settings.weight_decay)
        self.model, self.optimizer = accelerator.prepare(model, optimizer)
        self.progress = Progress(self.data.fingerprint())
        for name in folder.checkpoints()[-1:]:
            self._resume(name)
        accelerator.wait_for_everyone()
        if self.is_main:
            folder.write("run.json", job.tables())
            folder.tidy()

    def _resume(self, name: str) -> None:
        saved = Progress(**self.folder.read(Path(name, "progress.json"))["progress"])
        if saved.fingerprint != self.progress.fingerprint:
            raise ValueError(f"the data has changed since {self.folder.path} was started")
        self.accelerator.load_state(str(self.folder.path / name))
        self.progress = saved
        self.say(f"resuming after step {saved.step:,}")

    def run(self) -> Path:
        """Train to the end. Returns the folder of the best weights."""
        progress, steps, losses = self.progress, self.settings.steps, []
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(tqdm(total=steps, initial=progress.step, disable=None if self.is_main else True))
            log = (
                stack.enter_context(SummaryWriter(self.folder.path / "tensorboard", purge_step=progress.step + 1))
                if self.is_main
                else None
            )
            while progress.step < steps and not self._is_good_enough():
                losses.append(self._step())
                bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
                bar.update()
                if log:
                    log.add_scalar("train/loss", losses[-1], progress.step)
                if progress.step % self.settings.eval_every == 0 or progress.step == steps:
                    self._checkpoint(sum(losses) / len(losses), log)
                    losses = []
        return self.folder.path / self.folder.checkpoints()[-1] / "best"

    def _is_good_enough(self) -> bool:
        best = self.progress.best_score
        return best is not None and 0 < self.settings.stop_at <= best

    def _step(self) -> float:
        accelerator, settings, progress, device = self.accelerator, self.settings, self.progress, self.job.device
        start = clock(device)
        batch = self.curriculum.batch(progress.step)
        shares = np.arange(len(batch)).reshape(self.row_shares, settings.accumulation, -1)
        mine = shares[accelerator.process_index % self.row_shares]
        parts = [collate(batch[rows], device, self.data.length, self.data.padding) for rows in mine]
        count = count_targets(batch)
        progress.data_seconds += clock(device) - start

        torch.manual_seed(
            int(np.random.default_rng([settings.seed, progress.step, accelerator.process_index]).integers(2**62))
        )
        total = torch.zeros((), device=device)
        for n, (inputs, targets) in enumerate(parts, 1):
            with accelerator.no_sync(self.model) if n < len(parts) else contextlib.nullcontext():
                # Each target weighs the same wherever it falls; the processes' gradients are then averaged.
                loss = self.job.loss(self.model, inputs, targets) * (accelerator.num_processes / count)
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
            group["lr"] = settings.learning_rate * min(rising, falling, 1) * group.get("rate", 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        progress.step += 1
        progress.seconds += clock(device) - start
        return mean

    def _require_finite(self, number: float, what: str, step: int) -> None:
        if not math.isfinite(number):
            kept = "".join(f"; {self.folder.path / name} is kept" for name in self.folder.checkpoints()[-1:])
            raise ValueError(f"{what} is not finite at step {step:,}{kept}")

    def _checkpoint(self, train_loss: float, log: SummaryWriter | None) -> None:
        progress, folder, name = self.progress, self.folder, checkpoint_name(self.progress.step)
        weights = self.accelerator.get_state_dict(self.model)
        self.accelerator.wait_for_everyone()
        self.accelerator.save_state(str(folder.scratch(name)))
        self.accelerator.wait_for_everyone()
        if log is not None:
            rows = self.data.judged("validation")
            rows = rows[range(len(rows))[: self.settings.eval_rows or None]]
            figures = self.job.validate(weights, rows, self.micro_batch)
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
        (progress.best_score,) = broadcast_object_list([progress.best_score])  # all wait here, and stop together

    def _keep_best(self, score: float, path: Path) -> None:
        """Each checkpoint carries the best model so far, so that it stands alone."""
        progress, earlier = self.progress, self.folder.checkpoints()
        if progress.best_score is not None and score < progress.best_score:
            if not earlier:
                raise ValueError(
                    f"the checkpoint with the best model, of step {progress.best_step:,}, has left {self.folder.path}; "
                    "put it back under its own name, and continue with --resume"
                )
            shutil.copytree(self.folder.path / earlier[-1] / "best", path)
            return
        progress.best_score, progress.best_step = score, progress.step
        self.job.save(path)
