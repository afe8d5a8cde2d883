"""The calls of a `Mixture` on small and large inputs, and a training step beside Torch's."""

from functools import partial

import numpy as np

from gmm_xp import Mixture, kl_divergence, wasserstein_distance

from .timing import is_installed, measure_seconds

SIZES = {"small": (100, 3, 3), "large": (100_000, 20, 10)}
"""The number of rows, components and features."""
TRAINING_CASES = [
    ("diag", 128, 5, 1),
    ("diag", 4096, 5, 1),
    ("diag", 128, 10, 8),
    ("diag", 4096, 10, 8),
    ("full", 128, 5, 3),
    ("full", 4096, 5, 3),
    ("full", 512, 10, 16),
]
"""The covariance type, batch size, number of components and number of features."""


def make_mixture(k, d, seed):
    rng = np.random.default_rng(seed)
    roots = np.eye(d) + rng.normal(size=(k, d, d)) / (2 * np.sqrt(d))
    return Mixture(rng.dirichlet(np.full(k, 5.0)), rng.normal(0, 2, (k, d)), roots @ roots.mT)


def build_calls(n, k, d):
    """Return each call by name. The batch predicts the last feature from the others."""
    p, q = make_mixture(k, d, seed=0), make_mixture(k, d, seed=1)
    X, features = p.sample(n, random_state=0), range(d - 1)
    batch = p.conditional(features, X[:, :-1])
    return {
        "logpdf of one row": partial(p.logpdf, X[0]),
        "conditional on one row": partial(p.conditional, features, X[0, :-1]),
        "conditional on n rows": partial(p.conditional, features, X[:, :-1]),
        "batch logpdf": partial(batch.logpdf, X[:, -1:]),
        "batch 90% intervals": partial(batch.ppf, [[0.05], [0.95]]),
        "batch sample(1)": partial(batch.sample, 1, random_state=0),
        "affine_transform": partial(p.affine_transform, q.covariances[0]),
        "decision_boundaries": p.marginal(0).decision_boundaries,
        "kl_divergence, n samples": partial(kl_divergence, p, q, n, random_state=0),
        "wasserstein_distance": partial(wasserstein_distance, p, q),
    }


def benchmark_mixture_calls(options):
    """Milliseconds per call of a Mixture, in NumPy and float64"""
    calls = {f"{name} ms (n, k, d = {size})": build_calls(*size) for name, size in SIZES.items()}
    for name in next(iter(calls.values())):
        yield {"call": name} | {size: 1e3 * measure_seconds(calls[size][name]) for size in calls}


def build_training_steps(covariance_type, n, k, d):
    """Return our step and Torch's: build a batch from a network's outputs, and backpropagate."""
    import torch
    from torch import distributions

    generator = torch.Generator().manual_seed(0)
    scale_shape = (n, k, d, d) if covariance_type == "full" else (n, k, d)
    targets, *outputs = (
        torch.randn(shape, generator=generator)
        for shape in ((n, d), (n, k), (n, k, d), scale_shape)
    )
    logits, means, scales = (output.requires_grad_() for output in outputs)

    def build_covariances():
        return scales @ scales.mT + torch.eye(d) if covariance_type == "full" else scales.exp()

    def run_our_step():
        mixture = Mixture(logits.softmax(-1), means, build_covariances(), covariance_type)
        return torch.autograd.grad(-mixture.logpdf(targets).mean(), outputs)

    def run_torch_step():
        components = (
            distributions.MultivariateNormal(means, build_covariances())
            if covariance_type == "full"
            else distributions.Independent(distributions.Normal(means, scales.exp()), 1)
        )
        mixture = distributions.MixtureSameFamily(
            distributions.Categorical(logits=logits), components
        )
        return torch.autograd.grad(-mixture.log_prob(targets).mean(), outputs)

    return run_our_step, run_torch_step


def benchmark_training_steps(options):
    """A training step of a mixture density head in float32, beside MixtureSameFamily"""
    for case in TRAINING_CASES if is_installed("torch") else ():
        ours, baseline = (measure_seconds(step, "torch") for step in build_training_steps(*case))
        yield {
            "head": "{} n={} k={} d={}".format(*case),
            "ours ms": 1e3 * ours,
            "MixtureSameFamily ms": 1e3 * baseline,
            "x MixtureSameFamily": baseline / ours,
        }
