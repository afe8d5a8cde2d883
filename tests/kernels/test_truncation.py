"""Many components: group-centered kernels, truncated E-steps, and split-and-merge search."""

from functools import partial

import dask.array as da
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn import mixture
from sklearn.datasets import load_sample_image
from sklearn.metrics import adjusted_rand_score

from bench.launches import count_operations
from gmm_xp import GaussianMixture, fit_many
from gmm_xp._backend import NUMPY, get_backend
from gmm_xp._dataset.rows import ArrayRows
from gmm_xp._distribution.predictor import RuntimeOptions
from gmm_xp._em import safeguards, step
from gmm_xp._estimators.inputs import build_source, open_dataset
from gmm_xp._extensions.factor_analysis.kernels import CenteredFactorKernel, WoodburyKernel
from gmm_xp._extensions.factor_analysis.structure import LOW_RANK
from gmm_xp._kernels import reference
from gmm_xp._kernels.blocked import BlockedFullKernel
from gmm_xp._kernels.candidate_sets import (
    create_candidate_sets,
    resize_candidate_sets,
    update_candidate_sets,
)
from gmm_xp._kernels.expanded import DiagonalKernel, FullKernel
from gmm_xp._kernels.group_centered import GroupCenteredKernel
from gmm_xp._kernels.selection import KernelConfig
from gmm_xp._kernels.tiling import StackLimits, split_into_stacks
from gmm_xp._kernels.truncated import initialize_candidate_sets, run_truncated_e_step
from gmm_xp._model.parameters import MixtureParameters
from gmm_xp._model.structure import DIAGONAL

from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    compute_log_density,
    get_parameters,
    make_overlapping,
)
from .test_kernels import KERNELS, make_random_parameters

pytestmark = pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
only_fast_backends = pytest.mark.only("numpy", "torch", "cupy", "torch-cuda")


def make_separated_clusters(rng, k, d, cluster_size=30):
    labels = rng.permutation(np.arange(k).repeat(cluster_size))
    return (150 / d * rng.normal(size=(k, d)))[labels] + rng.normal(
        size=(k * cluster_size, d)
    ), labels


def sample_image_patches(rng, n):
    windows = np.lib.stride_tricks.sliding_window_view(load_sample_image("china.jpg"), (2, 2, 3))
    X = windows[rng.integers(426, size=n), rng.integers(639, size=n)].reshape(n, -1)
    return X + rng.uniform(-0.5, 0.5, X.shape)


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


# Group-centered kernel


@only_fast_backends
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("covariance_type", ["full", "diag", "spherical"])
def test_fit_uses_group_centered_kernel_with_few_narrow_components(
    lib, rng, monkeypatch, covariance_type, dtype
):
    k, d = 80, 3
    means, stds = 4 * rng.normal(size=(k, d)), np.ones(k)
    means[:3], stds[:3] = 50 * np.eye(3), 1e-3
    labels = np.arange(6000) % k
    X = (means[labels] + stds[labels, None] * rng.normal(size=(6000, d))).astype(dtype)
    identity = {"full": np.eye(d), "diag": np.ones(d), "spherical": 1.0}[covariance_type]
    precisions = np.multiply.outer(stds**-2, identity)
    settings = {"weights_init": np.full(k, 1 / k), "means_init": means, "tol": np.inf}
    settings |= {"precisions_init": precisions, "covariance_type": covariance_type, "max_iter": 2}
    e_step_calls = record_calls(monkeypatch, safeguards, "run_e_step")
    model = GaussianMixture(k, reg_covar=0, **settings).fit(lib(X))
    for _, _, kernel_config, *_ in e_step_calls:
        assert kernel_config.kernel is GroupCenteredKernel
        assert str(kernel_config.dtype).strip("'>").endswith(dtype)
        assert kernel_config.plan.groups[0].component_indices.size >= k - 3

    # scikit-learn's diagonal formulas also suffer cancellation, so use the reference E-step.
    rows, expected = X.astype(float), e_step_calls[0][1]
    expected = MixtureParameters(expected.structure, *map(lib.to_numpy, expected[1:]))
    for _ in range(2):
        statistics, _ = reference.run_reference_e_step(NUMPY, expected, rows, np.ones(len(X)))
        covariances = statistics.estimate_covariances(NUMPY)
        if covariance_type == "spherical":
            covariances = covariances.mean(axis=2, keepdims=True) + 0 * covariances
        log_weights = np.log(statistics.counts / len(X))
        expected = MixtureParameters.from_covariances(
            NUMPY, expected.structure, log_weights, statistics.means, covariances
        )
    tolerance = 1e-9 if dtype == "float64" else 1e-3
    actual = get_parameters(model, lib.to_numpy)
    ratios = actual[2].diagonal(0, 1, 2) / expected.compute_variances(NUMPY)[0]
    assert_close(ratios, np.ones((k, d)), tolerance)
    assert_close(
        lib.to_numpy(model.score_samples(lib(X))), compute_log_density(rows, *actual), tolerance
    )
    assert (lib.to_numpy(model.predict(lib(X)))[labels < 3] == labels[labels < 3]).all()


