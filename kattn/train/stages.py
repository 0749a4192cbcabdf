"""The two stages of distillation, as jobs for the training loop. They work on twins, and leave the model's weights."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from kattn.conversion.layers import Layer
from kattn.conversion.plan import find_layers, mechanism_of
from kattn.data.examples import Data, Examples
from kattn.measuring.copies import exact_twin, observed_twin
from kattn.measuring.tasks import choose_task
from kattn.methods.base import Call
from kattn.runtime import widen
from kattn.train.batches import collate
from kattn.train.config import TrainSettings
from kattn.train.job import Job
from kattn.train.lora import add_adapters

_POSITIONS = 1024  # whose predictions a step compares; all of them would take gigabytes
_TABLE_RATE = 10.0  # the features' learning rate in the second stage, over the adapters'


@dataclasses.dataclass
class Lesson:
    """What the stages share. Rows hold ids plus one, because batches take 0 for padding."""

    student: Any
    data: Data
    mask_token_id: int | None
    precision: str
    identity: dict[str, Any]  # of the model and the methods

    def batch(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        return inputs | {"input_ids": (inputs["input_ids"] - 1).clamp(min=0)}

    def posed(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """As the model is used: without a cache, and for a masked language model with tokens hidden."""
        return choose_task(self.student, self.batch(inputs), self.mask_token_id).batch

    def learners(self) -> dict[str, Any]:
        """By path, the mechanisms that have something to learn."""
        found = {layer.path: mechanism_of(layer) for layer in find_layers(self.student)}
        return {path: mechanism for path, mechanism in found.items() if mechanism and mechanism.method.learns}


class _Trained(nn.Module):
    """Only what is trained, so that checkpoints are small."""

    def __init__(self, parameters: list[nn.Parameter], loss: Callable[[dict[str, Tensor]], Tensor]) -> None:
        super().__init__()
        self.trained, self.loss = nn.ParameterList(parameters), loss

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.loss(inputs)


class _Stage(Job):
    def __init__(self, lesson: Lesson, settings: TrainSettings) -> None:
        self.lesson, self.settings, self.device = lesson, settings, lesson.student.device
        self.tables_to_learn = [getattr(mechanism, mechanism.buffer) for mechanism in lesson.learners().values()]

    @abstractmethod
    def groups(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def mismatch(self, batch: dict[str, Any]) -> Tensor:
        """How far the student is from exact attention."""

    def tables(self) -> dict[str, dict[str, Any]]:
        train = dataclasses.asdict(self.settings) | {"precision": self.lesson.precision}
        return {"model": self.lesson.identity, "train": train}

    def load(self) -> Data:
        return self.lesson.data

    def build(self) -> tuple[nn.Module, list[dict[str, Any]]]:
        groups = self.groups()
        self.trained = _Trained([x for group in groups for x in group["params"]], self._mismatch)
        return self.trained, groups

    def _mismatch(self, inputs: dict[str, Tensor]) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.lesson.precision == "bf16"):
            return self.mismatch(self.lesson.posed(inputs))

    def loss(self, model: nn.Module, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        return model(inputs) * len(targets)

    @torch.no_grad()
    def validate(self, weights: dict[str, Tensor], rows: Examples, batch: int) -> dict[str, float]:
        return {"loss": fmean(float(self._mismatch(collate(rows[[n]], self.device)[0])) for n in range(len(rows)))}

    def save(self, folder: Path) -> None:
        folder.mkdir()
        save_file(self.trained.state_dict(), folder / "trained.safetensors")

    def take(self, folder: Path) -> None:
        self.trained.load_state_dict(load_file(folder / "trained.safetensors"))


class Features(_Stage):
    """Each layer's features are fitted to its exact output on the exact model's activations.

    A layer's gradient is taken as the exact model passes through it, so only one layer's graph is ever held.
    """

    def groups(self) -> list[dict[str, Any]]:
        return [{"params": self.tables_to_learn}]

    def _observe(self, batch: dict[str, Any], visit: Callable[..., None]) -> None:
        self._visit = visit
        if not hasattr(self, "_teacher"):
            learners = self.lesson.learners()

            def observe(layer: Layer, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], exact: Any) -> Tensor:
                target = exact()
                if layer.path in learners:
                    self._visit(learners[layer.path], (q, k, v), options, target)
                return target

            self._teacher = observed_twin(self.lesson.student, observe).base_model
        with torch.no_grad():
            self._teacher(**batch)

    def mismatch(self, batch: dict[str, Any]) -> Tensor:
        """The mean over layers of the relative error."""
        terms, learning = [], torch.is_grad_enabled()

        def visit(mechanism: Any, tensors: tuple[Tensor, ...], options: dict[str, Any], target: Tensor) -> None:
            table, real = getattr(mechanism, mechanism.buffer), options.get("query_mask")
            target = widen(target) if real is None else widen(target) * real[:, None, :, None]
            with torch.set_grad_enabled(learning), torch.autocast(self.device.type, enabled=False):
                out = mechanism.compute(*(x.to(tensors[2].dtype) for x in tensors), **options)
                error = (out - target).norm() / target.norm().clamp(min=1e-30)
                (grad,) = torch.autograd.grad(error, table, allow_unused=True) if error.requires_grad else (None,)
                # The same value and gradient, without the layer's graph.
                terms.append(error.detach() + ((table - table.detach()) * (0 if grad is None else grad)).sum())

        self._observe(batch, visit)
        return torch.stack([term.to(self.device) for term in terms]).mean()

    def start(self, paths: list[str]) -> None:
        """Centre the features of these layers on the activations of one row, or put their landmarks there."""
        fresh = [self.lesson.learners()[path] for path in paths]

        def visit(mechanism: Any, tensors: tuple[Tensor, ...], options: dict[str, Any], _: Tensor) -> None:
            if mechanism in fresh:
                query, key, value = map(widen, tensors)
                scale = options.get("scale") or query.shape[3] ** -0.5
                call = Call(query, key, value, scale, options["is_causal"])
                mechanism.method.start_learning(getattr(mechanism, mechanism.buffer), call)

        rows = self.lesson.data.splits["train"]
        longest = max(range(len(rows)), key=lambda n: len(rows.rows[n]))
        self._observe(self.lesson.posed(collate(rows[[longest]], self.device)[0]), visit)


class Adapters(_Stage):
    """LoRA on the attention's projections, and the features, fitted to the exact model's predictions."""

    def __init__(self, lesson: Lesson, settings: TrainSettings, rank: int) -> None:
        super().__init__(lesson, settings)
        self.rank, self.teacher = rank, exact_twin(lesson.student)
        torch.manual_seed(settings.seed)
        self.wrapped = add_adapters(lesson.student, [layer.path for layer in find_layers(lesson.student)], rank).eval()

    def tables(self) -> dict[str, dict[str, Any]]:
        return super().tables() | {"lora": {"rank": self.rank}}

    def groups(self) -> list[dict[str, Any]]:
        adapters = [x for x in self.wrapped.parameters() if x.requires_grad]
        tables = [table.requires_grad_() for table in self.tables_to_learn]
        return [{"params": adapters}, {"params": tables, "rate": _TABLE_RATE}]

    def mismatch(self, batch: dict[str, Any]) -> Tensor:
        """The mean Kullback-Leibler divergence of the predictions."""
        real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten().nonzero()[:, 0]
        order = torch.randperm(len(real)) if torch.is_grad_enabled() else torch.arange(len(real) - 1, -1, -1)
        chosen = real[order[:_POSITIONS].to(real.device)]

        def predictions(model: Any) -> Tensor:
            head = model.get_output_embeddings()
            with head.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(0, 1)[None, chosen]):
                return model(**batch).logits.flatten(0, 1).float().log_softmax(-1)

        with torch.no_grad():
            exact = predictions(self.teacher)
        return F.kl_div(predictions(self.lesson.student), exact, reduction="batchmean", log_target=True)
