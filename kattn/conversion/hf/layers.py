"""The former home of `Layer` and `find_layers`, which know no framework."""

from kattn.conversion.layers import Layer
from kattn.conversion.plan import find_layers

__all__ = ["Layer", "find_layers"]