# Truncated E-step


@pytest.fixture
def backend(lib):
    backend = get_backend(lib(np.zeros(1)))
    with backend.apply_settings():
        yield backend


@pytest.fixture(params=["trimmed", "padded"])
def tiling(request, backend, monkeypatch):
    """Run a test with the tiles of a CPU, and with the fixed shapes of JAX and accelerators."""
    if request.param == "padded":
        monkeypatch.setattr(backend, "is_jit_compiled", True)
    elif backend.is_jit_compiled or not backend.is_cpu:
        pytest.skip("This backend never trims the padding.")


def open_rows(lib, X, weights=None):
    rows = lib(X, X.dtype.name)
    weights = None if weights is None else lib(weights)
    return open_dataset(rows, build_source(rows, None), RuntimeOptions(), weights)


def make_candidate_sets(backend, rng, k, best_components):
    nearest_components = np.array([rng.permutation(k)[:16] for _ in range(k)])
    return create_candidate_sets(
        backend,
        backend.from_host(nearest_components),
        backend.from_host(best_components, backend.xp.int32),
        backend.full((1,), 0.0),
    )


def assert_valid_candidates(candidates):
    k = len(candidates)
    assert (candidates[:, 0] == np.arange(k)).all()
    assert 0 <= candidates.min() <= candidates.max() < k
    assert np.diff(np.sort(candidates, axis=1), axis=1).all()


def check_truncated_e_step(lib, rng, covariance_type, kernel, centers_tiles, d=4):
    n, k = 900, 40
    X, weights = make_overlapping(n, d, separation=0.5), rng.random(n)
    weights /= weights.mean()
    model = make_random_parameters(lib, covariance_type, X, rng, 1, k)
    best_components = rng.choice(k, n, p=rng.dirichlet([0.3] * k))
    with open_rows(lib, X, weights) as dataset:
        backend = dataset.backend
        candidate_sets = make_candidate_sets(backend, rng, k, best_components)
        config = KernelConfig(kernel, backend.accumulation_dtype, centers_tiles=centers_tiles)
        actual = run_truncated_e_step(dataset, model, config, None, candidate_sets)
    for old, new in zip(candidate_sets, actual.candidate_sets, strict=True):
        assert (type(old), old.shape, old.dtype) == (type(new), new.shape, new.dtype)
    assert_valid_candidates(lib.to_numpy(actual.candidate_sets.candidates))

    model = MixtureParameters(model.structure, *map(lib.to_numpy, model[1:]))
    log_joint = (
        model.compute_log_peak_densities(NUMPY)[0]
        - reference.compute_reference_squared_distances(NUMPY, model, X)[0].T / 2
    )
    candidate_mask = np.zeros((n, k), bool)
    row_candidates = lib.to_numpy(candidate_sets.candidates)[best_components]
    np.put_along_axis(candidate_mask, row_candidates, True, axis=1)
    log_joint[~candidate_mask] = -np.inf
    responsibilities = softmax(log_joint, axis=1) * weights[:, None]
    counts, means, scatter = (lib.to_numpy(array)[0] for array in actual.statistics[1:])
    assert_close(counts, responsibilities.sum(axis=0))
    assert_close(means, responsibilities.T @ X / counts[:, None])
    new_best_components = lib.to_numpy(actual.candidate_sets.best_components)
    assert_close(log_joint[range(n), new_best_components], log_joint.max(axis=1), 1e-3)
    offsets = X[:, None] - means
    expected_scatter = np.einsum("nk,nki,nkj->kij", responsibilities, offsets, offsets)
    if covariance_type == "spherical":
        assert_close(scatter.sum(axis=1), expected_scatter.trace(0, 1, 2))
    elif covariance_type == "diag":
        assert_close(scatter, expected_scatter.diagonal(0, 1, 2))
    elif covariance_type == "tied":
        assert_close(scatter[0], expected_scatter.sum(axis=0))
    else:
        assert_close(scatter, expected_scatter)
    expected_log_likelihood = np.logaddexp.reduce(log_joint, axis=1) @ weights
    assert_close(lib.to_numpy(actual.log_likelihood)[0], expected_log_likelihood)


