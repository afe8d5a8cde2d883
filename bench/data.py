"""Shapes and synthetic data."""

from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    covariance_type: str
    n: int
    d: int
    k: int

    def __str__(self):
        return f"{self.covariance_type} {self.n}x{self.d} k={self.k}"


REFERENCE_SHAPES = [
    Shape("full", 500_000, 2, 8),
    Shape("full", 200_000, 16, 16),
    Shape("full", 200_000, 16, 4),
    Shape("full", 50_000, 32, 64),
    Shape("full", 30_000, 128, 16),
    Shape("diag", 100_000, 39, 256),
    Shape("diag", 300_000, 16, 16),
    Shape("tied", 100_000, 32, 32),
    Shape("spherical", 300_000, 16, 16),
]
EXTREME_SHAPES = [
    Shape("full", 2_000_000, 1, 2),
    Shape("full", 100_000, 8, 1),
    Shape("full", 8_000, 512, 4),
    Shape("diag", 20_000, 512, 8),
    Shape("spherical", 30_000, 128, 1024),
]
GPU_SHAPES = [shape._replace(n=20 * shape.n) for shape in REFERENCE_SHAPES] + [
    Shape("spherical", 1_000_000, 128, 1024)
]


def draw_shapes(seed, count):
    """Draw `count` random shapes that take under a second per scikit-learn iteration."""
    rng = np.random.default_rng(seed)
    shapes = []
    for i in range(count):
        covariance_type = ("full", "diag", "tied", "full", "spherical")[i % 5]
        d, k = (int(np.exp(rng.uniform(np.log(low), np.log(100)))) for low in (1, 2))
        cost_per_row = (
            k * (d + 8) * (1 + d / 64) if covariance_type in ("full", "tied") else 8 * k + 2 * d
        )
        shapes.append(Shape(covariance_type, int(round(min(1e6, 3e7 / cost_per_row), -3)), d, k))
    return shapes


def make_clusters(n, d, k, dtype="float64", seed=0):
    """Return overlapping full-covariance clusters about 4 standard deviations from the origin."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(k, d)) * 4 / np.sqrt(d)
    X = rng.standard_normal((n, d), dtype=dtype)
    labels = rng.integers(k, size=n)
    for j in range(k):
        transform = np.eye(d) + rng.normal(size=(d, d)) * 0.4 / np.sqrt(d)
        indices = np.flatnonzero(labels == j)
        X[indices] = X[indices] @ transform.astype(dtype) + means[j].astype(dtype)
    return X


def make_initial_parameters(X, shape):
    """Return initial parameters as keyword arguments for both scikit-learn and gmm_xp."""
    covariance_type, n, d, k = shape
    precisions = {
        "full": np.tile(np.eye(d), (k, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }[covariance_type]
    indices = np.random.default_rng(1).choice(n, k, replace=False)
    return {
        "n_components": k,
        "covariance_type": covariance_type,
        "weights_init": np.full(k, 1 / k),
        "means_init": X[indices] / 2,
        "precisions_init": (precisions / 2).astype(X.dtype),
    }
