import pickle

import numpy as np
import pytest
import torch

import kattn
from kattn.approx.landmarks import CHOICES
from kattn.approx.projections import PROJECTIONS

X = np.random.default_rng(0).normal(size=(300, 5))
MAPS = [kattn.RandomFourierFeatures, kattn.NystromFeatures]
GAMMA = 0.15


def exact(kernel, x, nu=1.5):
    d = x[:, None] - x
    r = np.sqrt((d**2).sum(-1) * 4 * nu * GAMMA)
    return {
        "rbf": np.exp(-GAMMA * (d**2).sum(-1)),
        "laplacian": np.exp(-GAMMA * abs(d).sum(-1)),
        "cauchy": (1 / (1 + GAMMA * d**2)).prod(-1),
        "matern": {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r**2 / 3}[nu] * np.exp(-r),
        "polynomial": (GAMMA * x @ x.T + 1) ** 3,
    }[kernel]


def gram(feature_map, x):
    features = feature_map.fit_transform(x)
    return features @ features.T


def error(feature_map, x=X):
    return np.linalg.norm(gram(feature_map, x) - exact("rbf", x)) / np.linalg.norm(exact("rbf", x))


def test_the_worked_example():
    feature_map = kattn.RandomFourierFeatures(frequencies=[0.8, -1.2, 2.0, 0.3], phases=[0.1, 0.9, 0.4, 1.1])
    np.testing.assert_allclose(feature_map.fit_transform([[1.5]]), [[0.189, 0.440, -0.684, 0.015]], atol=6e-4)


@pytest.mark.parametrize("projection", PROJECTIONS)
@pytest.mark.parametrize(
    ("kernel", "form", "width"),
    [
        ("rbf", "pairs", 31),
        ("rbf", "phases", 32),
        ("laplacian", "pairs", 32),
        ("cauchy", "pairs", 32),
        ("matern", "pairs", 32),
    ],
)
def test_random_features_are_unbiased(projection, kernel, form, width):
    maps = (kattn.RandomFourierFeatures(width, kernel, GAMMA, n, projection=projection, form=form) for n in range(200))
    estimates = np.stack([gram(each, X[:6]) for each in maps])
    assert (abs(estimates.mean(0) - exact(kernel, X[:6])) <= 4.5 * estimates.std(0) / 200**0.5 + 1e-9).all()


def test_the_error_falls_as_the_root_and_dependent_draws_lower_it():
    def mean(width, projection):
        maps = (kattn.RandomFourierFeatures(width, gamma=GAMMA, seed=n, projection=projection) for n in range(20))
        return np.mean([error(each, X[:100] / 2) for each in maps])

    assert 3.2 < mean(64, "gaussian") / mean(1024, "gaussian") < 5
    assert max(mean(256, "orthogonal"), mean(256, "sobol")) < 0.85 * mean(256, "gaussian")


@pytest.mark.parametrize(
    ("kernel", "nu"),
    [(k, 1.5) for k in ("rbf", "laplacian", "cauchy", "polynomial")] + [("matern", n) for n in (0.5, 1.5, 2.5)],
)
@pytest.mark.parametrize(("dtype", "bound"), [(np.float64, 1e-6), (np.float32, 1e-3)])
def test_nystrom_is_exact_when_every_point_is_a_landmark_duplicates_included(kernel, nu, dtype, bound):
    x = np.concatenate([X[:40], X[:20]])
    found = gram(kattn.NystromFeatures(60, kernel, GAMMA, nu=nu), x.astype(dtype))
    np.testing.assert_allclose(found, exact(kernel, x, nu), atol=bound, rtol=bound)


@pytest.mark.parametrize("landmarks", CHOICES)
@pytest.mark.parametrize("solve", ["truncated", "ridge"])
def test_nystrom_improves_with_landmarks_and_survives_equal_rows(landmarks, solve):
    few, many = (kattn.NystromFeatures(n, gamma=GAMMA, landmarks=landmarks, solve=solve) for n in (10, 100))
    assert error(many) < 0.3 * error(few)
    assert error(many, np.tile(X[:2], (100, 1)).astype(np.float32)) < (0.5 if landmarks == "segments" else 1e-2)


def test_nystrom_far_from_the_origin():
    near, far = (gram(kattn.NystromFeatures(50, gamma=GAMMA), (X + shift).astype(np.float32)) for shift in (0, 1000))
    np.testing.assert_allclose(far, near, atol=5e-3)


def test_a_fit_in_float64_serves_float32():
    feature_map = kattn.NystromFeatures(200, gamma=1e-3).fit(X)
    np.testing.assert_allclose(feature_map.transform(X.astype(np.float32)), feature_map.transform(X), atol=1e-5)


def test_a_callable_kernel(tmp_path):
    def kernel(x, y):
        return x @ y.T

    feature_map = kattn.NystromFeatures(8, kernel, landmarks="cholesky")
    np.testing.assert_allclose(gram(feature_map, X + 3), (X + 3) @ (X + 3).T, atol=1e-6)
    feature_map.save(tmp_path / "map")
    with pytest.raises(ValueError, match="callable"):
        kattn.NystromFeatures.load(tmp_path / "map")
    assert (kattn.NystromFeatures.load(tmp_path / "map", kernel).transform(X) == feature_map.transform(X)).all()


