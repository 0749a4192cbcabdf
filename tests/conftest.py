import os

import pytest
import torch
from hypothesis import settings

import kattn

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may need the network
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("kattn", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("kattn")

ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU), pytest.param("cuda-triton", marks=ON_GPU)])
def device(request):
    device, _, backend = request.param.partition("-")
    if backend:
        pytest.importorskip(backend)
    with kattn.backend(backend or "auto"):
        yield device


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