@pytest.mark.parametrize(
    ("covariance_type", "kernel", "centers_tiles"),
    [
        (covariance_type, kernel, centers_tiles)
        for covariance_type, kernels in KERNELS.items()
        for kernel in kernels
        for centers_tiles in (False, True)
        if "Missing" not in kernel.__name__
        and not (centers_tiles and (kernel.is_centered or covariance_type == "tied"))
    ],
)
def test_run_truncated_e_step_matches_softmax_over_candidates(
    lib, rng, tiling, covariance_type, kernel, centers_tiles
):
    check_truncated_e_step(lib, rng, covariance_type, kernel, centers_tiles)


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
@pytest.mark.parametrize(("kernel", "d"), [(FullKernel, 5), (BlockedFullKernel, 17)])
def test_run_truncated_e_step_with_several_stacks(lib, rng, tiling, monkeypatch, kernel, d):
    monkeypatch.setattr(ArrayRows, "block_bytes", 2**14 * d)
    check_truncated_e_step(lib, rng, "full", kernel, True, d)


def test_run_truncated_e_step_factor_is_independent_of_tile_centers(lib, rng, tiling):
    n, k, d = 600, 40, 5
    X = make_overlapping(n, d, separation=0.5)
    covariances = np.concatenate([1 + rng.random((1, k, 1, d)), rng.normal(size=(1, k, 2, d))], 2)
    arrays = np.full((1, k), -np.log(k)), X[None, :k], covariances
    with open_rows(lib, X) as dataset:
        backend = dataset.backend
        model = MixtureParameters.from_covariances(backend, LOW_RANK, *map(lib, arrays))
        candidate_sets = make_candidate_sets(backend, rng, k, rng.integers(k, size=n))
        actual, expected = (
            run_truncated_e_step(dataset, model, config, None, candidate_sets)
            for config in (
                KernelConfig(WoodburyKernel, backend.accumulation_dtype, centers_tiles=True),
                KernelConfig(CenteredFactorKernel, backend.accumulation_dtype),
            )
        )
    assert_close(lib.to_numpy(actual.log_likelihood), lib.to_numpy(expected.log_likelihood))
    for pair in zip(actual.statistics[1:], expected.statistics[1:], strict=True):
        assert_close(*map(lib.to_numpy, pair))


@pytest.mark.all_backends
@pytest.mark.slow_on_jax
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 0), ("float64", 1e9)])
def test_run_truncated_e_step_keeps_float32_accurate_for_narrow_components(lib, rng, dtype, offset):
    k, d = 50, 3
    labels = np.arange(1000) % (k - 1)  # the last component has no rows
    means, variances = offset + 1000 * rng.normal(size=(k, d)), rng.uniform(0.005, 0.02, (k, d))
    X = (means[labels] + 0.1 * rng.normal(size=(labels.size, d))).astype(dtype)
    arrays = np.full((1, k), -np.log(k)), means[None], variances[None]
    with open_rows(lib, X) as dataset:
        backend = dataset.backend
        model = MixtureParameters.from_covariances(backend, DIAGONAL, *map(lib, arrays))
        config = KernelConfig(DiagonalKernel, backend.accumulation_dtype)
        candidate_sets = initialize_candidate_sets(dataset, model, config)
        config = KernelConfig(DiagonalKernel, backend.xp.float32, centers_tiles=True)
        actual = run_truncated_e_step(dataset, model, config, None, candidate_sets)
    assert (lib.to_numpy(candidate_sets.best_components) == labels).all()
    X = X.astype(float)
    log_densities = norm.logpdf(X, means[labels], variances[labels] ** 0.5).sum(axis=1) - np.log(k)
    assert_close(lib.to_numpy(actual.log_likelihood)[0] / len(X), log_densities.mean(), 1e-5)
    counts, _, scatter = (lib.to_numpy(array)[0] for array in actual.statistics[1:])
    expected_variances = [X[labels == j].var(axis=0) for j in range(k - 1)]
    assert_close(scatter[:-1] / counts[:-1, None] / expected_variances, np.ones((k - 1, d)), 1e-4)
    assert counts[-1] > 0
    assert lib.to_numpy(actual.candidate_sets.cancellation)[0] < 2 * d


