"""Choosing each layer's tolerance from a sample of the user's own inputs."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kattn.conversion.layers import Layer, LayerStatus
from kattn.conversion.plan import install, make_plan, require_change, require_layers
from kattn.measuring.comparison import errors
from kattn.measuring.copies import as_batch, observed_twin, twin
from kattn.measuring.payoff import pays_from
from kattn.measuring.tasks import choose_task
from kattn.methods.exact import Exact
from kattn.methods.functional import attention
from kattn.methods.refined import Refined
from kattn.ops.sparse import is_tiled

_STEPS = tuple(2 ** (step / 2) for step in range(3, -7, -1))  # tolerances to try, over max_error, loosest first
_MARGIN = 0.9  # tuning stays this far inside max_error, so that a typical check passes


class Calibrated(NamedTuple):
    status: LayerStatus
    tuned_error: float | None
    checked_error: float | None  # on inputs that played no part in the choice


@torch.no_grad()
def calibrate(
    model: nn.Module, inputs: Any, max_error: float, *, progress: Callable[[str], None] = lambda _: None
) -> list[Calibrated]:
    """Convert `model` in place, each layer with the cheapest `Refined` whose relative error is at most `max_error`.

    `inputs` is a list of at least two batches, or one batch of at least two rows, about as long as those the model
    will get. The first half tunes and the second checks; a layer that fails the check stays exact.
    On a GPU each layer is also timed beside exact attention, and gets the `gpu_from` from which it wins, if any.
    """
    if not 0 < max_error < 1:
        raise ValueError(f"max_error must be between 0 and 1, not {max_error}")
    plan = {status.path: status for status in make_plan(require_layers(model), Refined())}
    batches = _batches(model, inputs)
    ladder = [Refined(tolerance=float(f"{min(step * max_error, 1):.2g}")) for step in _STEPS]
    steps = {path: 0 for path, status in plan.items() if not status.reason}
    tuned: dict[str, float] = {}
    checked: dict[str, float] = {}
    timings: dict[str, list[tuple[int, int | None]]] = defaultdict(list)  # a length, and from where it paid
    tuning = True

    def observe(layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], exact: Any) -> Tensor:
        reference, path = exact(), layer.path
        while steps.get(path, len(ladder)) < len(ladder):
            method = ladder[steps[path]]
            if method.runs_exact(query, key, is_causal=options["is_causal"]):
                # An error of zero would say nothing about the longer inputs that will be approximated.
                method = dataclasses.replace(
                    method, fallback=False, chunk=min(max(key.shape[2] // 8, 16), method.chunk)
                )
            if method.runs_exact(query, key, is_causal=options["is_causal"]):
                break
            progress(f"{'tuning' if tuning else 'checking'} {path}")
            error, _ = errors(attention(query, key, value, method, **options), reference, options)
            if not tuning or error <= _MARGIN * max_error:
                found = tuned if tuning else checked
                found[path] = max(error, found.get(path, 0.0))
                if not tuning and is_tiled(query):
                    progress(f"timing {path}")
                    always = dataclasses.replace(ladder[steps[path]], gpu_from=1)
                    timings[path].append((key.shape[2], pays_from((query, key, value), options, always)))
                break
            steps[path] += 1
            tuned.pop(path, None)
        return reference

    observed, stock = observed_twin(model, observe), twin(model)
    for index, batch in enumerate(batches):
        tuning = index < len(batches) // 2
        choose_task(stock, batch, None).run(observed)

    results = []
    for path, status in plan.items():
        if status.reason is None and path in tuned and checked.get(path, 1.0) <= max_error:
            status = status._replace(method=dataclasses.replace(ladder[steps[path]], gpu_from=_safe(timings[path])))
        elif status.reason is None:
            reason = "its input was too short to calibrate on"
            if steps[path] == len(ladder) or (path in tuned and path in checked):
                reason = f"it did not meet an error of {max_error} in calibration"
            status = LayerStatus(path, Exact(), reason)
        results.append(Calibrated(status, tuned.get(path), checked.get(path)))
    chosen = [result.status for result in results]
    require_change(model, chosen)
    install(model, chosen)
    return results


def _safe(timings: list[tuple[int, int | None]]) -> int | None:
    """The shortest length that paid, among those beyond every length that did not."""
    lost = max((length if paid is None else paid // 2 for length, paid in timings), default=0)
    won = [length >> step for length, paid in timings if paid for step in range((length // paid).bit_length())]
    return min((length for length in won if length > lost), default=None)


def _batches(model: nn.Module, inputs: Any) -> list[dict[str, Any]]:
    if isinstance(inputs, Sequence) and not isinstance(inputs, str):
        batches = [as_batch(model, batch) for batch in inputs]
    else:
        batch = as_batch(model, inputs)
        rows = max(len(x) for x in batch.values() if isinstance(x, Tensor))
        parts = (slice(rows // 2), slice(rows // 2, None)) if rows > 1 else ()
        batches = [
            {n: x[part] if isinstance(x, Tensor) and len(x) == rows else x for n, x in batch.items()} for part in parts
        ]
    if len(batches) < 2:
        raise ValueError("calibration needs at least two inputs: one to tune on and one to check")
    return batches
