import os

import pytest
import torch
from hypothesis import settings

from kattn.ops import gpu

os.environ["HF_HUB_OFFLINE"] = "1"  # no test may need the network
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("kattn", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("kattn")

ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU), pytest.param("cuda-triton", marks=ON_GPU)])
def device(request, monkeypatch):
    if request.param == "cuda-triton":
        pytest.importorskip("triton")
        chosen = gpu.chosen
        monkeypatch.setattr(gpu, "chosen", lambda _, query, value: query.is_cuda and chosen("triton", query, value))
    return request.param.partition("-")[0]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
