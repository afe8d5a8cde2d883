"""A seeded sweep over data with well-separated clusters. Each seed defines one case.

    python -m tests.sweep --cases 3000 --first 0 --backends numpy,torch [--options] [--factors]

A fit must have valid parameters, match SciPy's log-densities, follow the MAP adaptation formula,
and recover the clusters whenever scikit-learn's default fit does.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import logsumexp
from scipy.stats import Covariance, multivariate_normal, ortho_group
from sklearn import mixture
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.cluster import contingency_matrix

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch, fit_many

from .libraries import Library
from .support import COVARIANCE_TYPES, FITTED_ATTRIBUTES, get_parameters

RAND_INDEX_THRESHOLD = 0.98  # a higher adjusted Rand index counts as recovery
N_EXTRA_COMPONENTS = 2  # beyond the true count, for estimators that select n_components

ESTIMATORS = (
    *("default", "n_init=10", "shrink", "bayesian", "bayesian overcomplete", "search"),
    *("fit_many", "shuffled stream", "sorted stream"),
)
OPTIONS = ("noise", "fixed", "labels")
# The scikit-learn covariance_type nearest to each mclust code.
NEAREST_SKLEARN_TYPE = {
    **dict.fromkeys(["EII", "VII"], "spherical"),
    **dict.fromkeys(["EEI", "VEI", "EVI"], "diag"),
    **dict.fromkeys(["VEE", "EVE", "VVE", "EEV", "VEV", "EVV"], "full"),
}
FAMILIES = (*COVARIANCE_TYPES, *NEAREST_SKLEARN_TYPE)

# Each cluster shape, with the covariance types that model such a cluster with one component.
SHAPES = {
    "equal spheres": FAMILIES,
    "unequal spheres": ("full", "diag", "spherical", "VII", "VEI", "VEE", "VVE", "VEV"),
    "equal ellipsoids": ("full", "tied", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV"),
    "unequal ellipsoids": ("full", "VEV"),
}
PERTURBATIONS = {
    "none": FAMILIES,
    "large offset": FAMILIES,
    **dict.fromkeys(["constant", "roundoff", "mixed units"], ("full", "tied", "diag")),
    **dict.fromkeys(["sum column", "duplicate"], ("full", "tied")),
    **dict.fromkeys(["one-hot set", "binary", "zero-inflated", "rounded"], ()),
    "constant in a cluster": ("full", "diag"),
    **dict.fromkeys(["fill -9999", "fill 1e37", "outlier"], ("full", "diag", "spherical")),
}
# Rows with these values form a separate cluster.
OUTLIER_VALUES = {"fill -9999": -9999.0, "fill 1e37": 1e37, "outlier": 1e3}


@dataclass(frozen=True)
class Case:
    seed: int
    estimator: str
    covariance_type: str
    weights: str
    missing: bool
    dtype: str
    perturbation: str
    shape: str
    sizes: tuple[int, ...]
    d: int
    option: str = "none"

    @property
    def k(self):
        return len(self.sizes) + (self.perturbation in OUTLIER_VALUES)

    @property
    def n_components(self):
        """The values of n_components to fit."""
        if self.estimator == "search":
            return list(range(1, self.k + N_EXTRA_COMPONENTS + 1))
        return [
            self.k + N_EXTRA_COMPONENTS if self.estimator == "bayesian overcomplete" else self.k
        ]

    @property
    def may_split(self):
        """Whether the fit selects n_components and may validly split a cluster."""
        is_well_specified = (
            self.covariance_type in SHAPES[self.shape]
            and self.covariance_type in PERTURBATIONS[self.perturbation]
        )
        has_repeated_rows = self.weights == "counts"  # each row is then a small point mass
        if (
            self.option == "noise" and self.perturbation in OUTLIER_VALUES
        ):  # the outlier component may be redundant
            return True
        return self.estimator in ("search", "bayesian overcomplete") and (
            has_repeated_rows or not is_well_specified
        )


def draw_case(seed):
    """Return the case for `seed`."""
    rng = np.random.default_rng([seed, 0])

    def draw_choice(options):
        return list(options)[rng.integers(len(options))]

    def draw_log_uniform(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    estimator = draw_choice(ESTIMATORS)
    is_bayesian = estimator.startswith("bayesian")
    # For the smallest cluster, which has 6 to 600 rows.
    rows_per_feature = draw_log_uniform(0.3, 100)
    d = int(
        np.ceil(draw_log_uniform(max(0.5, 6 / rows_per_feature), min(60, 600 / rows_per_feature)))
    )
    multiples = [1, *rng.uniform(1, draw_choice([1, 4]), draw_choice([1, 2, 3]))]
    # Large cases have enough rows for the initialization to use a subsample.
    is_large = seed % 50 == 49 and d <= 12
    if is_large:
        multiples = [m * draw_log_uniform(1, 30_000 / (rows_per_feature * d)) for m in multiples]
    return Case(
        seed=seed,
        estimator=estimator,
        covariance_type=draw_choice(
            ["full", *COVARIANCE_TYPES]
            if is_bayesian
            else ["full", *COVARIANCE_TYPES, draw_choice(NEAREST_SKLEARN_TYPE)]
        ),
        weights="none"
        if estimator == "fit_many"
        else draw_choice(["none", "none", "counts", "normalized"]),
        missing=not is_bayesian and draw_choice([False, False, True]),
        dtype=draw_choice(["float64", "float32"]),
        perturbation=draw_choice(["none", *PERTURBATIONS]),
        # With a misspecified covariance type, splitting a large cluster can gain more likelihood
        # than fitting one that is 50 times smaller.
        shape="equal spheres" if is_large else draw_choice(SHAPES),
        sizes=tuple(round(rows_per_feature * d * multiple) for multiple in multiples),
        d=d,
    )


def add_option(case):
    """Return `case` with one of `OPTIONS`, if its estimator supports them."""
    if case.estimator in ("default", "n_init=10", "shrink"):
        return replace(case, option=OPTIONS[case.seed % len(OPTIONS)])
    return case


def add_factors(case):
    """Return `case` with covariance_type="factor" and an estimator that supports it."""
    is_supported = case.estimator in ("default", "n_init=10", "shrink", "search", "fit_many")
    return replace(
        case, covariance_type="factor", estimator=case.estimator if is_supported else "default"
    )


# Data generation


@dataclass(frozen=True)
class CaseData:
    X_complete: np.ndarray
    X: np.ndarray  # X_complete with NaN for missing values
    weights: np.ndarray | None
    labels: np.ndarray
    is_identifiable: np.ndarray  # rows whose observed values determine their cluster


def make_clusters(case, rng):
    """Return X, labels and centers at least 10 apart. Standard deviations are at most 1."""
    k, d = len(case.sizes), case.d
    centers = rng.normal(size=(k, d))
    while pdist(centers).max() > 10 * pdist(centers).min():
        centers = rng.normal(size=(k, d))
    centers *= rng.uniform(10, 16) / pdist(centers).min()
    labels = rng.permutation(np.repeat(np.arange(k), case.sizes))
    X = rng.normal(size=(len(labels), d))
    is_ellipsoidal = case.shape.endswith("ellipsoids") and d > 1
    if is_ellipsoidal:
        X *= np.geomspace(1, 0.2, d)
    for j in range(k):
        if j == 0 or case.shape.startswith("unequal"):
            axes = ortho_group.rvs(d, random_state=rng) if is_ellipsoidal else np.eye(d)
            width = rng.uniform(0.3, 1) if j else 1
        X[labels == j] = centers[j] + width * X[labels == j] @ axes
    return X, labels, centers


def make_extra_columns(perturbation, X, rng):
    n = len(X)
    return {
        "constant": np.full(n, 3.7),
        "roundoff": rng.choice([1e-17, 1e-33]) * rng.normal(size=n),
        "sum column": X.sum(axis=1),
        "duplicate": X[:, 0],
        "one-hot set": np.eye(3)[rng.integers(3, size=n)],
        "binary": rng.integers(2, size=n),
        "zero-inflated": rng.exponential(size=n) * (rng.random(n) < 0.25),
    }.get(perturbation, np.empty((n, 0)))


def make_table(case):
    rng = np.random.default_rng([case.seed, 1])
    X, labels, centers = make_clusters(case, rng)
    X = np.c_[X, make_extra_columns(case.perturbation, X, rng)]
    missing_fraction = 0.1 * case.missing
    if case.perturbation == "rounded":
        X = X.round()
    elif case.perturbation == "constant in a cluster":
        X[labels == 0, 0] = centers[0, 0]
    elif case.perturbation == "large offset":
        X += 1e4 if case.dtype == "float32" else 1e9
    elif case.perturbation == "mixed units":
        units = 10 ** rng.uniform(-3, 3, case.d)
        X *= units
        # Scale-dependent covariance types separate clusters only in the largest-scale columns.
        missing_fraction *= units < units.max() / 10
    elif case.perturbation in OUTLIER_VALUES:
        count = 1 if case.perturbation == "outlier" else max(3, len(X) // 20)
        indices = rng.integers(len(X), size=count)
        X = np.insert(X, indices, OUTLIER_VALUES[case.perturbation], axis=0)
        labels = np.insert(labels, indices, len(centers))
        centers = np.r_[centers, np.full((1, case.d), OUTLIER_VALUES[case.perturbation])]
    X = X.astype(case.dtype)

    observed_mask = rng.random(X.shape) >= missing_fraction
    # The outlier cluster may have only 3 entries. Keep it from being entirely missing.
    if not observed_mask[labels == case.k - 1].any():
        observed_mask[labels == case.k - 1] = True
    # The distance from each row's center to every center, over the row's observed columns.
    distances = np.linalg.norm(
        (centers[labels, None] - centers) * observed_mask[:, None, : case.d], axis=2
    )
    is_identifiable = np.sort(distances, axis=1)[:, 1] > 8
    counts = rng.integers(1, 5, len(X))
    weights = {"none": None, "counts": counts, "normalized": counts / counts.sum()}[case.weights]
    return CaseData(X, np.where(observed_mask, X, np.nan), weights, labels, is_identifiable)


# Fitting


def compute_true_weights(data):
    totals = np.bincount(data.labels, data.weights)
    return totals / totals.sum()


def fit_case(case, data, lib):
    def get_fit_arguments(index):
        weights = None if data.weights is None else lib(data.weights[index])
        return {"X": lib(data.X[index]), "sample_weight": weights}

    order = np.arange(len(data.X))
    settings = {"random_state": case.seed} | ({"missing": "marginalize"} if case.missing else {})
    if case.estimator == "search":
        model = GaussianMixtureSearch(
            case.n_components, covariance_types=[case.covariance_type], **settings
        )
        return model.fit(**get_fit_arguments(order)).best_estimator_
    (k,) = case.n_components
    settings["covariance_type"] = case.covariance_type
    if case.estimator.startswith("bayesian"):
        return BayesianGaussianMixture(k, **settings).fit(**get_fit_arguments(order))
    estimator_settings = {"n_init=10": {"n_init": 10}, "shrink": {"reg_covar": "shrink"}}
    option_settings = {
        "noise": {"noise": True},
        "fixed": {"fixed": {"weights": True}, "weights_init": compute_true_weights(data)},
    }
    settings |= estimator_settings.get(case.estimator, {}) | option_settings.get(case.option, {})
    model = GaussianMixture(k, **settings)
    if case.option == "labels":
        return model.fit(
            **get_fit_arguments(order), labels=lib(np.where(order % 5, -1, data.labels))
        )
    if case.estimator == "fit_many":
        # Batched with a shorter dataset.
        return fit_many(model, [lib(data.X[:0:-1]), lib(data.X)])[1]
    if not case.estimator.endswith("stream"):
        return model.fit(**get_fit_arguments(order))
    if case.estimator == "sorted stream":
        order = np.argsort(data.labels, kind="stable")
    for batch in np.array_split(order, min(10, len(order) // 6)):
        model.partial_fit(**get_fit_arguments(batch))
    return model


def is_solved_by_sklearn(case, data):
    """Test whether scikit-learn recovers the clusters from complete, unweighted float64 rows."""
    X = data.X_complete.astype(float)
    X[X > 1e30] = -9999  # otherwise its k-means loses the other values to rounding
    estimator = mixture.GaussianMixture
    if case.estimator.startswith("bayesian"):
        estimator = mixture.BayesianGaussianMixture
    settings = {
        "covariance_type": (NEAREST_SKLEARN_TYPE | {"factor": "diag"}).get(
            case.covariance_type, case.covariance_type
        ),
        "n_init": 10 if case.estimator == "n_init=10" else 1,
        "random_state": case.seed,
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            models = [estimator(n_components=k, **settings).fit(X) for k in case.n_components]
            best = min(models, key=lambda m: m.bic(X)) if len(models) > 1 else models[0]
            return adjusted_rand_score(data.labels, best.predict(X)) > RAND_INDEX_THRESHOLD
    except ValueError:  # a singular covariance
        return False


# Checks. Each message has the form "reason" or "reason: details".


def check_parameters(case, model, lib):
    for name in FITTED_ATTRIBUTES:
        value = lib.to_numpy(getattr(model, name))
        assert value.dtype == case.dtype, f"wrong dtype: {name} is {value.dtype}"
        assert np.isfinite(value).all(), f"parameters not finite: {name}"
    weights, _, covariances = get_parameters(model, lib.to_numpy)
    weights = np.r_[weights, getattr(model, "noise_weight_", 0)]
    assert weights.min() >= 0, f"wrong weights: {weights}"
    assert abs(weights.sum() - 1) < 100 * np.finfo(case.dtype).eps, f"wrong weights: {weights}"
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    assert variances.min() > 0, f"not positive definite: a variance is {variances.min()}"
    scales = np.sqrt(variances)
    min_eigenvalue = np.linalg.eigvalsh(covariances / scales[:, None] / scales[:, :, None]).min()
    assert min_eigenvalue > 0, (
        f"not positive definite: correlations have the eigenvalue {min_eigenvalue:.2g}"
    )


def compute_log_density_bounds(x, mean, covariance, dtype):
    """Return SciPy's log-density minus and plus a bound on the rounding error in `dtype`."""
    if len(x) == 0:
        return np.array([-1e-5, 1e-5])
    scales = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(scales, scales)
    cholesky = Covariance.from_cholesky(np.linalg.cholesky(correlation))
    z = (x - mean) / scales
    exact = multivariate_normal.logpdf(z, cov=cholesky) - np.log(scales).sum()

    rounding = 4 * float(np.finfo(dtype).eps)
    min_eigenvalue, max_eigenvalue = np.linalg.eigvalsh(correlation)[[0, -1]]
    distance = np.linalg.norm(cholesky.whiten(z))
    relative_error = {"float32": 2e-4, "float64": 1e-9}[dtype] + rounding * max_eigenvalue / abs(
        min_eigenvalue
    )
    mean_error = rounding * np.linalg.norm(mean / scales) / np.sqrt(abs(min_eigenvalue))
    error = relative_error * (len(x) + distance**2) + mean_error * (distance + mean_error)
    return np.array([exact - error, exact + error])


