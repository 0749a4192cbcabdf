"""Kernel approximations of softmax attention. Names load on first use, so importing kattn is instant."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kattn.backends import backend as backend
    from kattn.conversion.hf.loading import from_pretrained as from_pretrained
    from kattn.conversion.hf.registering import register as register
    from kattn.conversion.plan import convert as convert
    from kattn.conversion.plan import layer_status as layer_status
    from kattn.conversion.plan import restore as restore
    from kattn.featuremaps.maps import NystromFeatures as NystromFeatures
    from kattn.featuremaps.maps import RandomFourierFeatures as RandomFourierFeatures
    from kattn.measuring.calibration import calibrate as calibrate
    from kattn.measuring.measurement import measure as measure
    from kattn.measuring.measurement import measure_tensors as measure_tensors
    from kattn.measuring.report import Report as Report
    from kattn.methods.base import Method as Method
    from kattn.methods.base import Usage as Usage
    from kattn.methods.exact import Exact as Exact
    from kattn.methods.functional import attention as attention
    from kattn.methods.hybrid import Hybrid as Hybrid
    from kattn.methods.linformer import Linformer as Linformer
    from kattn.methods.nystrom import Nystrom as Nystrom
    from kattn.methods.performer import Performer as Performer
    from kattn.methods.refined import Refined as Refined
    from kattn.methods.reformer import Reformer as Reformer
    from kattn.methods.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
    from kattn.methods.spelling import parse_method as parse_method
    from kattn.methods.state import CausalState as CausalState
    from kattn.methods.window import Window as Window
    from kattn.nn.attention import Attention as Attention
    from kattn.train.distillation import distill as distill

_EXPORTS = {
    "kattn.backends": ["backend"],
    "kattn.methods.base": ["Method", "Usage"],
    "kattn.methods.state": ["CausalState"],
    "kattn.methods.exact": ["Exact"],
    "kattn.methods.functional": ["attention"],
    "kattn.methods.hybrid": ["Hybrid"],
    "kattn.methods.window": ["Window"],
    "kattn.methods.linformer": ["Linformer"],
    "kattn.methods.nystrom": ["Nystrom"],
    "kattn.methods.performer": ["Performer"],
    "kattn.methods.refined": ["Refined"],
    "kattn.methods.reformer": ["Reformer"],
    "kattn.methods.sdpa": ["scaled_dot_product_attention"],
    "kattn.methods.spelling": ["parse_method"],
    "kattn.nn.attention": ["Attention"],
    "kattn.conversion.plan": ["convert", "layer_status", "restore"],
    "kattn.conversion.hf.loading": ["from_pretrained"],
    "kattn.conversion.hf.registering": ["register"],
    "kattn.measuring.calibration": ["calibrate"],
    "kattn.measuring.measurement": ["measure", "measure_tensors"],
    "kattn.measuring.report": ["Report"],
    "kattn.train.distillation": ["distill"],
    "kattn.featuremaps.maps": ["NystromFeatures", "RandomFourierFeatures"],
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