def test_run_truncated_e_step_measures_cancellation_of_distant_candidate(rng):
    k, n = 20, 100
    means = 100.0 * np.arange(k)[None, :, None]
    model = MixtureParameters.from_covariances(
        NUMPY, DIAGONAL, np.zeros((1, k)), means, np.ones((1, k, 1))
    )
    candidate_sets = make_candidate_sets(NUMPY, rng, k, np.zeros(n, int))
    owner_mean = means[0, candidate_sets.candidates[0, 1], 0]  # its rows are all in group 0
    X = owner_mean + rng.normal(size=(n, 1))
    config = KernelConfig(DiagonalKernel, np.float64, centers_tiles=True)
    with open_dataset(X, build_source(X, None), RuntimeOptions(), None) as dataset:
        actual = run_truncated_e_step(dataset, model, config, None, candidate_sets)
    assert actual.candidate_sets.cancellation[0] == pytest.approx(owner_mean**2, rel=0.02)


@pytest.mark.only("torch")
def test_run_truncated_e_step_on_accelerator_makes_no_transfers(lib, rng):
    X = make_overlapping(900, 4)
    model = make_random_parameters(lib, "full", X, rng, 1, 40)
    with count_operations() as traffic, open_rows(lib, X, rng.random(900)) as dataset:
        config = KernelConfig(FullKernel, dataset.backend.xp.float32, centers_tiles=True)
        candidate_sets = make_candidate_sets(dataset.backend, rng, 40, rng.integers(40, size=900))
        counts = []
        for _ in range(3):  # the first pass uploads constant tables
            expectation = run_truncated_e_step(dataset, model, config, None, candidate_sets)
            candidate_sets = expectation.candidate_sets
            counts.append(traffic.counts())
    first, second = np.diff(counts, axis=0)
    assert (first == second).all()
    assert first[1] == first[2] == 0


@pytest.mark.only("jax")
@pytest.mark.slow
def test_run_truncated_e_step_inside_compiled_loop(lib, rng):
    import jax

    X = make_overlapping(300, 3)
    model = make_random_parameters(lib, "diag", X, rng, 1, 40)
    with open_rows(lib, X) as dataset:
        config = KernelConfig(DiagonalKernel, dataset.backend.xp.float64, centers_tiles=True)
        start = make_candidate_sets(dataset.backend, rng, 40, rng.integers(40, size=300))

        def run_pass(_, candidate_sets):
            return run_truncated_e_step(dataset, model, config, None, candidate_sets).candidate_sets

        expected = run_pass(1, run_pass(0, start))
        actual = dataset.backend.jit_compile(partial(jax.lax.fori_loop, 0, 2, run_pass))(start)
    for pair in zip(actual, expected, strict=True):
        assert_close(*map(np.asarray, pair))


@pytest.mark.parametrize("seed", range(20))
def test_split_into_stacks_contains_each_row_once(lib, backend, tiling, seed):
    rng = np.random.default_rng(seed)
    k, m = rng.integers(1, [60, 400]).tolist()
    groups = rng.choice(k, m, p=rng.dirichlet([10.0 ** rng.integers(-2, 2)] * k))
    limits = StackLimits(*rng.integers([8, 3], [300, 40]).tolist())
    valid_rows = []
    for stack in split_into_stacks(backend, backend.from_host(groups), (k, 12), limits):
        tile_groups, rows, is_valid = map(lib.to_numpy, stack)
        assert rows.size <= limits.max_rows
        assert len(rows) <= limits.max_tiles
        assert (groups[rows] == tile_groups[:, None]).all()
        valid_rows += rows[is_valid].tolist()
    assert sorted(valid_rows) == list(range(m))


