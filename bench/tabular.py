"""`TabularMixture`: held-out likelihood, latent class analysis, and the cost of a mixed table."""

import time
from functools import partial

import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture as Baseline
from threadpoolctl import threadpool_limits

from gmm_xp import GaussianMixture, TabularMixture

from .public_tables import measure_held_out, summarize_gains
from .timing import is_installed, measure_seconds

LATENT_CLASS_SHAPES = ((1000, 6, 2, 2), (5000, 10, 3, 4), (20_000, 12, 4, 5), (50_000, 20, 2, 6))
"""Rows, columns, categories per column, and classes."""


def draw_codes(rng, labels, column_count, category_count):
    tables = rng.dirichlet([1] * category_count, (column_count, labels.max() + 1)).cumsum(axis=2)
    return (rng.random((column_count, labels.size, 1)) > tables[:, labels]).sum(axis=2).T


def draw_mixed_frame(rng, n, k):
    """Draw 20 real columns, and a frame that has 7 real, 4 skewed, 2 count and 7 other columns."""
    labels = rng.integers(k, size=n)
    X = rng.normal(size=(n, 20)) + rng.normal(size=(k, 20))[labels]
    codes, words = draw_codes(rng, labels, 7, 4), np.array(["north", "east", "south", "west"])
    columns = [*X.T[:7], *np.exp(X.T[7:11]), *rng.poisson(np.exp(2 + X.T[11:13] / 2))]
    columns += [*words[codes.T[:3]], *map(pd.Categorical, words[codes.T[3:5]]), *(codes.T[5:] > 1)]
    return X, pd.DataFrame({f"column {j}": column for j, column in enumerate(columns)})


def benchmark_held_out(options):
    """TabularMixture's held-out log-likelihood per row beside scikit-learn's, at k = 2 and 5"""
    quarters = [[measure_held_out(e, i) for e in (TabularMixture, Baseline)] for i in range(4)]
    for index, measurements in enumerate(quarters):
        yield {"tables": f"quarter {index + 1}"} | summarize_gains(*measurements)
    yield {"tables": "all"} | summarize_gains(*np.concatenate(quarters, axis=2))


def measure_fit(model, X):
    """Return the CPU seconds of a fit, and its total log-likelihood."""
    with threadpool_limits(1):
        start = time.process_time()
        model.fit(X)
        return time.process_time() - start, len(X) * model.score(X)


def benchmark_latent_classes(options):
    """Default latent class analysis beside StepMix's, which has one start, on one core"""
    for n, column_count, category_count, k in LATENT_CLASS_SHAPES:
        rng = np.random.default_rng(options.seed)
        X = draw_codes(rng, rng.integers(k, size=n), column_count, category_count)
        model = TabularMixture(k, categorical_features=range(column_count), random_state=0)
        seconds, log_likelihood = measure_fit(model, X)
        row = {"shape": f"{n}x{column_count}, {category_count} categories, k={k}", "s": seconds}
        if is_installed("stepmix"):
            from stepmix import StepMix

            peer = StepMix(k, measurement="categorical", random_state=0, progress_bar=0)
            peer_seconds, peer_log_likelihood = measure_fit(peer, X)
            row |= {"StepMix s": peer_seconds, "x StepMix": peer_seconds / seconds}
            row |= {"total log-likelihood gain": log_likelihood - peer_log_likelihood}
        yield row


def benchmark_mixed_fits(options):
    """Default fits to 100,000 rows: 20 mixed columns beside 20 real ones, in seconds"""
    for k in (3, 8):
        X, frame = draw_mixed_frame(np.random.default_rng(options.seed), 100_000, k)
        tabular = measure_seconds(partial(TabularMixture(k, random_state=0).fit, frame))
        gaussian = measure_seconds(partial(GaussianMixture(k, random_state=0).fit, X))
        yield {"k": k, "tabular": tabular, "Gaussian": gaussian, "cost ratio": tabular / gaussian}
