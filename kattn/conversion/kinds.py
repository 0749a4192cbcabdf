"""The kinds of layer that can be converted. A framework adds its own here."""

from kattn.conversion.hf.switching import TransformersLayer
from kattn.conversion.layers import Layer
from kattn.conversion.own import OwnLayer
from kattn.conversion.sdpa.layer import SdpaLayer

KINDS: tuple[type[Layer], ...] = (OwnLayer, TransformersLayer, SdpaLayer)
NONE_FOUND = (
    "no layer that uses scaled_dot_product_attention, nn.MultiheadAttention, transformers' attention interface "
    "or kattn.Attention"
)
