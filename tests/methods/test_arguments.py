import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import kattn
from tests.support import assert_near, gaussian


@pytest.mark.parametrize(
    "method", [kattn.Exact(), kattn.Performer(512, 3), kattn.Nystrom(8), kattn.Refined(0.1, 64, False)], ids=str
)
def test_a_method_is_its_spelling(method):
    assert kattn.parse_method(str(method)) == method


def test_spellings_as_people_type_them():
    assert kattn.parse_method("Refined: tolerance = 1e-2, fallback=false") == kattn.Refined(0.01, fallback=False)
    assert kattn.parse_method({"name": "performer", "features": 8}) == kattn.Performer(features=8)


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("longformer", "unknown method 'longformer'"),
        ("performer:landmarks=3", "no option 'landmarks'"),
        ("performer:512", "name=value"),
        ("performer:features=0", "features must be"),
        ("performer:features=many", "features must be"),
        ("nystrom:landmarks=2.5", "landmarks must be"),
        ("refined:tolerance=0", "tolerance must be"),
        ("refined:budget=-1", "budget must be"),
        ("refined:fallback=2", "fallback must be"),
    ],
)
def test_bad_spellings(spelling, message):
    with pytest.raises(ValueError, match=message):
        kattn.parse_method(spelling)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": torch.zeros(2, 8, 16)}, "batch, heads, length, width"),
        ({"query": torch.zeros(2, 3, 8, 16)}, "multiple"),
        ({"query": torch.zeros(2, 2, 8, 4)}, "width"),
        ({"value": torch.zeros(2, 2, 9, 16)}, "key and value"),
        ({"value": torch.zeros(2, 2, 8, 16).double()}, "dtype"),
        ({"query": torch.zeros(2, 2, 9, 16), "is_causal": True}, "last positions"),
        ({"key_mask": torch.ones(2, 7)}, "key_mask must have shape"),
        ({"key_mask": torch.full((2, 8), -torch.inf)}, "additive"),
        ({"segment_ids": torch.zeros(2, 8)}, "integers"),
        ({"scale": -1.0}, "scale"),
        ({"backend": "jax"}, "backend"),
        ({"projections": torch.zeros(3, 16)}, "projections must have shape"),
        ({"state": kattn.CausalState()}, "is_causal"),
        ({"dropout_p": 1.1}, "from 0 to 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        kattn.attention(**dict(zip(("query", "key", "value"), gaussian(8))) | options, method="performer")


def test_exact_takes_a_dense_bias():
    tensors, bias = gaussian(20), torch.randn(20, 20)
    assert_near(kattn.attention(*tensors, "exact", attn_mask=bias), F.scaled_dot_product_attention(*tensors, bias))


def test_importing_kattn_and_its_command_loads_nothing_heavy():
    heavy = {"torch", "transformers", "matplotlib", "datasets"}
    code = f"import sys, kattn, kattn.cli; assert not {heavy} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