@pytest.mark.parametrize("kind", MAPS)
def test_kinds_of_input_and_batches(kind, device, monkeypatch):
    state = torch.get_rng_state()
    feature_map = kind(20).fit(X)
    expected = feature_map.transform(X)
    assert torch.get_rng_state().equal(state)
    for dtype, bound in [(torch.float64, 1e-9), (torch.float32, 1e-4), (torch.bfloat16, 0.03)]:
        out = feature_map.transform(torch.from_numpy(X).to(device, dtype))
        assert out.dtype == dtype and out.device.type == device
        np.testing.assert_allclose(out.double().cpu(), expected, atol=bound)
    assert feature_map.transform(X.astype(np.float32)).dtype == np.float32
    assert feature_map.transform(X[:0]).shape == (0, 20)
    monkeypatch.setattr("kattn.featuremaps.mapping.tile_elements", lambda _: 35)
    np.testing.assert_allclose(feature_map.transform(X[::-1])[::-1], expected, atol=1e-9)
    assert torch.autograd.gradcheck(feature_map.transform, torch.from_numpy(X[:9]).requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("kind", MAPS)
def test_saving_and_later_changes_of_parameters(kind, tmp_path):
    feature_map = kind(np.int64(21), "matern", nu=2.5).fit(X)
    expected = feature_map.transform(X)
    feature_map.set_params(kernel="rbf").save(tmp_path / "map")
    for other in (feature_map, kind.load(tmp_path / "map"), pickle.loads(pickle.dumps(feature_map))):
        assert (other.transform(X) == expected).all()
    with pytest.raises(ValueError, match=f"holds {kind.__name__}"):
        MAPS[kind is MAPS[0]].load(tmp_path / "map")


def test_a_stream():
    streamed = kattn.RandomFourierFeatures(gamma=GAMMA)
    parts = [streamed.partial_fit(part).transform(part) for part in np.split(X, 3)]
    np.testing.assert_allclose(np.concatenate(parts), kattn.RandomFourierFeatures(gamma=GAMMA).fit_transform(X))


@pytest.mark.parametrize("kind", MAPS)
def test_errors_name_their_cause(kind):
    bad = X.copy()
    bad[17, 2] = np.nan
    for action, message in [
        (lambda: kind().transform(X), "call fit"),
        (lambda: kind().fit(bad), "NaN or infinity in row 17"),
        (lambda: kind().fit(X).transform(bad), "row 17"),
        (lambda: kind().fit(X).transform(X[:, :4]), "4 columns"),
        (lambda: kind().fit(X[0]), r"\[rows, columns\]"),
        (lambda: kind(gamma=-1).fit(X), "gamma"),
        (lambda: kind(0).fit(X), "n_components"),
        (lambda: kind(kernel="sigmoid").fit(X), "kernel must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()


@pytest.mark.parametrize("kind", MAPS)
def test_in_a_grid_search(kind):
    pytest.importorskip("sklearn")
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import Pipeline

    pipeline, labels = Pipeline([("map", kind(gamma=GAMMA)), ("model", RidgeClassifier(0.01))]), X[:, 0] * X[:, 1] > 0
    search = GridSearchCV(pipeline, {"map__n_components": np.array([2, 200])}, cv=3, error_score="raise").fit(X, labels)
    assert search.best_params_ == {"map__n_components": 200}
    assert search.best_score_ > search.cv_results_["mean_test_score"][0] + 0.15
    assert search.best_estimator_[:1].transform(X).shape == (300, 200)


@pytest.mark.parametrize("kind", MAPS)
def test_a_frames_columns_must_be_those_of_the_fit(kind, tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcde"))
    fitted = kind(20).fit(frame)
    fitted.save(tmp_path / "map")
    for feature_map in (fitted, kind.load(tmp_path / "map")):
        np.testing.assert_allclose(feature_map.transform(frame), feature_map.transform(X))
        with pytest.raises(ValueError, match="another order"):
            feature_map.transform(frame[list("bacde")])
        with pytest.raises(ValueError, match="has the columns z, b"):
            feature_map.transform(frame.rename(columns={"a": "z"}))
    assert not hasattr(fitted.fit(X), "feature_names_in_")


@pytest.mark.parametrize("kind", MAPS)
def test_a_pipeline_gives_frames(kind):
    sklearn, pandas = pytest.importorskip("sklearn"), pytest.importorskip("pandas")
    from sklearn.pipeline import make_pipeline

    frame, expected = pandas.DataFrame(X, index=range(300, 0, -1)), kind(20).fit_transform(X)
    out = sklearn.clone(make_pipeline(kind(20)).set_output(transform="pandas")).fit_transform(frame)
    np.testing.assert_allclose(out, expected, atol=1e-9)
    assert (list(out.index), out.columns[3]) == (list(frame.index), f"{kind.__name__.lower()}3")
    with sklearn.config_context(transform_output="pandas"):
        assert kind(20).fit_transform(frame).equals(out)


@pytest.mark.parametrize("kind", MAPS)
def test_a_billion_components_are_refused(kind):
    with pytest.raises(ValueError, match="n_components must be at most"):
        kind(10**9).fit(np.zeros((20_000, 2)))
