"""Fitting factor covariances."""

import io
import pickle

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.decomposition import FactorAnalysis
from sklearn.metrics import adjusted_rand_score

from gmm_xp import (
    GaussianMixture,
    load,
)
from gmm_xp._em import step
from gmm_xp._extensions.factor_analysis import kernels as factor_kernels

from ..factor_models import (
    LABELS,
    X,
    add_missing_values,
    assert_same_factor_fit,
    make_factor_model,
    make_factor_parameters,
    make_fitted_model,
    sample_factor_rows,
    to_dense_parameters,
)
from ..support import (
    assert_close,
    compute_log_density,
    compute_log_joint,
    fit_unconverged,
    get_parameters,
    is_same_partition,
    measure_peak_bytes,
    parametrize_dtype,
)


def run_reference_step(X, weights, means, loadings, specific_variances):
    """Run one parameter-expanded EM step, conditioning (x, z) on each row's observed entries."""
    (k, d, q), covariances = (
        loadings.shape,
        to_dense_parameters(weights, means, loadings, specific_variances)[2],
    )
    responsibilities, updates = (
        softmax(compute_log_joint(X, weights, means, covariances), axis=1),
        [],
    )
    for j in range(k):
        joint = np.block([[covariances[j], loadings[j]], [loadings[j].T, np.eye(q)]])
        conditional_means, conditional_scatter = np.empty((len(X), d + q)), np.zeros_like(joint)
        for i, row in enumerate(X):
            observed_indices = np.flatnonzero(row == row)
            coefficients = np.linalg.solve(
                joint[np.ix_(observed_indices, observed_indices)], joint[observed_indices]
            ).T
            conditional_means[i] = (
                np.r_[means[j], np.zeros(q)] + coefficients @ (row - means[j])[observed_indices]
            )
            conditional_scatter += responsibilities[i, j] * (
                joint - coefficients @ joint[observed_indices]
            )
        joint_covariance = (
            np.cov(conditional_means.T, aweights=responsibilities[:, j], bias=True)
            + conditional_scatter / responsibilities[:, j].sum()
        )
        common_covariance = joint_covariance[:d, d:] @ np.linalg.solve(
            joint_covariance[d:, d:], joint_covariance[d:, :d]
        )
        mean = np.average(conditional_means[:, :d], axis=0, weights=responsibilities[:, j])
        updates.append(
            (
                mean,
                common_covariance + np.diag(np.diag(joint_covariance[:d, :d] - common_covariance)),
            )
        )
    return responsibilities.mean(axis=0), *map(np.array, zip(*updates, strict=True))


@pytest.mark.all_backends
@pytest.mark.parametrize("scenario", ["default", "sparse_sums", "well_separated", "missing_values"])
@pytest.mark.slow_on_jax
def test_fit_factor_step_matches_reference_em(lib, scenario, monkeypatch):
    initial_parameters = make_factor_parameters(
        separation={"well_separated": 1e6, "sparse_sums": 9}.get(scenario, 0.5)
    )
    rows = sample_factor_rows(150, *initial_parameters[:2], *make_factor_parameters(seed=5)[2:])[0]
    rows = add_missing_values(rows) if scenario == "missing_values" else rows
    if scenario == "sparse_sums":
        monkeypatch.setattr(factor_kernels, "_MIN_SPARSE_OPERATIONS", 0)
    settings = {"warm_start": True, "max_iter": 1, "tol": 0, "reg_covar": 0}
    model = fit_unconverged(
        make_fitted_model(initial_parameters, missing="marginalize", **settings), lib(rows)
    )
    for pair in zip(
        get_parameters(model, lib.to_numpy),
        run_reference_step(rows, *initial_parameters),
        strict=True,
    ):
        assert_close(*pair, 1e-8)
    assert_close(
        model.lower_bound_,
        compute_log_density(rows, *to_dense_parameters(*initial_parameters)).mean(),
        1e-9,
    )


