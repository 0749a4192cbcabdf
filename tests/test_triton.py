"""The Triton kernels against the torch backend: on the GPU if there is one, or else in Triton's interpreter."""

import contextlib
import dataclasses

import pytest
import torch

import kattn
from kattn.ops.routes import Scores, choose
from tests.support import REFINED, assert_near, clustered, gaussian, with_gradients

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


# Clusters depend on rounding, so Refined's reference is in the fp32 that it works in.
@pytest.mark.parametrize(
    ("method", "causal", "shape"),
    [
        (REFINED, False, {"length": 560, "heads": 1, "dim": 32}),  # two spans of queries, two words of clusters
        (dataclasses.replace(REFINED, budget=40), False, {"length": 150, "queries": 70, "dim": 128}),
        (REFINED, True, {"length": 170, "kv_heads": 1, "dim": 24, "value_dim": 40}),
        (REFINED, False, {"length": 130, "dim": 64, "dtype": torch.float16}),
        (REFINED, True, {"length": 130, "dim": 64, "dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_refined(method, causal, shape):
    tensors = clustered(batch=1, noise=0.4, device=DEVICE, **shape)
    mask = torch.arange(shape["length"])[None] % 50 > 0
    compare(tensors, method, BOUNDS[tensors[0].dtype], torch.float32, is_causal=causal, key_mask=mask)


def test_refined_where_the_sums_saturate():
    query, key, value = clustered(200, batch=1, heads=1, noise=0.4, device=DEVICE)
    query[:, :, 5] = 300 * (key[:, :, 7] - key.mean(2))
    usage = kattn.Usage()
    compare([query, key, value], REFINED, 1e-3, torch.float32, usage=usage)
    assert 0 < usage.exact_share < 0.1


@pytest.mark.parametrize(("budget", "limit"), [(None, 60), (30, torch.inf), (0, torch.inf)])
def test_routes(budget, limit):
    scores = Scores(*(torch.randn(2, *shape, device=DEVICE) for shape in ((40, 18), (70, 18), (70,))))
    sizes = torch.randint(1, 6, (2, 40), device=DEVICE)
    (bits, *found), (pairs, *expected) = (choose(scores, sizes * 1.0, sizes, budget, limit, x) for x in (True, False))
    chosen = (bits[:, :, None] >> torch.arange(32, device=DEVICE)[:, None] & 1).flatten(1, 2)
    head, _, query = chosen.nonzero().T
    assert torch.equal(head * 70 + query, pairs.queries)
    assert torch.equal(chosen.sum(2)[:, :40], pairs.counts)
    assert all(map(torch.equal, found, expected))
    assert found[0].any() == (budget is None)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("method", [REFINED, dataclasses.replace(REFINED, budget=40)], ids=str)
def test_refined_never_waits_for_the_device(method, causal, monkeypatch):
    """Meta tensors raise if a value is read, or if a shape depends on one."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # autocast does not know the device
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    tensors = gaussian(300, kv_heads=1, device="meta")
    found = with_gradients(lambda *x: kattn.attention(*x, method, is_causal=causal, backend="triton"), tensors)
    assert [x.shape for x in found[1:]] == [x.shape for x in tensors]
    with pytest.raises(NotImplementedError, match="nonzero"):
        kattn.attention(*tensors, method, is_causal=causal, backend="torch")
