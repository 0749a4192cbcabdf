"""The Triton kernels against the torch backend: on the GPU if there is one, or else in Triton's interpreter."""

import pytest
import torch

import kattn
from tests.support import assert_near, gaussian, with_gradients

triton = pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), *[pytest.mark.cuda] * (DEVICE == "cuda")]
CASES = [
    (kattn.Performer(features=80), False),
    (kattn.Performer(features=80), True),
    (kattn.Nystrom(landmarks=16), False),
]
BOUNDS = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def compare(tensors, method, bound, reference=torch.float64, **options):
    def run(backend, dtype):
        return with_gradients(
            lambda *x: kattn.attention(*x, method, backend=backend, **options), [x.to(dtype) for x in tensors]
        )

    for ours, theirs in zip(run("triton", tensors[0].dtype), run("torch", reference)):
        assert_near(ours, theirs, bound)


@pytest.mark.parametrize(("method", "causal"), CASES, ids=str)
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize(
    "shape",
    [{"dim": 64}, {"dim": 16}, {"dim": 32}, {"dim": 128, "queries": 90}, {"dim": 24, "value_dim": 40, "kv_heads": 1}],
    ids=str,
)
def test_outputs_and_gradients(method, causal, dtype, shape):
    interpreted = {torch.float32: (24, 128), torch.float16: (64,)}
    if DEVICE == "cpu" and shape["dim"] not in interpreted.get(dtype, ()):
        pytest.skip("the interpreter is slow, and its bf16 products are wrong")
    length = 600 if DEVICE == "cpu" else 3000  # enough to be split across programs
    tensors = gaussian(length, batch=1, device=DEVICE, dtype=dtype, **shape)
    mask = (torch.arange(length) >= 70) & (torch.arange(length) % 50 > 0)
    compare(tensors, method, BOUNDS[dtype], is_causal=causal, key_mask=mask[None])


def test_keys_that_keep_rising_above_the_level():
    query, key, value = gaussian(300, batch=1, heads=1, device=DEVICE)
    compare(
        [query, key * torch.linspace(25, 1, 300, device=DEVICE)[:, None], value],
        kattn.Performer(32),
        1e-3,
        is_causal=True,
    )
