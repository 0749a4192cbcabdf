import pytest
import torch

from kattn.conversion.hf import exact


@pytest.fixture(params=["long", "short"])
def either_exact_path(request, monkeypatch):
    """Short exact calls go to the model's own function; this sends them down the path of long ones too."""
    if request.param == "long":
        monkeypatch.setattr(exact, "SHORT", 0)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