@pytest.mark.slow
def test_fit_factor_step_is_accurate_for_distant_component_groups():
    initial_parameters = list(make_factor_parameters(k=16, d=12))
    initial_parameters[1][8:] += 1e5
    rows = sample_factor_rows(3200, *initial_parameters)[0]
    model = fit_unconverged(
        make_fitted_model(initial_parameters, warm_start=True, max_iter=1, tol=0, reg_covar=0), rows
    )
    near_parameters = (
        initial_parameters[0][:8] * 2,
        *(array[:8] for array in initial_parameters[1:]),
    )
    assert_close(
        model.covariances_[:8],
        run_reference_step(rows[rows[:, 0] < 5e4], *near_parameters)[2],
        1e-8,
    )


@pytest.mark.parametrize("has_missing", [False, True])
def test_fit_factor_lower_bound_is_monotonic(has_missing):
    rows = sample_factor_rows(300, *make_factor_parameters(separation=0.3))[0]
    model = make_factor_model(tol=0, max_iter=40, n_init=1, reg_covar=0, missing="marginalize")
    assert (
        np.diff(
            fit_unconverged(model, add_missing_values(rows) if has_missing else rows).lower_bounds_
        ).min()
        > -1e-12
    )


def test_fit_single_component_matches_sklearn_factor_analysis():
    rows = sample_factor_rows(1500, *make_factor_parameters(k=1, d=20, q=3))[0]
    reference, model = (
        FactorAnalysis(3, tol=1e-9, svd_method="lapack").fit(rows),
        make_factor_model(1, 3).fit(rows),
    )
    assert model.score(rows) == pytest.approx(reference.score(rows), abs=0.5 / len(rows))
    assert model.n_iter_ < 40
    model = make_factor_model(1, 3, tol=1e-11).fit(rows)
    assert_close(model.specific_variances_[0], reference.noise_variance_, 1e-3)
    assert_close(abs(model.loadings_[0]), abs(reference.components_.T), 2e-3)


@pytest.mark.parametrize(("n", "reg_covar", "tol"), [(1500, "auto", 1e-3), (80, 1e-14, 1e-2)])
def test_fit_with_tiny_specific_variances_matches_sklearn(n, reg_covar, tol):
    *other_parameters, specific_variances = make_factor_parameters(k=1, d=100, q=4)
    rows = sample_factor_rows(n, *other_parameters, 1e-8 * specific_variances)[0]
    # FactorAnalysis clips variances at 1e-12, so its input is scaled by 1e3.
    reference = FactorAnalysis(4, tol=1e-4, svd_method="lapack").fit(1e3 * rows)
    model = make_factor_model(1, 4, reg_covar=reg_covar, tol=1e-7).fit(rows)
    assert_close(1e6 * model.specific_variances_[0] / reference.noise_variance_, np.ones(100), tol)


def test_fit_with_shrinkage_keeps_tiny_specific_variances():
    *other_parameters, specific_variances = make_factor_parameters(k=2, d=100, q=4)
    model = make_factor_model(2, 4).fit(
        sample_factor_rows(120, *other_parameters, 1e-8 * specific_variances)[0]
    )
    assert model.shrinkage_.min() > 0
    assert np.median(model.specific_variances_) == pytest.approx(1e-8, rel=0.3)


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_fit_factor_matches_across_backends(lib):
    model = make_factor_model(q=2 if lib.name == "jax" else "auto").fit(lib(X))
    assert is_same_partition(lib.to_numpy(model.predict(lib(X))), LABELS)
    assert lib.to_numpy(model.loadings_).shape == (3, 8, 2)
    assert_same_factor_fit(model, make_factor_model().fit(X), 1e-2, lib.to_numpy)


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("k", [3, pytest.param(48, marks=pytest.mark.slow)])
def test_fit_factor_on_dask_matches_numpy(k):
    da = pytest.importorskip("dask.array")
    rows = sample_factor_rows(100 * k + 3000, *make_factor_parameters(k, 10))[0]
    model, X_dask = make_factor_model(k, "auto"), da.from_array(rows, chunks=(1500, 10))
    assert_same_factor_fit(model.fit(X_dask), make_factor_model(k, "auto").fit(rows), 1e-5)
    assert_close(model.score_samples(X_dask).compute(), model.score_samples(rows))


