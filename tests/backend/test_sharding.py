"""Multi-device JAX arrays. JAX fixes the device count at startup, so a subprocess is used."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from gmm_xp import BayesianGaussianMixture, GaussianMixture, Mixture

from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    make_initial_settings,
    make_overlapping,
)

X = make_overlapping(200, 2)


def check_sharded_rows(jax, rows):
    settings = make_initial_settings(X, 2, iterations=2)
    model, expected = (
        fit_unconverged(GaussianMixture(**settings), data, sample_weight=data[:, 0] ** 2)
        for data in (rows, X)
    )
    assert_same_fit(model, expected)
    assert model.means_.devices() == rows.devices()
    assert_close(rows - model.means_[0], X - expected.means_[0])
    assert_close(model.score(rows), expected.score(X))
    for name in ("predict", "impute"):
        actual = getattr(model, name)(rows)
        assert actual.sharding.shard_shape(actual.shape)[0] == rows.sharding.shard_shape(X.shape)[0]
        assert actual.devices() == rows.devices()
        assert_close(actual, getattr(expected, name)(X))
    mixture = model.mixture_
    for logpdf in (mixture.logpdf, jax.jit(mixture.logpdf)):
        assert_close(logpdf(rows) * rows[:, 0], expected.score_samples(X) * X[:, 0])
    assert_close(mixture.regress(0, rows[:, :1])[1], expected.mixture_.regress(0, X[:, :1])[1])
    assert_same_fit(model.partial_fit(rows), expected.partial_fit(X))
    assert model.to(rows.device).means_.devices() == {jax.devices()[0]}


def check_gradients(jax, rows):
    mixture = Mixture([1.0], jax.numpy.ones((1, 2)), [2.0], "spherical")
    gradient = jax.grad(lambda x: mixture.logpdf(x).sum())(rows)
    assert gradient.devices() == rows.devices()
    assert_close(gradient, (1 - X) / 2)
    compute_means_gradient = jax.grad(
        lambda m: Mixture([1.0], m, [2.0], "spherical").logpdf(rows).sum()
    )
    assert_close(compute_means_gradient(np.ones((1, 2)))[0], (X - 1).sum(axis=0) / 2)


def check_rows_stay_on_their_devices(jax, mesh, partition_spec):
    """Fit with every default, and record the largest array that is read or moved."""
    from jax._src.array import ArrayImpl

    values = make_overlapping(24_000, 4, 2, separation=4.0)
    weights, errors = 1 + np.arange(24_000) % 2.0, np.full(values.shape, 0.01)
    with_missing = np.where(np.arange(24_000)[:, None] % 7 == np.arange(4), np.nan, values)
    sharding = jax.sharding.NamedSharding(mesh, partition_spec)
    rows, error_rows, incomplete_rows = jax.device_put((values, errors, with_missing), sharding)
    sizes, get_value, device_put = [], ArrayImpl._value.fget, jax.device_put

    def record_read(array):
        sizes.append(array.size)
        return get_value(array)

    def record_transfer(array, target):
        if isinstance(array, jax.Array) and isinstance(target, jax.Device):
            sizes.append(array.size * (array.devices() != {target}))
        return device_put(array, target)

    def fit_and_predict(rows, error_rows):
        model = GaussianMixture(2, covariance_type="diag", random_state=0)
        model.fit(rows, sample_weight=weights).partial_fit(rows)
        score = model.score(rows, sample_weight=weights)
        return model, score, model.score_samples(rows, measurement_cov=error_rows)

    with (
        patch.object(ArrayImpl, "_value", property(record_read)),
        patch.object(jax, "device_put", record_transfer),
    ):
        model, score, log_densities = fit_and_predict(rows, error_rows)
    assert 0 < max(sizes) < values.size / 2, sizes
    expected, expected_score, expected_log_densities = fit_and_predict(values, errors)
    assert_same_fit(model, expected, 1e-5)
    assert_close(score, expected_score, 1e-5)
    assert_close(log_densities, expected_log_densities, 1e-5)
    imputed = model.impute(incomplete_rows)
    assert imputed.sharding.shard_shape(values.shape) == (12_000, 4)
    assert_close(imputed, expected.impute(with_missing), 1e-5)


def run_four_device_checks():
    import jax

    jax.config.update("jax_enable_x64", True)
    mesh = jax.make_mesh((2, 2), ("columns", "rows"))
    check_rows_stay_on_their_devices(jax, mesh, jax.sharding.PartitionSpec("rows", "columns"))


def run_two_device_checks():
    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    jax.config.update("jax_enable_x64", True)
    check_gradients(jax, jax.device_put(X, jax.devices()[1]))
    for axis_type, axis in (("Explicit", "rows"), ("Auto", None)):
        mesh = jax.make_mesh((2,), ("rows",), axis_types=(AxisType[axis_type],))
        rows = jax.device_put(X, NamedSharding(mesh, PartitionSpec(axis)))
        with jax.set_mesh(mesh) if axis_type == "Explicit" else nullcontext():
            check_sharded_rows(jax, rows)
            check_gradients(jax, rows)
    rows = jax.device_put(X, NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows")))
    bayesian = BayesianGaussianMixture(1, max_iter=1, tol=0)
    assert_close(fit_unconverged(bayesian, rows).score(rows), fit_unconverged(bayesian, X).score(X))


@pytest.mark.only("jax")
@pytest.mark.parametrize(("name", "device_count"), [("two", 2), ("four", 4)])
def test_fit_with_sharded_and_replicated_arrays(lib, name, device_count):
    program = f"from tests.backend import test_sharding; test_sharding.run_{name}_device_checks()"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    process = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        env=environment,
        cwd=Path(__file__).parents[2],
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.only("jax")
def test_fit_with_array_that_is_not_fully_addressable(lib):
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    rows = jax.device_put(X, NamedSharding(jax.make_mesh((1,), ("rows",)), PartitionSpec("rows")))
    with (
        patch.object(type(rows), "is_fully_addressable", property(lambda _: False)),
        pytest.raises(ValueError, match=r"shape \(200, 2\) is not fully addressable"),
    ):
        GaussianMixture(2).fit(rows)
