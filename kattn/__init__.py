"""Kernel approximations of softmax attention. Names load on first use, so importing kattn is instant."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kattn.methods.base import CausalState as CausalState

_EXPORTS = {
    "kattn.methods.base": ["CausalState", "Method", "Usage"],
    "kattn.methods.exact": ["Exact"],
    "kattn.methods.functional": ["attention"],
    "kattn.methods.nystrom": ["Nystrom"],
    "kattn.methods.performer": ["Performer"],
    "kattn.methods.refined": ["Refined"],
    "kattn.methods.spelling": ["parse_method"],
    "kattn.nn.attention": ["Attention"],
    "kattn.nn.mechanism": ["redraw"],
    "kattn.hf.conversion": ["convert", "layer_status", "restore"],
    "kattn.hf.loading": ["from_pretrained"],
    "kattn.measuring.calibration": ["calibrate"],
    "kattn.measuring.measurement": ["measure"],
    "kattn.measuring.report": ["Report"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kattn' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
