import pytest
import torch

import kattn
from kattn.approx.solves import iterative_pinv
from tests.support import assert_near, clustered, error, gaussian


def test_exact_with_no_more_keys_than_landmarks(device):
    """The padding makes the call too long for the shortcut to `Exact`, so the landmarks themselves are tested."""
    tensors, mask = gaussian(256, device=device), torch.arange(256).expand(2, -1) < 64
    out, exact = (kattn.attention(*tensors, method, key_mask=mask) for method in ("nystrom:landmarks=64", "exact"))
    assert_near(out, exact)


def test_causal_use_names_the_alternatives():
    with pytest.raises(ValueError, match="Refined, Performer or Exact"):
        kattn.attention(*gaussian(), kattn.Nystrom(), is_causal=True)


def test_the_iteration_converges_to_the_pseudo_inverse():
    matrix = (3 * torch.randn(2, 3, 6, 6, dtype=torch.float64)).softmax(-1)
    assert_near(iterative_pinv(matrix, 30), torch.linalg.pinv(matrix), 1e-6)


def test_landmarks_follow_the_keys_that_are_attended_to():
    query, key, value = clustered(600, topics=40, noise=0.3)
    pull = torch.randn(16)  # common to the queries, so that a few keys of each cluster get most of its attention
    tensors = (0.3 * query + 2 * pull, key, value)
    exact = kattn.attention(*tensors, kattn.Exact())
    refitted, plain = (
        error(kattn.attention(*tensors, kattn.Nystrom(16, choice="kmeans", solve=solve)), exact)
        for solve in ("ridge", "iterative")
    )
    assert refitted < 0.6 * plain
