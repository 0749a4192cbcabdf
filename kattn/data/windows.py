"""Rows of a pretrained model's tokens, from texts, files or tensors."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kattn.data.sources import read_corpus
from kattn.data.tokens import plain_ids


def token_rows(data: Any, tokenizer: Any, length: int) -> list[Any]:
    """Arrays of at most `length` ids.

    `data` is a text, a `Path`, token ids [L] or [N, L], a mapping with `input_ids` or `text`, or an iterable of these.
    Texts are joined and cut into windows, each with the tokenizer's special tokens. Ids keep their rows.
    """
    rows: list[Any] = []
    stream: list[Any] = []
    for item in _items(data):
        if not isinstance(item, str):
            rows += np.split(item, range(length, len(item), length))
        elif tokenizer is None:
            raise ValueError("texts need a tokenizer; pass one, or pass token ids")
        else:
            stream += plain_ids(tokenizer, item)
    if stream:
        opening, closing = _special_ids(tokenizer)
        ids, room = np.concatenate(stream), max(length - len(opening) - len(closing), 1)
        starts = range(0, max(len(ids) - room, 0) + 1, room)
        rows += [np.concatenate([opening, ids[start : start + room], closing]) for start in starts]
    return [row for row in rows if len(row) > 1]


def spread(rows: list[Any], count: int) -> list[Any]:
    """Up to `count` of them, evenly spaced."""
    return [rows[n] for n in np.linspace(0, len(rows), min(count, len(rows)), endpoint=False, dtype=int)]


def _special_ids(tokenizer: Any) -> tuple[Any, Any]:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, plain = np.array(encoded["input_ids"], int), np.flatnonzero(np.equal(encoded["special_tokens_mask"], 0))
    return ids[: plain[0]], ids[plain[-1] + 1 :]


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, str | Path):
        yield (data if isinstance(data, str) else read_corpus(data)) + "\n"
    elif isinstance(data, Mapping):
        if "input_ids" in data:
            masks = data.get("attention_mask")
            rows = list(_items(data["input_ids"]))
            yield from rows if masks is None else (row[mask > 0] for row, mask in zip(rows, _items(masks), strict=True))
        elif "text" in data:
            yield from _items(data["text"])
        else:
            raise ValueError(f"data needs input_ids or text, but has {', '.join(map(str, data))}")
    elif isinstance(data, torch.Tensor | np.ndarray) or (isinstance(data, list) and data and type(data[0]) is int):
        ids = torch.as_tensor(data).cpu()
        if ids.is_floating_point() or ids.ndim not in (1, 2):
            raise ValueError(f"token ids must be integers of shape [L] or [N, L], not {ids.dtype} {list(ids.shape)}")
        yield from torch.atleast_2d(ids).long().numpy()
    elif isinstance(data, Iterable):
        for item in data:
            yield from _items(item)
    else:
        raise TypeError(f"data must hold texts, paths or token ids, not {type(data).__name__}")