@pytest.mark.parametrize(
    ("q", "separation"),
    [
        (1, 3.0),
        (3, 3.0),
        pytest.param(5, 0.3, marks=pytest.mark.slow),
        pytest.param(7, 0.0, marks=pytest.mark.slow),
    ],
)
def test_fit_with_auto_n_factors_selects_true_rank(q, separation):
    rows, labels = sample_factor_rows(1500, *make_factor_parameters(3, 40, q, separation))
    model = make_factor_model(q="auto").fit(rows)
    assert model.loadings_.shape[2] == q
    assert is_same_partition(model.predict(rows), labels)


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("d", [20, pytest.param(900, marks=pytest.mark.slow)])
def test_fit_factor_with_many_components_uses_truncated_e_step(lib, d, monkeypatch):
    calls, original_e_step = [], step.run_truncated_e_step
    monkeypatch.setattr(
        step, "run_truncated_e_step", lambda *args: calls.append(1) or original_e_step(*args)
    )
    rows, labels = sample_factor_rows(48 * 40, *make_factor_parameters(48, d, 3))
    settings = {"reg_covar": 0, "max_iter": 4}
    model = fit_unconverged(
        make_factor_model(48, 3, **settings), lib(rows), labels_init=lib(labels)
    )
    assert calls
    settings["max_iter"] = model.n_iter_
    reference = fit_unconverged(
        make_factor_model(48, 3, tol=0, **settings), rows, labels_init=labels
    )
    assert model.score(rows) == pytest.approx(reference.score(rows), abs=0.01 * d**0.5)


def test_fit_factor_recovers_many_components():
    rows, labels = sample_factor_rows(3000, *make_factor_parameters(30, 30, 4, 2.0))
    assert is_same_partition(make_factor_model(30, 4).fit(rows).predict(rows), labels)