def check_scores(case, data, model, lib):
    score = model.mixture_.logpdf if case.estimator.startswith("bayesian") else model.score_samples
    scores = lib.to_numpy(score(lib(data.X)))
    assert scores.dtype == case.dtype, f"wrong dtype: the scores are {scores.dtype}"
    assert np.isfinite(scores).all(), "scores not finite"
    weights, means, covariances = get_parameters(model, lib.to_numpy)
    for i in np.concatenate([np.flatnonzero(data.labels == j)[:5] for j in range(case.k)]):
        observed_mask = ~np.isnan(data.X[i])
        bounds = [
            np.log(weight)
            + compute_log_density_bounds(
                data.X[i, observed_mask],
                mean[observed_mask],
                covariance[observed_mask][:, observed_mask],
                case.dtype,
            )
            for weight, mean, covariance in zip(weights, means, covariances, strict=True)
            if weight > 0
        ]
        if case.option == "noise":
            exact = np.log(model.noise_weight_) - model._noise_box[1, observed_mask].sum()
            bounds.append(exact + 16 * np.finfo(case.dtype).eps * (1 + abs(exact)) * np.r_[-1, 1])
        low, high = logsumexp(bounds, axis=0)
        assert low <= scores[i] <= high, (
            f"wrong score: row {i} has {scores[i]:.10g}, not {low:.10g} to {high:.10g}"
        )


