"""The docs' Python examples run, with a tiny model in place of the one they download."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.hf.models import build

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    page.name: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: build("llama"))
    names = {}
    exec("\n".join(EXAMPLES[page]), names)
    results = [x for x in names.values() if isinstance(x, torch.Tensor | torch.nn.Module | np.ndarray)]
    assert results
    for result in results:
        arrays = result.parameters() if isinstance(result, torch.nn.Module) else [result]
        assert all(torch.as_tensor(x).isfinite().all() for x in arrays)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
