"""Switch off each mechanism of the default fit in turn, and measure what is lost.

The default fit has 80 tuned constants, listed below by name, or by value where they are inline. A
number counts if it was chosen by trial and can change the default fit of an unweighted table.
Memory limits, numerical guards, derived numbers, the 11 measured coefficients of
`_estimate_nanoseconds`, and the constants of accelerators and of optional features do not count.

Budget (7): MAX_CANDIDATES, MAX_SHORT_EM_STEPS, _BASE_ITERATIONS, _EXTRA_ITERATIONS,
    _MAX_EXTRA_NANOSECONDS, _MAX_ROUNDS; 2 short runs per candidate.
Samples (11): MIN_SAMPLE_ROWS, _ROWS_PER_SQRT_N, _MAX_SQRT_ROWS, _ROWS_PER_COMPONENT,
    _ROWS_PER_FEATURE, _TILE_RATIO, _SAMPLE_DIVISOR, _SAMPLE_TOLERANCE; 8 rows per component, all
    rows up to 1.5 samples, refinement from 2 minimum samples.
Starts (5): _LLOYD_STEPS, MAX_LLOYD_STEPS, _LLOYD_TOLERANCE, _SEEDING_BATCH_DIVISOR,
    _WHITENING_RIDGE.
Splits (12): _EM_STEPS, _POWER_ITERATIONS, _SCALE_PRIOR_STRENGTH, _MAX_SEEDS, _NEIGHBOR_GROUPS,
    _NEIGHBOR_RANK, _DENSE_VOLUME_RATIO; 1/8 of the rows as seeds, 1/4 of those distant, a tail from
    2 standard deviations, 2.5 rows to split, two splits up to k = 3.
Moves (8): _NEIGHBOR_COUNT, _OVERLAP_EXPONENT, _RECOVERABLE_LOSS, _MAX_LOSS_RATIO, _MOVE_VARIANTS,
    MIN_SCORE_GAIN, _MIN_GAIN_PER_PARAMETER; 2 starts for many components.
Shrinkage (8): _ROWS_PER_PARAMETER, _MAX_ROWS_PER_FEATURE, _SIZE_PRIOR_STRENGTH,
    _MIN_ROWS_FOR_UNSHRUNK_VARIANCES, _SEARCH_ROWS_PER_FEATURE, _MAX_SHRINKAGE_ESTIMATES,
    _MAX_BOUND_CHANGE; a strength of at least 0.25.
Tied values (15): _GRID_INTERVALS, _VALUES_PER_COLUMN, _MIN_WIDTH_LIMIT, _MIN_OTHER_ROWS,
    _MAX_WIDTH_INFLATION, _MAX_SCORE_LOSS; 2.5 rows per tie, widths at 1/2 of the mass and within
    7/8 of the rows, the lower quartile of gaps, a lattice from 1/2 tied rows with step²/4 and 1/2
    of the variance, n of at least 100, 2 times the mean floor for spheres.
Redundant columns and rows (10): _QUANTILE_INTERVALS, RELATIVE_RIDGE, _MIN_RIDGE_FRACTION,
    _ROUNDING_RIDGE_FACTOR, _MAX_RELATIVE_RIDGE, _MIN_RESIDUAL_DOF, _MIN_TERM_FRACTION,
    _MIN_DISTINCT_FRACTION, _MIN_DISTINCT_ROWS, _TUKEY_FENCE_FACTOR.
Stopping (4): _GAIN_PER_PARAMETER, _GAIN_PER_ROW, _LARGE_MODEL_PARAMETERS, _MIN_GAIN.
"""

import math
from pkgutil import resolve_name
from unittest import mock

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture as Baseline
from threadpoolctl import threadpool_limits

from gmm_xp import GaussianMixture
from tests import sweep
from tests.libraries import Library

from .public_tables import measure_held_out, summarize_gains

SWEEP_CASES, PLANTED_CASES, SPECIAL_CASES = 150, 60, 20


def replace_result(convert):
    """Wrap a function, so that it returns `convert(result)`."""
    return lambda function: lambda *args, **kwargs: convert(function(*args, **kwargs))


def disable_splits(*indices):
    return replace_result(lambda masks: masks * ~np.isin(np.arange(5), indices)[:, None])


MECHANISMS = {
    "nothing": {},
    "several starts": {
        "_initialization.search:compute_budget": replace_result(lambda b: b._replace(n_starts=1))
    },
    "varied k-means metrics": {
        "_initialization.starts:_build_metric": lambda function: (
            lambda sample, options, *args: function(
                sample, options._replace(varies_metric=False), *args
            )
        )
    },
    "moves": {"_initialization.search:_MAX_ROUNDS": 0},
    "splits by scale": {"_initialization.splits:_propose_memberships": disable_splits(2, 3)},
    "splits by density": {"_initialization.splits:_propose_memberships": disable_splits(4)},
    "pruning of moves": {"_initialization.moves:_RECOVERABLE_LOSS": 1e9},
    "elimination of candidates": {
        "_em.progress:_find_candidates": lambda _: (
            lambda backend, sets, progress, gain: progress.running
        )
    },
    "leave-one-out penalty": {
        "_initialization.score:count_effective_parameters": replace_result(np.zeros_like)
    },
    "shrinkage of the result": {"_regularization.shrinkage:_MAX_ROWS_PER_FEATURE": 1e-9},
    "limit on shrinkage in the search": {"_regularization.shrinkage:_SEARCH_ROWS_PER_FEATURE": 1e6},
    "unshrunk variances": {"_regularization.shrinkage:_MIN_ROWS_FOR_UNSHRUNK_VARIANCES": 1e9},
    "re-estimation of shrinkage": {"_fit.final_run:_MAX_SHRINKAGE_ESTIMATES": 1},
    "tied values": {"_fit.planning:build_variance_floor": replace_result(lambda floor: None)},
    "inflation of rare values' widths": {"_preprocessing.tied_values:_MAX_WIDTH_INFLATION": 1.0},
    "check of the final run": {"_fit.fit:_MAX_SCORE_LOSS": math.inf},
    "acceleration": {"_fit.planning:create_accelerator": replace_result(lambda _: None)},
}
"""For each mechanism, the constants to replace and the functions to wrap."""