def check_clusters(case, data, model, lib):
    expected, actual = (
        data.labels[data.is_identifiable],
        lib.to_numpy(model.predict(lib(data.X)))[data.is_identifiable],
    )
    # The noise component may absorb the outliers and the tails of clusters.
    if case.option == "noise":
        is_noise = actual[expected < len(case.sizes)] == -1
        # With few rows per feature, the uniform density can have the higher likelihood.
        if is_noise.mean() > 0.1:
            without_noise = fit_case(replace(case, option="none"), data, lib)
            weights = None if data.weights is None else lib(data.weights)
            score, baseline_score = (
                m.score(lib(data.X), sample_weight=weights) for m in (model, without_noise)
            )
            assert score > baseline_score, (
                f"clusters labeled as noise: {is_noise.mean():.0%} of their rows"
            )
            return
        expected, actual = expected[actual >= 0], actual[actual >= 0]
    # Mapping each component to its majority cluster undoes splits, but not merges.
    majority_labels = contingency_matrix(expected, actual).argmax(axis=0)
    merged = majority_labels[np.unique(actual, return_inverse=True)[1]]
    rand_index, merged_rand_index = (
        adjusted_rand_score(expected, actual),
        adjusted_rand_score(expected, merged),
    )
    if (merged_rand_index if case.may_split else rand_index) <= RAND_INDEX_THRESHOLD:
        assert not is_solved_by_sklearn(case, data), (
            f"clusters {'split' if merged_rand_index > RAND_INDEX_THRESHOLD else 'lost'}: "
            f"adjusted Rand index {rand_index:.2f}, component sizes {np.bincount(actual).tolist()}"
        )