def test_update_candidate_sets_ranks_neighbors_in_both_directions(lib, backend, rng):
    k = 60
    candidate_sets = make_candidate_sets(backend, rng, k, np.zeros(1, int))
    overlap, matrix = rng.random((k, 16)), np.zeros((k, k))
    np.put_along_axis(matrix, lib.to_numpy(candidate_sets.candidates), overlap, axis=1)
    matrix = np.maximum(matrix, matrix.T) + np.eye(k)
    updated = update_candidate_sets(backend, candidate_sets, lib(overlap))
    assert (lib.to_numpy(updated.candidates)[:, :12] == np.argsort(-matrix)[:, :12]).all()


@pytest.mark.parametrize(
    ("k", "n_overlapping", "expected"), [(60, 1, 12), (60, 10, 16), (60, 16, 24), (40, 16, 16)]
)
def test_resize_candidate_sets_covers_overlap(lib, backend, rng, k, n_overlapping, expected):
    candidate_sets = make_candidate_sets(backend, rng, k, np.zeros(1, int))
    overlap = np.tile(np.where(np.arange(16) < n_overlapping, 1, 1e-9), (k, 1))
    candidate_sets = update_candidate_sets(backend, candidate_sets, lib(overlap))
    candidates = lib.to_numpy(resize_candidate_sets(backend, candidate_sets).candidates)
    assert candidates.shape == (k, expected)
    assert (candidates[:, :8] == lib.to_numpy(candidate_sets.candidates)[:, :8]).all()
    assert_valid_candidates(candidates)


@pytest.mark.all_backends
@pytest.mark.parametrize("row_shape", [(), (3, 2), (600,)])
def test_add_at_with_repeated_indices(lib, backend, rng, row_shape):
    array, values = rng.random((4, *row_shape)), rng.random((9, *row_shape))
    indices = rng.integers(4, size=9)
    expected = [array[i] + values[indices == i].sum(axis=0) for i in range(4)]
    actual = backend.add_at_(backend.copy(lib(array)), backend.from_host(indices), lib(values))
    assert_close(lib.to_numpy(actual), np.array(expected))


@only_fast_backends
@pytest.mark.slow
def test_fit_float32_patches_keeps_truncated_passes_in_float32(lib, rng, monkeypatch):
    X = sample_image_patches(rng, 6000).astype("float32")
    calls = record_calls(monkeypatch, step, "run_truncated_e_step")
    model = GaussianMixture(64, covariance_type="diag", random_state=0).fit(lib(X, "float32"))
    configs = [config for dataset, _, config, *_ in calls if dataset.n_rows[0] == len(X)]
    assert np.mean([c.centers_tiles and "float32" in str(c.dtype) for c in configs]) > 0.9
    expected = compute_log_density(X.astype(float), *get_parameters(model, lib.to_numpy)).mean()
    assert_close(model.lower_bound_, expected, 1e-4)


