"""Frames, Python numbers and unsupported indices as arguments of a `Mixture`."""

import numpy as np
import pytest
from scipy.stats import norm

from gmm_xp import Mixture, StudentTDistribution

from ..support import assert_close

pd = pytest.importorskip("pandas")

NAMES, SHUFFLED_NAMES = ["a", "b", "c"], ["c", "a", "b"]
WEIGHTS = [0.4, 0.6]
MEANS = pd.DataFrame([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]], columns=NAMES)
VARIANCES = MEANS + 1
MATRIX = pd.DataFrame([[1.0, 0.1, 0.2], [0.1, 2.0, 0.3], [0.2, 0.3, 3.0]], NAMES, NAMES)
SHUFFLED_MATRIX = MATRIX.loc[NAMES[::-1], SHUFFLED_NAMES]


@pytest.mark.parametrize(
    ("means", "feature_names"),
    [(MEANS, None), ([MEANS.iloc[0], MEANS.iloc[1, ::-1]], None), (MEANS[SHUFFLED_NAMES], NAMES)],
)
@pytest.mark.parametrize(
    ("covariance_type", "covariances", "expected"),
    [
        ("full", [MATRIX, SHUFFLED_MATRIX], [MATRIX, MATRIX]),
        ("tied", SHUFFLED_MATRIX, MATRIX),
        ("diag", VARIANCES[SHUFFLED_NAMES], VARIANCES),
        ("spherical", pd.Series([1.0, 2.0], ["x", "y"]), [1.0, 2.0]),
    ],
)
def test_init_matches_frames_by_name(means, feature_names, covariance_type, covariances, expected):
    gaussian = Mixture(WEIGHTS, means, covariances, covariance_type, feature_names)
    student_t = StudentTDistribution(WEIGHTS, means, covariances, 4, covariance_type, feature_names)
    for mixture, matrices in [(gaussian, gaussian.covariances), (student_t, student_t.scales)]:
        assert mixture.feature_names == tuple(NAMES)
        assert_close(mixture.means, MEANS.to_numpy())
        assert_close(matrices, np.array(expected))


def test_init_with_other_labels_raises_unless_default():
    with pytest.raises(ValueError, match="means has the labels"):
        Mixture(WEIGHTS, MEANS, MATRIX.to_numpy(), "tied", ["x", "y", "z"])
    unnamed = pd.DataFrame(MEANS.to_numpy())
    assert Mixture(WEIGHTS, unnamed, MATRIX, "tied").feature_names is None
    assert_close(Mixture(WEIGHTS, unnamed, MATRIX, "tied", NAMES).means, MEANS.to_numpy())


def test_from_factors_matches_frames_by_name():
    loadings = pd.DataFrame({"factor": [1.0, 2.0, 3.0]}, NAMES)
    mixture = Mixture.from_factors(
        WEIGHTS, MEANS, [loadings, loadings.loc[SHUFFLED_NAMES]], VARIANCES[SHUFFLED_NAMES]
    )
    assert mixture.feature_names == tuple(NAMES)
    assert_close(mixture.loadings, np.array([loadings, loadings]))
    assert_close(mixture.specific_variances, VARIANCES.to_numpy())


@pytest.mark.parametrize("weights", [WEIGHTS, [WEIGHTS, WEIGHTS]])
def test_methods_name_column_of_nan(weights):
    mixture, frame = Mixture(weights, MEANS, MATRIX, "tied"), MEANS.assign(b=np.nan)
    methods = [mixture.logpdf, mixture.predict_proba, mixture.mahalanobis, mixture.affine_transform]
    methods += [
        lambda rows: mixture.conditional(["a", "b"], rows[["a", "b"]]),
        lambda rows: mixture.regress(["a", "b"], rows[["a", "b"]]),
    ]
    for method in methods if mixture.batch_shape else [*methods, mixture.statistics]:
        with pytest.raises(ValueError, match="column 'b'"):
            method(frame)


@pytest.mark.parametrize(
    "key", [[0, 1], np.array([0]), np.array([True, False]), True, None, ..., 0.0, "a"]
)
def test_getitem_with_unsupported_index_names_supported_ones(key):
    with pytest.raises(TypeError, match="an integer or a slice"):
        Mixture([WEIGHTS, WEIGHTS], MEANS, MATRIX, "tied")[key]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cdf_and_ppf_of_python_numbers_have_gradient(dtype):
    torch = pytest.importorskip("torch")
    means = torch.tensor([[4.0]], dtype=getattr(torch, dtype), requires_grad=True)
    mixture = Mixture([1.0], means, [1.0], "spherical")
    for result, value, gradient in [
        (mixture.cdf(5), norm.cdf(1), -norm.pdf(1)),
        (mixture.ppf(0.3), norm.ppf(0.3, 4), 1.0),
        (mixture.ppf([1 - 1e-9])[0], norm.ppf(1 - 1e-9, 4), 1.0),
    ]:
        assert result.dtype == means.dtype
        assert_close(result.item(), value, 1e-6)
        assert_close(torch.autograd.grad(result, means)[0].item(), gradient, 1e-6)
    with torch.no_grad():
        assert mixture.cdf(5.0).dtype == means.dtype
    assert isinstance(mixture.cdf(np.array([5.0])), np.ndarray)
    with pytest.raises(ValueError, match="probabilities"):
        mixture.ppf(1.5)
