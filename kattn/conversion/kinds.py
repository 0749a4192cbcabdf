"""The kinds of layer that can be converted. A framework adds its own here."""

from kattn.conversion.hf.switching import TransformersLayer
from kattn.conversion.layers import Layer
from kattn.conversion.own import OwnLayer

KINDS: tuple[type[Layer], ...] = (OwnLayer, TransformersLayer)
NONE_FOUND = "no layer that uses transformers' attention interface or kattn.Attention"