def check_adaptation(case, data, model, lib):
    """Compare `adapt` on 20 complete rows with the MAP update computed from `predict_proba`."""
    rows = data.X_complete[:20]
    responsibilities = lib.to_numpy(model.predict_proba(lib(rows))).astype(float)[
        :, : model.means_.shape[0]
    ]
    prior_means = lib.to_numpy(model.means_).astype(float)
    expected_shifts = np.einsum("nk,nkd->kd", responsibilities, rows[:, None] - prior_means) / (
        responsibilities.sum(axis=0)[:, None] + 4
    )
    names = ["weights", "means"] + ["covariances"] * (case.covariance_type != "factor")
    names = names[case.option == "fixed" :]
    for adapted in (model.adapt(lib(rows), 4), model.adapt(lib(rows), 4, names)):
        check_parameters(case, adapted, lib)
        deviations = np.sqrt(np.diagonal(get_parameters(model, lib.to_numpy)[2], axis1=1, axis2=2))
        tolerance = 1e-3 * deviations + 8 * np.finfo(case.dtype).eps * abs(prior_means)
        scaled_errors = (
            abs(lib.to_numpy(adapted.means_) - prior_means - expected_shifts) / tolerance
        )
        assert scaled_errors.max() < 1, (
            f"wrong adapted means: the error is {scaled_errors.max():.2g} times the tolerance"
        )