def test_factor_model_allocates_no_dense_covariance():
    d, file = 6000, io.BytesIO()
    rows = sample_factor_rows(60, *make_factor_parameters(2, d))[0]

    def call_methods():
        model = make_factor_model(2, "auto").fit(rows)
        model.bic(rows), model.sample(5), model.summary(), model.to("cpu").save(file)
        load(io.BytesIO(file.getvalue())), pickle.dumps(model), model.adapt(rows), repr(model)
        mixture = model.mixture_
        mixture.mean(), mixture.mahalanobis(rows), mixture.marginal(range(1, d))
        mixture.conditional(range(d // 2), rows[0, : d // 2]), mixture.statistics(rows)

    assert measure_peak_bytes(call_methods) < 8 * d * d / 5


ILL_CONDITIONED_TRANSFORMS = {
    "large_offset": lambda X: X + 1e9,
    "float32": lambda X: (X + 1e3).astype("float32"),
    "mixed_scales": lambda X: X * np.geomspace(1e-6, 1e6, X.shape[1]),
    "near_constant_columns": lambda X: np.c_[X, np.zeros(len(X)), 1e-33 * X[:, 0]],
    "duplicate_column_heywood_case": lambda X: np.c_[X, X[:, 0]],
}


@pytest.mark.filterwarnings("ignore:.*as small as rounding errors")
@pytest.mark.parametrize("q", ["auto", 2, 5, 7])
@pytest.mark.parametrize("name", ILL_CONDITIONED_TRANSFORMS)
def test_fit_factor_with_ill_conditioned_data(name, q):
    rows = ILL_CONDITIONED_TRANSFORMS[name](X)
    model = make_factor_model(q=q).fit(rows[:500])
    assert is_same_partition(model.predict(rows), LABELS)
    assert model.specific_variances_.min() > 0
    assert model.loadings_.dtype == rows.dtype
    assert model.score(rows[500:]) > model.score(rows[:500]) - 2


@parametrize_dtype
@pytest.mark.parametrize("q", [pytest.param("auto", marks=pytest.mark.slow), 5, 8])
def test_fit_with_zero_specific_variance_matches_full_covariance(q, dtype):
    rows = (X[:, :5] @ np.random.default_rng(0).normal(size=(5, 12))).astype(dtype)
    model, full_model = (
        make_factor_model(q=q).fit(rows),
        GaussianMixture(3, random_state=0).fit(rows),
    )
    assert is_same_partition(model.predict(rows), full_model.predict(rows))
    assert model.score(rows) == pytest.approx(full_model.score(rows), abs=1e-3)


@pytest.mark.parametrize("q", ["auto", 2, 16])
def test_fit_factor_on_few_rows_generalizes_better_than_diag(q):
    rows, labels = sample_factor_rows(400, *make_factor_parameters(3, 150, 2, 2.0))
    model = make_factor_model(q=q).fit(rows[:75])
    assert is_same_partition(model.predict(rows), labels)
    assert model.shrinkage_.min() > 0
    diag_model = GaussianMixture(3, covariance_type="diag", random_state=0).fit(rows[:75])
    assert model.score(rows[75:]) > diag_model.score(rows[75:]) + 30


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_fit_with_duplicate_rows_does_not_underestimate_specific_variances(lib):
    rows, labels = sample_factor_rows(400, *make_factor_parameters(2, 200, 8))
    minority_rows, majority_rows = rows[labels == 0], rows[labels == 1]
    X_train, labels_init = (
        np.r_[minority_rows[:9], minority_rows[:4], majority_rows[:100]],
        np.repeat([0, 1], [13, 100]),
    )
    model = make_factor_model(2, 8).fit(lib(X_train), labels_init=lib(labels_init))
    assert np.median(lib.to_numpy(model.specific_variances_)[0]) > 0.5  # the true value is 0.9
    assert (lib.to_numpy(model.predict(lib(minority_rows[9:]))) == 0).all()


# Sparse features (mostly zero)

DIGITS, CLASSES = load_digits(return_X_y=True)


@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize(
    ("q", "zoom"),
    [
        pytest.param("auto", 1, marks=pytest.mark.slow),
        (4, 1),
        pytest.param(24, 3, marks=pytest.mark.slow),
    ],
)
def test_fit_factor_on_digits_clusters_and_scores_held_out_rows(q, zoom):
    rows = np.kron(DIGITS.reshape(-1, 8, 8), np.ones((zoom, zoom))).reshape(len(DIGITS), -1)
    rows = (rows * np.random.default_rng(0).uniform(0.5, 1.5, rows.shape)).round()
    X_train, X_test = rows[::2], rows[1::2]
    model, kmeans_models = (
        make_factor_model(10, q).fit(X_train),
        [KMeans(10, random_state=s).fit(X_train) for s in range(5)],
    )
    model_ari, *kmeans_aris = (
        adjusted_rand_score(CLASSES[1::2], m.predict(X_test)) for m in (model, *kmeans_models)
    )
    assert model_ari > np.mean(kmeans_aris) - 0.05
    scores = model.score_samples(X_test)
    assert scores.mean() > 1.1 * np.median(scores)  # outliers do not dominate the mean
    assert model.shrinkage_.min() > 0


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
def test_fit_applies_scale_equivariant_variance_floor_to_sparse_features(lib):
    rows, labels = sample_factor_rows(3000, *make_factor_parameters(2))
    sparse_column = labels * np.random.default_rng(0).uniform(0, 50, 3000)
    rows, labels_init = np.c_[rows, sparse_column], lib(labels)
    model, scaled = (
        make_factor_model(2).fit(lib(unit * rows), labels_init=labels_init) for unit in (1, 1e-3)
    )
    specific_variances, shrinkage = (
        lib.to_numpy(model.specific_variances_),
        lib.to_numpy(model.shrinkage_),
    )
    width = np.sort(sparse_column[sparse_column > 0])[(sparse_column == 0).sum() // 2]
    assert specific_variances[0, -1] == pytest.approx(width**2 / 3000, rel=0.25)
    assert not shrinkage.any()
    assert_close(specific_variances[:, :-1], make_factor_parameters(2)[3], 0.25)
    assert_close(1e6 * lib.to_numpy(scaled.specific_variances_), specific_variances, 1e-3)


def test_fit_keeps_binary_column_variance_independent_of_other_scales():
    rng = np.random.default_rng(0)
    sparse_columns = (rng.random((len(X), 3)) < 0.5) * rng.uniform(0, 1e5, (len(X), 3))
    model = make_factor_model().fit(np.c_[X, sparse_columns, LABELS == 0])
    assert model.specific_variances_[:, -1].max() < 0.02


@pytest.mark.parametrize("fill_value", [-9999, 1e37])
def test_fit_with_fill_value_point_mass_does_not_inflate_other_components(fill_value):
    rows = X.astype("float32")
    rows[LABELS == 0, :2] = fill_value
    model = fit_unconverged(make_factor_model(), rows)
    assert is_same_partition(model.predict(rows), LABELS)
    assert model.specific_variances_.max() < 3
