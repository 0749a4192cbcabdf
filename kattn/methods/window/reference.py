"""A window from dense matrices, for one unpadded head."""

import math
from typing import Any

import torch
from torch import Tensor

from kattn.methods.reference import in_window, weighted


def attention(query: Tensor, key: Tensor, value: Tensor, method: Any, is_causal: bool) -> Tensor:
    near = in_window(len(query), len(key), method.keys, is_causal).to(query.device)
    return weighted(torch.where(near, query @ key.T / math.sqrt(query.shape[1]), -math.inf), value, is_causal)
