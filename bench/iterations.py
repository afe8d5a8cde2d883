"""Time per EM iteration from fixed initial parameters, compared with scikit-learn and peers."""

import itertools

from sklearn.mixture import GaussianMixture as Baseline

from gmm_xp import GaussianMixture

from . import data, peers, real_data
from .timing import (
    GPU_LIBRARIES,
    compute_geometric_mean,
    convert_array,
    measure_bandwidth,
    measure_matmul_flops,
    measure_seconds,
)

ITERATIONS = 8
ITERATIONS_BY_NAME = {"sentence embeddings": 6}


def count_min_flops(shape):
    """Return the FLOPs of one E-step and M-step as matrix products that exploit symmetry."""
    covariance_type, n, d, k = shape
    return (
        4 * n * k * {"full": (d + 1) * (d + 2) / 2, "diag": 2 * d + 1}.get(covariance_type, d + 1)
    )


def measure_case(name, X, shape, start, options):
    dtype = str(X.dtype)
    n_iterations = ITERATIONS_BY_NAME.get(name, ITERATIONS)
    settings = {**start, "tol": 0, "max_iter": n_iterations}
    is_gpu = options.libraries[0] in GPU_LIBRARIES
    row = {"shape": f"{name} {shape}".strip(), "dtype": dtype}
    bounds = {}
    if not is_gpu:
        baseline = Baseline(**settings)
        try:
            row["sklearn"] = 1e3 * measure_seconds(lambda: baseline.fit(X)) / n_iterations
        except ValueError:  # in float32, rounding can make a low-variance component singular
            row["sklearn"] = "fails"
        # Its iterates can also differ by rounding, or because its reg_covar is additive.
        if not name or (dtype == "float64" and shape.covariance_type in ("full", "tied")):
            bounds["sklearn"] = float(baseline.lower_bound_)
    for peer in peers.PEERS if options.peers else ():
        peer_time = peers.time_iteration(peer, X, start, is_gpu)
        row[peer] = 1e3 * peer_time if isinstance(peer_time, float) else peer_time
    peer_times = [value for value in row.values() if isinstance(value, float)]
    for library in options.libraries:
        X_device = convert_array(X, library)
        model = GaussianMixture(**settings)
        row[library] = (
            1e3 * measure_seconds(lambda m=model, x=X_device: m.fit(x), library) / n_iterations
        )
        # The default is timed, but only scikit-learn's own reg_covar gives the same likelihood.
        matched_model = GaussianMixture(**settings | {"reg_covar": Baseline().reg_covar})
        bounds[library] = float(matched_model.fit(X_device).lower_bound_)
    tolerance = (1e-6 if dtype == "float64" else 1e-3) * max(map(abs, bounds.values()))
    if max(bounds.values()) - min(bounds.values()) > tolerance:
        raise AssertionError(f"The likelihoods disagree on {shape} {dtype}: {bounds}")
    for library in options.libraries[:2]:
        if isinstance(row.get("sklearn"), float):
            row[f"{library} x sklearn"] = row["sklearn"] / row[library]
        if options.peers and peer_times:
            row[f"{library} x best peer"] = min(peer_times) / row[library]
        per_second = 1e3 / row[library]
        utilization = count_min_flops(shape) * per_second / measure_matmul_flops(library, dtype)
        row[f"{library} % matmul"] = round(100 * utilization)
        if is_gpu:
            row[f"{library} % bandwidth"] = round(
                100 * X.nbytes * per_second / measure_bandwidth(library)
            )
    return row


def _generate_synthetic_cases(shapes, options):
    for shape, dtype in itertools.product(shapes, options.dtypes):
        X = data.make_clusters(*shape[1:], dtype)
        yield "", X, shape, data.make_initial_parameters(X, shape)


def fit_initial_settings(X, shape):
    """Return settings that continue from three standard EM iterations."""
    settings = {
        "n_components": shape.k,
        "covariance_type": shape.covariance_type,
        "reg_covar": 1e-6,
    }
    model = GaussianMixture(**settings, n_init=1, tol=0, max_iter=3, random_state=0).fit(X)
    return settings | {
        f"{parameter}_init": getattr(model, f"{parameter}_")
        for parameter in ("weights", "means", "precisions")
    }


def _generate_real_cases(options):
    for name, X, shape in real_data.generate_iteration_cases():
        start = fit_initial_settings(X, shape)
        for dtype in options.dtypes:
            yield name, X.astype(dtype), shape, start


def _generate_rows(cases, options):
    rows = []
    for case in cases:
        rows.append(measure_case(*case, options))
        yield rows[-1]
    ratios = dict.fromkeys(key for row in rows for key in row if " x " in key)
    for name, summary in (("geometric mean", compute_geometric_mean), ("minimum", min)):
        yield {"shape": name} | {k: summary(r[k] for r in rows if k in r) for k in ratios}


def benchmark_real_data(options):
    """Milliseconds per iteration on real data"""
    return _generate_rows(_generate_real_cases(options), options)


def benchmark_reference_shapes(options):
    """Milliseconds per iteration on the reference shapes"""
    is_gpu = options.libraries[0] in GPU_LIBRARIES
    return _generate_rows(
        _generate_synthetic_cases(data.GPU_SHAPES if is_gpu else data.REFERENCE_SHAPES, options),
        options,
    )


def benchmark_other_shapes(options):
    """Milliseconds per iteration on extreme shapes, and on shapes drawn from a seed"""
    return _generate_rows(
        _generate_synthetic_cases(data.EXTREME_SHAPES + data.draw_shapes(options.seed, 5), options),
        options,
    )
