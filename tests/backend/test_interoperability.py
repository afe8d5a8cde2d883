"""Library versions, library-wide settings, and foreign devices and dtypes."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gmm_xp import GaussianMixture, Mixture
from gmm_xp._backend import NUMPY, Backend, get_backend
from gmm_xp._backend.versions import check_library_version

from ..fake_cupy import record_operations
from ..libraries import FAKE_CUPY
from ..support import (
    assert_close,
    assert_same_fit,
    fit_unconverged,
    make_initial_settings,
    make_overlapping,
)


def run_program(program, **environment):
    result = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("name", "rejected", "accepted"),
    [
        ("torch", "2.8.0+cpu", "2.10.0a0+git1"),
        ("jax", "0.7.0", "0.7.1.dev2"),
        ("jax", "0.4.38", "1.0"),
    ],
)
def test_check_library_version_compares_numbers(name, rejected, accepted):
    check_library_version(SimpleNamespace(__name__=name, __version__=accepted))
    with pytest.raises(ImportError, match=f"requires {name} .* or later"):
        check_library_version(SimpleNamespace(__name__=name, __version__=rejected))


@pytest.mark.slow
@pytest.mark.only("torch", "jax")
def test_fit_with_old_library_raises_import_error(lib):
    run_program(f"""
import pytest, {lib.name} as library
from gmm_xp import GaussianMixture, Mixture
X = getattr(library, "numpy", library).ones((5, 1))
library.__version__ = "0.4.38"
density = Mixture([1.0], [[0.0]], [[[1.0]]])
for call in (GaussianMixture().fit, density.logpdf, lambda X: density.to("{lib.name}")):
    with pytest.raises(ImportError, match="^gmm_xp requires {lib.name}"):
        call(X)
""")


@pytest.mark.slow
@pytest.mark.only("jax")
def test_device_jax_follows_default_device(lib):
    program = """
import jax
from gmm_xp import Mixture
density = Mixture([1.0], [[0.0]], [[[1.0]]])
first, second = jax.devices()
cases = (second, "jax", second), (second, "jax:cpu:0", first), ("cpu", "jax", first)
for default, name, expected in cases:
    with jax.default_device(default):
        assert density.to(name).means.device == expected
"""
    run_program(program, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")


@pytest.mark.slow
@pytest.mark.only("jax")
def test_fit_and_gradient_with_strict_promotion(lib):
    jax, X = lib.module, make_overlapping(50, 2)
    settings = make_initial_settings(X, 2, iterations=2)
    expected = fit_unconverged(GaussianMixture(**settings), X)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        model = fit_unconverged(GaussianMixture(**settings), lib(X))
        assert_close(model.score_samples(lib(X)), expected.score_samples(X))
        assert model.sample(5)[0].shape == (5, 2)
        gradient = jax.grad(
            lambda means: Mixture([1.0], means, np.eye(2)[None]).logpdf(lib(X)).sum()
        )(lib(np.ones((1, 2))))
        assert jax.config.jax_numpy_rank_promotion == "raise"
    assert_same_fit(model, expected)
    assert_close(gradient[0], (X - 1).sum(axis=0))


def test_to_host_requests_cpu_copy_from_accelerator():
    class AcceleratorArray:
        def __dlpack__(self, *, dl_device=None, **kwargs):
            if dl_device != (1, 0):
                raise BufferError("The array is not in host memory.")
            return np.arange(3.0).__dlpack__(**kwargs)

    assert_close(Backend.to_host(NUMPY, AcceleratorArray()), [0, 1, 2])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_fit_accepts_numpy_extension_floats(name):
    X = make_overlapping().astype(getattr(pytest.importorskip("ml_dtypes"), name))
    model, expected = (GaussianMixture(2, random_state=0).fit(a) for a in (X, X.astype("f4")))
    assert_same_fit(model, expected, 0)
    assert model.means_.dtype == model.score_samples(X).dtype == np.float32


@pytest.mark.only(FAKE_CUPY)
@pytest.mark.parametrize(("shape", "solver_ndim"), [((2, 3, 33), 2), ((33,), 2), ((2, 32), 3)])
def test_eigh_on_cupy_unbatches_large_matrices(lib, shape, solver_ndim, rng):
    roots = rng.normal(size=(*shape, shape[-1]))
    matrices = lib(expected := roots @ roots.mT)
    backend = get_backend(matrices)

    def solve(array):
        assert array.ndim == solver_ndim
        return backend.xp.linalg.eigh(array)

    with backend.apply_settings():
        backend._solve_eigenproblems(solve, matrices)
        results = (*backend.eigh(matrices), backend.eigvalsh(matrices))
    values, vectors, values_only = map(lib.to_numpy, results)
    assert_close((vectors * values[..., None, :]) @ vectors.mT, expected)
    assert_close(values_only, values)


@pytest.mark.only(FAKE_CUPY)
def test_matmul_transposed_on_cupy_copies_no_long_operand(lib, rng):
    x, y = rng.normal(size=(2, 3, 20_000)), rng.normal(size=(2, 4, 20_000))
    left, right = lib(x), lib(y)
    with (backend := get_backend(left)).apply_settings(), record_operations() as record:
        product = backend.matmul_transposed(left, right)
    assert_close(lib.to_numpy(product), x @ y.mT)
    assert sum(record.copies) < y.nbytes / 2
