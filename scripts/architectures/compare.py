"""One architecture against its conversions."""

import copy
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_leaves

import kattn
from kattn.methods.base import Call

from . import tiny

LENGTHS = (40, 600)
BOUND = 1e-3  # on the relative error of each output; rounding gives about 1e-6
FAILURES = ("wrong", "crashed")


@dataclasses.dataclass(frozen=True)
class Faithful(kattn.Performer):
    """Goes the way of an approximation, with projections and a state, but gives softmax: any difference is a fault."""

    calls: ClassVar[list[int]] = []

    def exact_reason(self, *, independent_queries: bool) -> None:
        return None

    def runs_exact(self, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
        return False

    def compute(self, call: Call) -> Tensor:
        self.calls.append(call.key.shape[2])
        call.given_projections(self.features, call.key.shape[-1])
        return kattn.Exact().compute(call) if call.extras.state is None else super().compute(call)


FAITHFUL = Faithful(features=4, window=1024)
Run = Callable[[Any], list[Tensor]]


@torch.no_grad()
def check(kind: str, **changes: Any) -> dict[str, Any]:
    """The outcome: equal, refused, wrong or crashed; or untested, if the stock model could not be built and run."""
    outcome: dict[str, Any] = {"outcome": "untested", "runs": [], "error": 0.0}
    Faithful.calls.clear()
    for length in LENGTHS:
        for model, runs in _stock_models(kind, length, changes, outcome):
            for method in (FAITHFUL, kattn.Refined(), kattn.Exact()):
                if method == kattn.Refined() and max(Faithful.calls, default=0) > 1024:
                    continue  # a fixed image size has made the rows long enough to approximate
                if failure := _compare(model, method, runs, outcome):
                    return outcome | failure
        if not outcome["runs"]:
            break
    if outcome["runs"]:
        outcome |= {"outcome": "equal", "why": "", "approximated": bool(Faithful.calls)}
    return outcome


def _compare(model: Any, method: Any, runs: dict[str, tuple[Run, list[Tensor]]], outcome: dict[str, Any]) -> Any:
    if method.is_exact and all(name.endswith(f" {LENGTHS[0]}") and name in outcome["runs"] for name in runs):
        return None  # on short inputs it takes the same route as Refined
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            converted = kattn.convert(copy.deepcopy(model), method)
        except ValueError as error:
            if "no layer" not in str(error):
                raise
            outcome |= {"outcome": "refused", "why": str(error)}
            return None
        for name, (run, expected) in runs.items():
            try:
                error = max(_error(x, y) for x, y in zip(run(converted), expected, strict=True))
            except Exception as crash:
                return {"outcome": "crashed", "why": f"{name}, {method.name}: {crash!r}"}
            if not error <= BOUND:
                return {"outcome": "wrong", "why": f"{name}, {method.name}: error {error:.2g}"}
            outcome |= {"error": max(error, outcome["error"]), "runs": sorted({*outcome["runs"], name})}
    return None


def _error(actual: Tensor, expected: Tensor) -> float:
    finite = expected.abs() < 1e30
    difference = (actual - expected)[finite].nan_to_num(torch.inf, torch.inf)
    return float(difference.norm() / expected[finite].norm().clamp(min=1e-12))


def _stock_models(kind: str, length: int, changes: dict[str, Any], outcome: dict[str, Any]) -> list[Any]:
    """The model and its towers for images or sound, each with the runs that work on it and what they give."""
    for recipe in tiny.RECIPES:
        outlined = _attempt(outcome, tiny.outline, kind, length, recipe, **changes)
        if outlined is not None and not kattn.layer_status(outlined):
            outcome |= {"outcome": "refused", "why": "no layer uses the attention interface"}
            return []
        if outlined is None or (model := _attempt(outcome, tiny.build, outlined)) is None:
            continue
        towers = [(path, part) for path, part in model.named_modules() if _is_tower(model, path, part)]
        found = [
            (part, _attempt(outcome, _runs, path, part, length, outcome)) for path, part in [("", model), *towers[:2]]
        ]
        if any(runs for _, runs in found):
            return [(part, runs) for part, runs in found if runs]
    return []


def _attempt(outcome: dict[str, Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For the stock model's code alone: an error in kattn's must count as a crash."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        outcome.setdefault("why", repr(error))
        return None


def _is_tower(model: Any, path: str, part: Any) -> bool:
    if not isinstance(part, transformers.PreTrainedModel) or part.config is model.config or not model.can_generate():
        return False
    return path.rpartition(".")[2].startswith(("vis", "audio", "image")) and bool(kattn.layer_status(part))


def _runs(path: str, model: Any, length: int, outcome: dict[str, Any]) -> dict[str, tuple[Run, list[Tensor]]]:
    runs, model = {}, copy.deepcopy(model)  # some remember their last input
    ways = {"forward": (_forward, "right" if length == LENGTHS[0] else "left"), "generate": (_generate, "left")}
    if length == LENGTHS[0]:  # with no padding, transformers builds no mask
        ways["unpadded"] = (_forward, None)
    for how, (make, side) in ways.items():
        for inputs in tiny.candidate_inputs(model, length, side) if how != "generate" or model.can_generate() else ():
            expected = _attempt(outcome, make(inputs), model)
            if expected and all(x.isfinite().any() for x in expected):
                runs[f"{path} {how} {length}".strip()] = make(inputs), expected
                break
    return runs


def _forward(inputs: dict[str, Tensor]) -> Run:
    def run(model: Any) -> list[Tensor]:
        torch.manual_seed(2)
        result = model(**copy.deepcopy(inputs))
        if isinstance(result, dict):  # an approximation forms no weights
            result = [x for name, x in result.items() if "attentions" not in name]
        leaves = tree_leaves(result)
        return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]

    return run


def _generate(inputs: dict[str, Tensor]) -> Run:
    prompt = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "eos_token_id": None, "pad_token_id": 0}

    def run(model: Any) -> list[Tensor]:
        torch.manual_seed(2)
        start = {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
        return list(
            model.generate(**prompt, **options, **start, output_logits=True, return_dict_in_generate=True).logits
        )

    return run
