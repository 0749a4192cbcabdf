import pytest

from kattn.conversion.hf import exact


@pytest.fixture(params=["long", "short"])
def either_exact_path(request, monkeypatch):
    """Short exact calls go to the model's own function; this sends them down the path of long ones too."""
    if request.param == "long":
        monkeypatch.setattr(exact, "SHORT", 0)