def check_case(case, lib):
    """Raise an AssertionError, or the exception from the fit, if `case` fails."""
    data = make_table(case)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.simplefilter("ignore", UserWarning)  # expected for many of these cases
        model = fit_case(case, data, lib)
        check_parameters(case, model, lib)
        check_scores(case, data, model, lib)
        check_clusters(case, data, model, lib)
        if not case.estimator.startswith("bayesian"):
            check_adaptation(case, data, model, lib)


# Command line

KNOWN_FAILURES = {
    ("base", 16): "A Bayesian fit splits a cluster of 11 rows.",
    ("base", 293): "The tail of a zero-inflated column moves a few rows to the other cluster.",
    ("base", 920): "Empty Bayesian components between a fill value of 1e37 and the data overflow.",
    ("base", 1709): "A search splits a cluster of 21 rows in 53 features, beside an outlier.",
    ("base", 1905): "A fill value of 1e37 in a stream of 21 rows overflows float32, with an error.",
    ("base", 2290): "With missing cells and tied covariances, all ten starts merge two clusters.",
    ("base", 2596): "With missing cells and tied covariances, all ten starts merge two clusters.",
    ("factors", 38): "With a fill value, one component fits only five rows.",
    ("options", 293): "The tail of a zero-inflated column moves a few rows to the other cluster.",
}
"""The cause of each failure that the default fit is not expected to avoid, by mode and seed."""


