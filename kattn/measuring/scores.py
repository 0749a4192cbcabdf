"""Scores on the questions, with their intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

ALL = "all"
DEPTHS = 4  # bands of a context
_Z = 1.96


@dataclass(frozen=True)
class Answer:
    task: str
    length: int
    depth: float
    right: dict[str, bool]  # for "exact" and each method

    @property
    def band(self) -> int:
        return int(self.depth * DEPTHS)


@dataclass(frozen=True)
class Score:
    """One method on a set of questions. Intervals are Wilson's, at 95%."""

    method: str
    asked: int
    right: int
    interval: tuple[float, float]
    exact_right: int
    kept: int  # of those that exact attention answers
    kept_interval: tuple[float, float]


def score(answers: Sequence[Answer], method: str) -> Score:
    right, exact = (sum(answer.right[label] for answer in answers) for label in (method, "exact"))
    kept = sum(answer.right[method] and answer.right["exact"] for answer in answers)
    return Score(method, len(answers), right, wilson(right, len(answers)), exact, kept, wilson(kept, exact))


def wilson(right: int, asked: int) -> tuple[float, float]:
    if asked == 0:
        return 0.0, 1.0
    centre, reach = right + _Z**2 / 2, _Z * math.sqrt(right * (asked - right) / asked + _Z**2 / 4)
    return max((centre - reach) / (asked + _Z**2), 0.0), min((centre + reach) / (asked + _Z**2), 1.0)


def groups(answers: Sequence[Answer]) -> dict[tuple[str, int | None, int | None], list[Answer]]:
    """By (task, length, band of depth), with None for any: each task at each length, each depth, and then all."""
    found: dict[tuple[str, int | None, int | None], list[Answer]] = {}
    for answer in answers:
        found.setdefault((answer.task, answer.length, None), []).append(answer)
    for answer in sorted(answers, key=lambda answer: (answer.length, answer.band)):
        found.setdefault((ALL, answer.length, answer.band), []).append(answer)
    return found | ({(ALL, None, None): list(answers)} if answers else {})


def band_name(band: int) -> str:
    return f"{100 * band // DEPTHS}-{100 * (band + 1) // DEPTHS}%"
