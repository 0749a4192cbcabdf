import os

import pytest
import torch
from hypothesis import settings

import kattn

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may need the network
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share out the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("kattn", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("kattn")

ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return request.param


@pytest.fixture
def backend(request):
    """Chooses a backend as a user does, for tests that are parametrised with it indirectly."""
    name, device = request.param, getattr(request.node, "callspec").params.get("device", "cpu")  # noqa: B009
    if name == "triton":
        pytest.importorskip("triton")
    if {"numba": "cpu", "triton": "cuda"}.get(name, device) != device:
        pytest.skip(f"{name} does not run on {device}")
    with kattn.backend(name):
        yield name


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