def get_case_levels(case, backend):
    ratio = min(case.sizes) / case.d
    ratio_range = "under 1" if ratio < 1 else "1 to 10" if ratio < 10 else "over 10"
    names = (
        "estimator",
        "covariance_type",
        "weights",
        "missing",
        "dtype",
        "perturbation",
        "shape",
        "option",
    )
    levels = [(name, str(getattr(case, name))) for name in names]
    return [*levels, ("backend", backend), ("rows per feature", ratio_range)]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    parser.add_argument("--backends", default="numpy", help="assigned to cases round-robin")
    parser.add_argument("--options", action="store_true", help=f"only cases with one of {OPTIONS}")
    parser.add_argument("--factors", action="store_true", help="with covariance_type='factor'")
    options = parser.parse_args()
    libraries = [Library(name) for name in options.backends.split(",")]
    case_counts, failure_counts, reasons = Counter(), Counter(), Counter()
    mode = "factors" if options.factors else "options" if options.options else "base"
    for seed in range(options.first, options.first + options.cases):
        if (mode, seed) in KNOWN_FAILURES:
            continue
        case, lib = draw_case(seed), libraries[seed % len(libraries)]
        case = add_factors(case) if options.factors else case
        if options.options and (case := add_option(case)).option == "none":
            continue
        case_counts.update(get_case_levels(case, lib.name))
        try:
            with lib.active():
                check_case(case, lib)
        except Exception as error:
            assertion_message = isinstance(error, AssertionError) and str(error)
            message = assertion_message or f"{type(error).__name__}: {error}"
            print(f"{case} on {lib.name}\n    {message[:200]}", flush=True)
            reasons[message.split(":")[0]] += 1
            failure_counts.update(get_case_levels(case, lib.name))
    print("\nFailures by reason")
    for reason, count in reasons.most_common():
        print(f"{count:6}  {reason}")
    print("\nFailures by case parameter")
    for level in sorted(failure_counts):
        print(f"{failure_counts[level]:6} of {case_counts[level]:<6}{level[0]}: {level[1]}")
    count = sum(n for level, n in case_counts.items() if level[0] == "backend")
    print(f"\n{reasons.total()} of {count} cases failed")
    return int(reasons.total() > 0)


if __name__ == "__main__":
    sys.exit(main())
