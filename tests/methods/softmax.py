from dataclasses import dataclass
from typing import ClassVar

import kattn


@dataclass(frozen=True)
class Softmax(kattn.Method):
    """Takes the route of an approximation but computes softmax, so that any difference is a fault."""

    name = "softmax"
    calls: ClassVar[list] = []

    def compute(self, call):
        self.calls.append(call.query.shape)
        return kattn.Exact().compute(call)