@pytest.mark.parametrize(
    "max_iter",
    [
        1,
        pytest.param(2, marks=pytest.mark.slow),
        pytest.param(5, marks=pytest.mark.slow),
        pytest.param(1000, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_fit_lower_bound_comes_from_full_e_step(rng, monkeypatch, max_iter):
    X = sample_image_patches(rng, 4000)
    e_step_calls = record_calls(monkeypatch, safeguards, "run_e_step")
    model = GaussianMixture(64, covariance_type="diag", max_iter=max_iter, random_state=0).fit(X)
    assert any(problem.candidate_sets for problem, *_ in e_step_calls)
    assert_close(model.lower_bound_, compute_log_density(X, *get_parameters(model)).mean())
    assert model.n_iter_ == len(model.lower_bounds_) <= max_iter
    assert model.converged_ or max_iter < 1000


def test_fit_with_numeric_tol_disables_truncation(rng, monkeypatch):
    truncated_calls = record_calls(monkeypatch, step, "run_truncated_e_step")
    GaussianMixture(64, covariance_type="diag", tol=0.1, n_init=1).fit(
        sample_image_patches(rng, 2000)
    )
    assert not truncated_calls


# Split-and-merge search


@only_fast_backends
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize(("k", "d"), [(30, 6), (150, 12)])
def test_fit_recovers_many_separated_clusters(lib, rng, covariance_type, k, d):
    X, labels = make_separated_clusters(rng, k, d)
    model = GaussianMixture(k, covariance_type=covariance_type, random_state=0).fit(lib(X))
    assert adjusted_rand_score(labels, lib.to_numpy(model.predict(lib(X)))) == 1


@pytest.mark.only("strict", "jax")
@pytest.mark.slow_on_jax
def test_fit_recovers_many_clusters_on_strict_and_jax(lib, rng):
    X, labels = make_separated_clusters(rng, 50, 6, 10)
    model = GaussianMixture(50, covariance_type="spherical", random_state=0).fit(lib(X))
    assert adjusted_rand_score(labels, lib.to_numpy(model.predict(lib(X)))) == 1


@pytest.mark.parametrize(
    "init_params", ["k-means++", pytest.param("random", marks=pytest.mark.slow)]
)
def test_fit_predict_recovers_from_poor_initialization(rng, init_params):
    X, labels = make_separated_clusters(rng, 100, 10)
    model = GaussianMixture(100, covariance_type="diag", init_params=init_params, random_state=0)
    assert adjusted_rand_score(labels, model.fit_predict(X)) == 1


@pytest.mark.parametrize(
    "case",
    [
        "binary",
        pytest.param("fill_value", marks=pytest.mark.slow),
        "constant",
        pytest.param("missing", marks=pytest.mark.slow),
        "weights",
        "float32",
    ],
)
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_fit_recovers_many_clusters_with_irregular_data(rng, covariance_type, case):
    X, labels = make_separated_clusters(rng, 60, 6, 60)
    weights = rng.random(len(X)) if case == "weights" else None
    if case in ("binary", "constant"):
        X = np.c_[X, rng.integers(1 + (case == "binary"), size=len(X))]
    X[labels == 0] = 1e37 if case == "fill_value" else X[labels == 0]
    X[::7, 0] = np.nan if case == "missing" else X[::7, 0]
    X = X.astype("f4" if case == "float32" else "f8")
    model = GaussianMixture(
        60, covariance_type=covariance_type, missing="marginalize", random_state=0
    )
    assert adjusted_rand_score(labels, model.fit(X, sample_weight=weights).predict(X)) > 0.995


@pytest.mark.parametrize("covariance_type", ["diag", "spherical"])
@pytest.mark.slow
def test_score_exceeds_sklearn_on_image_patches(rng, covariance_type):
    X, X_test = np.split(sample_image_patches(rng, 9000), [6000])
    score, sklearn_score = (
        estimator(64, covariance_type=covariance_type, random_state=0).fit(X).score(X_test)
        for estimator in (GaussianMixture, mixture.GaussianMixture)
    )
    assert score > sklearn_score + 0.2


@pytest.mark.slow
def test_fit_is_independent_of_threads_chunks_and_batching(rng, tmp_path):
    X = sample_image_patches(rng, 3000)
    np.save(tmp_path / "rows.npy", X)
    model = GaussianMixture(50, covariance_type="diag", random_state=0, n_jobs=1)
    expected = model.fit(X).means_
    assert_close(fit_many(model, [X[::-1], X, X + 1])[1].means_, expected, 1e-6)
    model.set_params(n_jobs=3)
    for rows in (X, np.load(tmp_path / "rows.npy", "r"), da.from_array(X, (700, 5))):
        assert_close(model.fit(rows).means_, expected, 1e-6)


@pytest.mark.parametrize("covariance_type", [*COVARIANCE_TYPES, "EVE", "VEV", "EEI"])
@pytest.mark.parametrize("n_distinct", [3, pytest.param(50, marks=pytest.mark.slow), 70])
def test_fit_with_few_distinct_rows(rng, covariance_type, n_distinct):
    X = rng.normal(size=(n_distinct, 2))[np.arange(70) % n_distinct]
    model = GaussianMixture(64, covariance_type=covariance_type, random_state=0).fit(X)
    assert_close(model.weights_.sum(), 1)
    assert np.isfinite(model.score_samples(X)).all()


@pytest.mark.parametrize("k", [100, pytest.param(200, marks=pytest.mark.slow)])
def test_fit_splits_components_with_one_or_two_rows(rng, k):
    X = (rng.exponential(size=(400, 9)) * rng.integers(2, size=(400, 9)) * 100).round(1)
    for seed in range(3):
        assert np.isfinite(GaussianMixture(k, random_state=seed).fit(X).score(X))
