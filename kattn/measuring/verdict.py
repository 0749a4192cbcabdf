"""Whether to convert, and to what."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from kattn.measuring.comparison import SDPA, SHORTEST, Comparison
from kattn.measuring.passes import STOCK, Figures
from kattn.measuring.report import Recommendation, Report
from kattn.methods.base import Method

WORTHWHILE = 1.1  # a smaller speed-up is within the noise of one timing
WORTH_APPROXIMATING = 1.05  # over exact conversion; attention alone must be WORTHWHILE too


class Limit(NamedTuple):
    words: str
    bound: float
    is_floor: bool = False

    def holds(self, value: float) -> bool:
        return value >= self.bound if self.is_floor else value <= self.bound  # never for NaN


LIMITS = {
    "perplexity_rise": Limit("perplexity {:+.2%}", 0.005),
    "masked_accuracy_change": Limit("masked-token accuracy {:+.2%}", -0.005, is_floor=True),
    "cosine": Limit("cosine {:.4f}", 0.99, is_floor=True),
    "pooled_cosine": Limit("pooled cosine {:.4f}", 0.99, is_floor=True),
    "top10_agreement": Limit("{:.1%} of the top ten kept", 0.9, is_floor=True),
    "same_output": Limit("{:.0%} of generated texts unchanged", 1.0, is_floor=True),
    "recall_kept": Limit("{:.1%} of recalled numbers kept", 0.95, is_floor=True),
    "tasks_kept": Limit("{:.1%} of right answers kept", 0.97, is_floor=True),
    "decoded_kl": Limit("KL in decoding {:.4f}", 0.005),
    "error": Limit("layer error {:.3f}", 0.05),
}


@dataclasses.dataclass
class Judge:
    report: Report
    comparison: Comparison
    length: int  # of the input, in tokens
    skips_work: bool = False  # whether exact conversion saves time in layers that were not compared

    def recommend(self, methods: Mapping[str, Method], code: str) -> Recommendation:
        """The fastest of `methods` that keeps every limit and pays. `code` has a place for the method."""
        objections = {label: self.objection(label) for label in methods if label not in self.report.untrained}
        fit = [label for label, objection in objections.items() if not objection]
        others = "".join(f" {label[0].upper()}{label[1:]} {why}." for label, why in objections.items() if why)
        if not fit:
            subject = "the model" if self.report.outputs else "this call"
            return Recommendation(None, f"leave {subject} alone at {self.length:,} tokens.{others}")
        label = max(fit, key=self.speedup)
        speedup, pays_from = self.speedup(label), self._pays_from(label)
        method = methods[label].paying_from(pays_from)
        added = speedup / self.speedup("exact")
        reason = f"use {method}. It is {speedup:.2f}x as fast at {self.length:,} tokens"
        if method.is_exact:
            reason += ", and changes nothing but rounding."
        else:
            reason += f", and {added:.2f}x as fast as exact, with {self.cost(label)}."
        reason += f" On this machine it pays from about {pays_from:,} tokens."
        reason += others if method.is_exact else ""
        code = code.format(_constructor(method))
        return Recommendation(str(method), reason, code, speedup, added, self.loss(label), pays_from)

    def review(self, label: str, code: str) -> Recommendation:
        """For a model that is converted already, without training: keep `label`, or else go back to `Exact`."""
        if broken := self._broken(label):
            reason = f"use exact. The present conversion {broken}."
            return Recommendation("exact", reason, code.format("kattn.Exact()"), self.speedup("exact"), 1.0)
        speedup, added = self.speedup(label), self.speedup(label) / self.speedup("exact")
        reason = f"leave the model as it is converted. It runs at {speedup:.2f}x the stock model's speed"
        reason += f" and {added:.2f}x exact's, with {self.cost(label)}."
        return Recommendation(None, reason, None, speedup, added, self.loss(label))

    def speedup(self, label: str) -> float:
        return self.report.outputs[label]["speedup"] if self.report.outputs else self._attention_speedup(label)

    def _attention_speedup(self, label: str) -> float:
        summary = self.report.summaries.get(label)
        return 1.0 if summary is None else summary.exact_seconds / summary.seconds

    def loss(self, label: str) -> Figures:
        figures, stock = dict(self.report.outputs.get(label, {})), self.report.outputs.get(STOCK, {})
        if "perplexity" in figures:
            figures["perplexity_rise"] = figures["perplexity"] / stock["perplexity"] - 1
        if "masked_accuracy" in figures:
            figures["masked_accuracy_change"] = figures["masked_accuracy"] - stock["masked_accuracy"]
        if summary := self.report.summaries.get(label):
            figures["error"] = summary.error
        return {name: figures[name] for name in LIMITS if name in figures}

    def cost(self, label: str) -> str:
        return ", ".join(LIMITS[name].words.format(value) for name, value in self.loss(label).items())

    def _broken(self, label: str) -> str | None:
        broken = [LIMITS[name].words.format(x) for name, x in self.loss(label).items() if not LIMITS[name].holds(x)]
        return "loses too much: " + ", ".join(broken) if broken else None

    def objection(self, label: str) -> str | None:
        """Why not to use it. A gain of the whole model counts only if attention accounts for it."""
        if broken := self._broken(label):
            return broken
        speedup, attention = self.speedup(label), self._attention_speedup(label)
        if label == "exact":
            if self.length <= SHORTEST or not (self.skips_work or attention >= WORTHWHILE):
                return "makes attention no faster"
        elif self.report.summaries[label].exact_share == 1 and self.length <= 2 * SHORTEST:
            return "approximates nothing at this length"
        elif (gain := attention / self._attention_speedup("exact")) < WORTHWHILE:
            return f"runs attention at {gain:.2f}x exact's speed"
        elif (added := speedup / self.speedup("exact")) < WORTH_APPROXIMATING:
            return f"adds too little to exact: {added:.2f}x"
        return f"gains too little: {speedup:.2f}x" if speedup < WORTHWHILE else None

    def _pays_from(self, label: str) -> int:
        """The shortest halving of the input with a WORTHWHILE gain.

        Attention was timed at each. The rest of the model is taken as linear, and the masked keys skipped as quadratic.
        """
        halved, summary, outputs = self.comparison.halved, self.report.summaries.get(label), self.report.outputs
        if summary is None or label not in halved:
            return self.length
        rest = max(outputs[label]["seconds"] - summary.seconds, 0) if outputs else 0
        skipped = max(outputs[STOCK]["seconds"] - summary.exact_seconds - rest, 0) if self.skips_work else 0
        for step in range(1, len(halved[label])):
            before = summary.exact_seconds * halved[SDPA][step] / halved[SDPA][0] + skipped / 4**step
            after = summary.seconds * halved[label][step] / halved[label][0]
            if rest / 2**step + before < WORTHWHILE * (rest / 2**step + after):
                return self.length >> (step - 1)
        return self.length >> (len(halved[label]) - 1)


def _constructor(method: Method) -> str:
    changed = [field.name for field in dataclasses.fields(method) if getattr(method, field.name) != field.default]
    return f"kattn.{type(method).__name__}({', '.join(f'{name}={getattr(method, name)!r}' for name in changed)})"
