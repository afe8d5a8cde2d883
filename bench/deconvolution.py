"""`measurement_cov`, compared with astroML's XDGMM and pyGMMis if they are installed."""

import itertools
from functools import partial

import numpy as np

from gmm_xp import GaussianMixture

from .timing import convert_array, is_installed, measure_seconds

N, D, K = 100_000, 5, 16
TRUE_STD = 0.5
ASTROML_ROWS = 10_000
"""astroML loops over rows in Python, so it is timed on this many rows and extrapolated."""


def make_observations(n, d, k, error_format, seed=0):
    """Return X, measurement_cov as "matrices" or "variances", and the true means."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(k, d)) * 3
    roots = np.exp(rng.uniform(np.log(0.1), np.log(3), (n, d, 1))) * np.eye(d)
    if error_format == "matrices":
        roots = roots @ (np.eye(d) + rng.normal(size=(n, d, d)) / 3)
    X = rng.normal(means[rng.integers(k, size=n)], TRUE_STD)
    X += (roots @ rng.normal(size=(n, d, 1)))[..., 0]
    measurement_cov = roots @ roots.mT
    return (
        X,
        measurement_cov if error_format == "matrices" else measurement_cov.diagonal(0, 1, 2).copy(),
        means,
    )


def _convert_to_matrices(measurement_cov):
    """Convert variances to matrices, the only format that the peers accept."""
    return (
        measurement_cov
        if measurement_cov.ndim == 3
        else measurement_cov[..., None] * np.eye(measurement_cov.shape[1])
    )


def _make_initial_parameters(means):
    k, d = means.shape
    return np.full(k, 1 / k), means.copy(), np.tile(np.eye(d), (k, 1, 1))


def _fit_gmm_xp(X, measurement_cov, means, covariance_type, iterations):
    weights, means, precisions = _make_initial_parameters(means)
    precisions = precisions if covariance_type == "full" else np.ones(means.shape)
    start = {"weights_init": weights, "means_init": means, "precisions_init": precisions}
    settings = {
        "covariance_type": covariance_type,
        "tol": 0,
        "reg_covar": 0,
        "max_iter": iterations,
    }
    return (
        GaussianMixture(len(means), **start, **settings)
        .fit(X, measurement_cov=measurement_cov)
        .means_
    )


def _fit_astroml(X, measurement_cov, k, means=None):
    """Run one EM step from `means`, without scoring, or a default fit if `means` is None."""
    from astroML.density_estimation import XDGMM

    model = XDGMM(k, random_state=0)
    if means is None:
        model.fit(X, measurement_cov)
    else:
        model.alpha, model.mu, model.V = _make_initial_parameters(means)
        model._EMstep(X, measurement_cov)
    return model.alpha, model.mu, model.V


def _fit_pygmmis(X, measurement_cov, k, means=None, iterations=None):
    """Run `iterations` EM steps from `means`, or a default fit if `means` is None."""
    import pygmmis

    model, settings = pygmmis.GMM(k, X.shape[1]), {"rng": np.random.RandomState(0)}
    if means is not None:
        model.amp[:], model.mean[:], model.covar[:] = _make_initial_parameters(means)
        settings |= {"init_method": "none", "miniter": iterations, "maxiter": iterations}
    pygmmis.fit(model, X, measurement_cov, **settings)
    return model.amp, model.mean, model.covar


def _measure_iteration_ms(run, extra_iterations, library="numpy"):
    """Return milliseconds per iteration, excluding the fixed cost of a fit."""
    short_time, long_time = (
        measure_seconds(partial(run, count), library) for count in (1, 1 + extra_iterations)
    )
    return 1e3 * (long_time - short_time) / extra_iterations


def benchmark_iterations(options):
    """Milliseconds per iteration with measurement errors, for 100,000 × 5 and 16 components"""
    for error_format, covariance_type in (
        ("matrices", "full"),
        ("variances", "full"),
        ("variances", "diag"),
    ):
        X, measurement_cov, means = make_observations(N, D, K, error_format)
        row, peers = {"errors": error_format, "covariances": covariance_type}, {}
        if options.peers and covariance_type == "full" and is_installed("astroML"):
            subset = X[:ASTROML_ROWS], _convert_to_matrices(measurement_cov[:ASTROML_ROWS])
            peers["astroML"] = (
                1e3 * measure_seconds(partial(_fit_astroml, *subset, K, means)) * N / ASTROML_ROWS
            )
        if options.peers and covariance_type == "full" and is_installed("pygmmis"):
            peers["pyGMMis"] = _measure_iteration_ms(
                partial(_fit_pygmmis, X, _convert_to_matrices(measurement_cov), K, means), 2
            )
        for library in options.libraries:
            run = partial(
                _fit_gmm_xp,
                convert_array(X, library),
                convert_array(measurement_cov, library),
                means,
                covariance_type,
            )
            row[library] = _measure_iteration_ms(run, 6, library)
        ratios = itertools.product(options.libraries, peers)
        yield (
            row
            | peers
            | {f"{library} x {peer}": peers[peer] / row[library] for library, peer in ratios}
        )


def _fit_default(X, measurement_cov, k):
    model = GaussianMixture(k, random_state=0).fit(X, measurement_cov=measurement_cov)
    return model.weights_, model.means_, model.covariances_


def _evaluate_fit(fit, X_test, measurement_cov):
    """Return the fit time, the held-out score and the components' RMS standard deviation."""
    results, model = [], GaussianMixture()
    row = {"seconds": measure_seconds(lambda: results.append(fit()))}
    model.weights_, model.means_, model.covariances_ = (
        np.array(parameter) for parameter in results[-1]
    )
    variances = model.covariances_.diagonal(0, 1, 2).mean(axis=1)
    row["held out"] = f"{model.score(X_test, measurement_cov=measurement_cov):.3f}"
    return row | {"std": float(np.sqrt(model.weights_ @ variances))}


def benchmark_default_fits(options):
    """Default fits with correlated measurement errors; the true standard deviation is 0.5"""
    for n, d, k in ((2000, 2, 3), (5000, 5, 8), (N, D, K)):
        X, measurement_cov, _ = make_observations(n + 10_000, d, k, "matrices", options.seed)
        fits = {"gmm_xp": _fit_default}
        run_peers = options.peers and n < N  # there they would take up to an hour
        if run_peers and is_installed("astroML"):
            fits["astroML"] = _fit_astroml
        if run_peers and is_installed("pygmmis"):
            fits["pyGMMis"] = _fit_pygmmis
        for name, fit in fits.items():
            metrics = _evaluate_fit(
                partial(fit, X[:n], measurement_cov[:n], k), X[n:], measurement_cov[n:]
            )
            yield {"data": f"{n:,} × {d}, k={k}", "package": name} | metrics