def make_planted_clusters(seed):
    """Make distant clusters of unequal sizes and scales. Some have a compact group inside."""
    rng = np.random.default_rng(seed)
    k, d = rng.integers(3, 9), rng.integers(3, 13)
    labels = np.repeat(np.arange(k), np.geomspace(1500, 40, k).astype(int))
    means, scales = rng.normal(0, 8, (k, d)), rng.uniform(0.5, 1.5, k)
    if seed % 3:
        means[-1], scales[-1] = means[0] + (seed % 3 - 1) * scales[0], scales[0] / 30
    X = means[labels] + scales[labels, None] * rng.normal(size=(len(labels), d))
    return (np.c_[X, rng.random(len(X)) < 0.1] if seed % 2 else X), labels


def count_planted_failures():
    failure_count = 0
    for X, labels in map(make_planted_clusters, range(PLANTED_CASES)):
        actual = GaussianMixture(labels.max() + 1, random_state=0).fit_predict(X)
        is_small = labels > 0  # the largest cluster would dominate the index
        indices = [adjusted_rand_score(labels[mask], actual[mask]) for mask in (is_small, ...)]
        failure_count += min(indices) < 0.95
    return int(failure_count)


def has_flag_failure(seed):
    """Test whether a rare flag, with three cells imputed by its mean, changes two clusters."""
    rng, labels = np.random.default_rng(seed), np.arange(600) % 2
    flag = 1.0 * (rng.random(600) < 0.05)
    flag[:3] = flag.mean()
    X = np.c_[rng.normal(size=(600, 2)) + 6 * labels[:, None] * [1, 0], flag]
    return adjusted_rand_score(labels, GaussianMixture(2, random_state=0).fit_predict(X)) < 0.95


def has_stale_shrinkage(seed):
    """Test whether a poor start leaves a component of 12 rows unshrunk, or one of 200 shrunk."""
    X = np.random.default_rng(seed).normal(size=(212, 6))
    X[:12, 0] += 17
    model = GaussianMixture(2).fit(X, labels_init=1 * (np.arange(212) >= 100))
    return ((model.shrinkage_ > 0) != (model.weights_ < 0.5)).any()


def score_sparse_counts(seed):
    """Return the held-out score of a fit to 150 rows with rarely nonzero columns."""
    rng, shape = np.random.default_rng(seed), (1000, 15)
    counts = rng.poisson(rng.exponential(3, shape))
    counts *= rng.random(shape) < np.geomspace(0.002, 0.3, shape[1])
    X = np.c_[rng.normal(size=(1000, 20)) + 4 * rng.integers(2, size=(1000, 1)), counts]
    return GaussianMixture(3, random_state=0).fit(X[:150]).score(X[150:])


def measure_special_cases():
    """Measure inputs that the public tables and the sweep lack."""
    seeds = range(SPECIAL_CASES)
    return {
        f"flag failures of {SPECIAL_CASES}": int(sum(map(has_flag_failure, seeds))),
        f"stale shrinkage of {SPECIAL_CASES}": int(sum(map(has_stale_shrinkage, seeds))),
        "sparse score": float(np.median(list(map(score_sparse_counts, seeds)))),
    }


def count_sweep_failures():
    failure_count = 0
    for seed in range(SWEEP_CASES):
        try:
            sweep.check_case(sweep.draw_case(seed), Library("numpy"))
        except Exception:
            failure_count += 1
    return failure_count


@threadpool_limits.wrap(1)
def benchmark_ablations(options):
    """Without one mechanism: public tables beside scikit-learn, and failures on seeded tables"""
    quarter = options.seed % 4
    baseline = measure_held_out(Baseline, quarter)
    for name, replacements in MECHANISMS.items():
        for path, value in replacements.items():
            value = value(resolve_name(f"gmm_xp.{path}")) if callable(value) else value
            mock.patch(f"gmm_xp.{path}".replace(":", "."), value).start()
        try:
            measurements = measure_held_out(GaussianMixture, quarter)
            yield {
                "without": name,
                "mean gain": float(np.nanmean((measurements[0] - baseline[0]).clip(-1, 1))),
                **summarize_gains(measurements, baseline),
                f"sweep failures of {SWEEP_CASES}": count_sweep_failures(),
                f"planted failures of {PLANTED_CASES}": count_planted_failures(),
                **measure_special_cases(),
            }
        finally:
            mock.patch.stopall()
