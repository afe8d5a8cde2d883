"""Tests of the text and HTML output of `summary()`."""

import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, load

from ..support import assert_close, get_parameters, make_blobs, parametrize_type

X = make_blobs()[0]


def parse_numbers(summary, label):
    """Return the numbers on each line of `summary` that starts with `label`."""
    lines = re.findall(rf"^{re.escape(label)}  +(.*)$", str(summary), re.MULTILINE)
    return np.array([line.replace(",", "").split() for line in lines], float)


@parametrize_type
def test_summary_matches_fitted_parameters(lib, covariance_type):
    model = GaussianMixture(3, covariance_type=covariance_type, n_init=1, random_state=0).fit(
        lib(X)
    )
    summary, (weights, means, covariances) = model.summary(), get_parameters(model, lib.to_numpy)
    assert_close(parse_numbers(summary, "weight")[0], weights, 1e-3)
    assert_close(
        parse_numbers(summary, "feature 1"), [means[:, 1], covariances[:, 1, 1] ** 0.5], 6e-3
    )
    assert parse_numbers(summary, "BIC").item() == pytest.approx(model.bic(lib(X)), abs=0.02)


@pytest.mark.parametrize("scale", [1e-3, 3.0])
def test_summary_bic_uses_sample_weight_and_is_saved(rng, scale):
    weights = scale * rng.uniform(0.5, 2, len(X))
    model, file = GaussianMixture(3, random_state=0).fit(X, sample_weight=weights), io.BytesIO()
    assert parse_numbers(model.summary(), "BIC").item() == pytest.approx(
        model.bic(X, weights), abs=0.02
    )
    model.save(file)
    assert str(load(io.BytesIO(file.getvalue())).summary()) == str(model.summary())


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e-12), (0, 1e20)])
def test_summary_keeps_significant_digits_at_any_scale(offset, scale):
    model = GaussianMixture(3, random_state=0).fit(offset + scale * X)
    displayed_means = parse_numbers(model.summary(), "feature 0")[0]
    assert abs(displayed_means - model.means_[:, 0]).max() < 0.01 * scale


def test_summary_escapes_feature_names():
    names = ["<b>a & b</b>", "two\nlines"]
    frame = pytest.importorskip("pandas").DataFrame(X, columns=names)
    summary = GaussianMixture(3, random_state=0).fit(frame).summary()
    assert len(parse_numbers(summary, names[0])) == len(parse_numbers(summary, "two\\nlines")) == 2
    html_root = ElementTree.fromstring(summary._repr_html_())
    assert set(names) <= {cell.text for cell in html_root.iter("th")}


def test_summary_of_search_ranks_candidates():
    search = GaussianMixtureSearch([2, 3, 4, 999], covariance_types="EII", random_state=0).fit(X)
    text = str(search.summary())
    assert re.findall(r"EII, k=(\d+)", text) == ["3", "4", "2"]
    assert parse_numbers(text, "EII, k=3")[0, 2] == pytest.approx(search.bic(X), abs=0.01)
    assert text.endswith(str(search.best_estimator_.summary()))


def test_summary_omits_unavailable_bic(rng):
    online_model = GaussianMixture(3, random_state=0).fit(X).partial_fit(X[:50])
    assigned_model = GaussianMixture(30, covariance_type="diag")
    assigned_model.weights_, assigned_model.means_ = np.full(30, 1 / 30), rng.normal(size=(30, 50))
    assigned_model.covariances_ = np.ones((30, 50))
    for model in (online_model, assigned_model, BayesianGaussianMixture(3, random_state=0).fit(X)):
        text = str(model.summary())
        assert ("BIC" in text, "Means" in text) == (False, True)
        assert max(map(len, text.splitlines())) <= 100
    assert "24 heaviest of the 30" in str(assigned_model.summary())


@pytest.mark.parametrize("model", [GaussianMixture(), GaussianMixtureSearch()], ids=repr)
def test_summary_raises_when_unfitted(model):
    with pytest.raises(NotFittedError):
        model.summary()


def test_summary_with_noise_and_fixed_parameters(rng):
    rows, means = np.r_[X, rng.uniform(-20, 30, (40, 2))], [[0, 0], [12, 0], [0, 12]]
    fixed = {"means": {0, 2}, "weights": False}
    model = GaussianMixture(3, noise=True, means_init=means, fixed=fixed).fit(rows)
    summary = model.summary()
    assert_close(
        parse_numbers(summary, "weight").sum() + parse_numbers(summary, "noise weight").item(),
        1,
        2e-3,
    )
    assert parse_numbers(summary, "free parameters").item() == 17 + 2 - 4
    assert parse_numbers(summary, "BIC").item() == pytest.approx(model.bic(rows), abs=0.1)
    assert re.search(r"^fixed +means of \[0, 2\]$", str(summary), re.MULTILINE)
