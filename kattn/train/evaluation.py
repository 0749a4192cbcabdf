"""A model's figures on held-out rows."""

import math
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kattn.conversion.layers import Layer
from kattn.conversion.plan import find_layers, mechanism_of
from kattn.data.examples import IGNORED, Examples
from kattn.data.spool import lengths
from kattn.measuring.comparison import errors
from kattn.measuring.copies import observed_twin
from kattn.models.transformer import KattnModel
from kattn.train.batches import collate


def total_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum")


def metric_of(model: Any) -> str:
    if not model.can_generate():
        return "accuracy"
    return "bits_per_byte" if isinstance(model, KattnModel) else "bits_per_token"


@torch.no_grad()
def evaluate(model: Any, examples: Examples, batch: int) -> dict[str, float]:
    """`loss`, the model's metric, and `attention_error`."""
    order = np.argsort(lengths(examples.rows), kind="stable")
    config = model.config.get_text_config()
    limit, padding = getattr(config, "max_position_embeddings", 0), config.pad_token_id
    sums = np.zeros(3)  # on the host: not every device has float64
    for rows in np.split(order, range(batch, len(order), batch)):
        inputs, targets = collate(examples[rows], model.device, limit, padding)
        logits = model(**inputs).logits
        found = total_loss(logits, targets), (logits.argmax(-1) == targets).sum(), (targets != IGNORED).sum()
        sums += [figure.item() for figure in found]
    loss, accuracy, _ = (sums / sums[2]).tolist()
    inputs, _ = collate(examples[range(min(batch, len(examples), 4))], model.device, 0, padding)
    metric = loss / math.log(2) if model.can_generate() else accuracy
    return {"loss": loss, metric_of(model): metric, "attention_error": _attention_error(model, inputs)}


def _attention_error(model: Any, inputs: dict[str, Tensor]) -> float:
    """The mean over layers of the relative error against softmax, on the model's own activations."""
    found, mechanisms = [], {layer.path: mechanism_of(layer) for layer in find_layers(model)}

    def observe(layer: Layer, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], exact: Any) -> Tensor:
        mechanism, target = mechanisms[layer.path], exact()
        out = target if mechanism is None else mechanism(query, key, value, **options)
        found.append(errors(out, target, options)[0])
        return out

    observed_twin(model, observe)(**inputs)
    return fmean(found)
