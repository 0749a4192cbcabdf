import pytest
import torch

import kattn
from kattn.kernels.solves import iterative_pinv
from tests.support import assert_near, gaussian


def test_exact_with_no_more_keys_than_landmarks(device):
    tensors = gaussian(256, device=device)
    assert_near(kattn.attention(*tensors, kattn.Nystrom(landmarks=256)), kattn.attention(*tensors, kattn.Exact()))


def test_causal_use_names_the_alternatives():
    with pytest.raises(ValueError, match="Refined, Performer or Exact"):
        kattn.attention(*gaussian(), kattn.Nystrom(), is_causal=True)


def test_the_iteration_converges_to_the_pseudo_inverse():
    matrix = (3 * torch.randn(2, 3, 6, 6, dtype=torch.float64)).softmax(-1)
    assert_near(iterative_pinv(matrix, 30), torch.linalg.pinv(matrix), 1e-6)
