"""`kattn train`: a model on a task."""

import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from tqdm.auto import tqdm

from kattn.conversion.hf.loading import from_pretrained
from kattn.conversion.plan import find_layers
from kattn.data.examples import Data, Examples
from kattn.data.outputs import claim
from kattn.measuring.resources import hardware
from kattn.train.accelerators import own_accelerator
from kattn.train.config import Config
from kattn.train.curves import plot_curves
from kattn.train.evaluation import evaluate, metric_of, total_loss
from kattn.train.folder import Folder
from kattn.train.job import Job
from kattn.train.loop import Loop
from kattn.train.pretrained import Pretrained
from kattn.train.starts import Untrained


def train(
    config: Config, output: Path, *, resume: bool = False, say: Callable[[str], None] = tqdm.write
) -> dict[str, Any] | None:
    """Train, choose the model on validation, and test it. The main process returns what it writes to metrics.json."""
    with (
        own_accelerator(config.train.precision, cpu=config.train.device == "cpu") as accelerator,
        _claim_together(output, accelerator),
    ):
        loop = Loop(_Training(config, accelerator), Folder(output), accelerator, resume, say)
        best = loop.run()
        return _test(config, loop, best) if loop.is_main else None


@contextlib.contextmanager
def _claim_together(output: Path, accelerator: Accelerator) -> Iterator[None]:
    """The main process holds the folder, and all stop if it cannot."""
    with contextlib.ExitStack() as stack:
        refusal = [""]
        if accelerator.is_main_process:
            try:
                stack.enter_context(claim(output))
            except (ValueError, OSError) as error:
                refusal = [str(error)]
        if broadcast_object_list(refusal)[0]:
            raise ValueError(refusal[0])
        yield


class _Training(Job):
    def __init__(self, config: Config, accelerator: Accelerator) -> None:
        self.config, self.settings, self.device = config, config.train, accelerator.device
        self.start = (Pretrained if config.model.pretrained else Untrained)(config)
        self.rank, self.stretches = 0, 1
        if config.train.split_sequences:
            if config.method is None or not config.method.splits:
                raise ValueError(f"train.split_sequences needs Performer() or Nystrom(), not {config.method}")
            self.rank, self.stretches = accelerator.process_index, accelerator.num_processes

    def tables(self) -> dict[str, dict[str, Any]]:
        return self.config.tables()

    def load(self) -> Data:
        self.data = self.start.load()
        if self.data.tokenizer is not None:
            self.data.tokenizer.model_max_length = self.data.length
        return self.data

    def shortened(self, train: Examples, length: int, wanted: int) -> Examples:
        return self.config.task.shortened(train, length, wanted)

    def build(self) -> tuple[nn.Module, list[dict[str, Any]]]:
        # Validation runs on a plain copy, which no wrapper has sharded or cast.
        self.plain = self.start.build(self.data).to(self.device).eval()
        model = self.start.build(self.data).train()
        if self.stretches > 1:
            model.group = torch.distributed.group.WORLD
        if self.settings.recompute:
            # Newer versions of transformers deprecate the second name, and older ones lack the first.
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        return model, self.start.groups(model)

    def loss(self, model: nn.Module, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        def mine(x: Tensor) -> Tensor:
            return x.tensor_split(self.stretches, 1)[self.rank]

        logits = model(**{name: mine(x) for name, x in inputs.items()}).logits
        # Every rank has the same logits for a whole row.
        return total_loss(logits, mine(targets)) if targets.ndim > 1 else total_loss(logits, targets) / self.stretches

    def validate(self, weights: dict[str, Tensor], rows: Examples, batch: int) -> dict[str, float]:
        self.plain.load_state_dict(weights)
        return evaluate(self.plain, rows, batch)

    def save(self, folder: Path) -> None:
        self.start.save(self.plain, folder)
        if self.data.tokenizer is not None:
            self.data.tokenizer.save_pretrained(folder)


def _test(config: Config, loop: Loop, best: Path) -> dict[str, Any]:
    folder, progress, device = loop.folder, loop.progress, loop.job.device
    if not (folder.path / "model").exists():
        with folder.publishing("model") as scratch:
            shutil.copytree(best, scratch)
            if loop.data.tokenizer is not None:  # a checkpoint from 0.2.0 holds one that lacks the length
                loop.data.tokenizer.save_pretrained(scratch)
    model = from_pretrained(best).to(device)
    method = str(config.method or ", ".join(dict.fromkeys(str(layer.status().method) for layer in find_layers(model))))
    with folder.publishing("curves.png") as scratch:
        plot_curves({method: progress.history}, metric_of(model), loop.data.baseline, scratch)
    metrics = evaluate(model, loop.data.judged("test"), loop.micro_batch) | {
        "baseline": loop.data.baseline,
        "method": method,
        "best_step": progress.best_step,
        "seconds": progress.seconds,
        "steps_per_second": progress.step / progress.seconds,
        "data_share": progress.data_seconds / progress.seconds,
        "peak_bytes": _peak_bytes(device),
        "hardware": hardware(device),
        "processes": loop.accelerator.num_processes,
        "notes": loop.data.notes,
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
