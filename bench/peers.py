"""Other libraries. Each `make_*_fit` returns `fit(iterations)`, or None for unsupported input.

Initialization costs differ, so a peer's time per iteration is the difference between a long and a
short fit. This excludes initialization, input validation and compilation.
"""

import logging
import multiprocessing
import warnings

import numpy as np

from .timing import BenchmarkTimeoutError, convert_array, is_installed, measure_seconds


def _get_torch_library(is_gpu):
    return "torch-cuda" if is_gpu else "torch"


def make_sklearn_array_api_fit(X, start, is_gpu):
    import sklearn
    from sklearn.mixture import GaussianMixture

    def convert_value(value):
        return (
            convert_array(value.astype(X.dtype), _get_torch_library(is_gpu))
            if isinstance(value, np.ndarray)
            else value
        )

    X, start = convert_value(X), {name: convert_value(value) for name, value in start.items()}

    def fit(iterations):
        with sklearn.config_context(array_api_dispatch=True):
            GaussianMixture(**start, init_params="random", tol=0, max_iter=iterations).fit(X)

    return fit


def make_statgpu_fit(X, start, is_gpu):
    from statgpu.unsupervised import GaussianMixture

    X = convert_array(X, "cupy" if is_gpu else "numpy")
    k, covariance_type = start["n_components"], start["covariance_type"]
    options = {"init_params": "random", "random_state": 0, "device": "cuda" if is_gpu else "cpu"}
    return lambda iterations: GaussianMixture(
        k, covariance_type, tol=0, max_iter=iterations, **options
    ).fit(X)


def make_pomegranate_fit(X, start, is_gpu):
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    covariance_type = {"full": "full", "diag": "diag", "spherical": "sphere"}.get(
        start["covariance_type"]
    )
    if covariance_type is None or X.shape[1] > 512:  # about 100 times slower than the other peers
        return None
    d = X.shape[1]
    covariances = 2 * {"full": np.eye(d), "diag": np.ones(d), "sphere": np.ones(d)}[
        covariance_type
    ].astype(X.dtype)
    X, means, covariances = (
        convert_array(a, _get_torch_library(is_gpu)) for a in (X, start["means_init"], covariances)
    )

    def fit(iterations):
        components = [
            Normal(mean.clone(), covariances.clone(), covariance_type=covariance_type)
            for mean in means
        ]
        GeneralMixtureModel(components, max_iter=iterations, tol=-np.inf).to(X.device).fit(X)

    return fit


def make_torchgmm_fit(X, start, is_gpu):
    from torchgmm.bayes import GaussianMixture

    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "torchgmm"):
        logging.getLogger(name).setLevel(logging.ERROR)
    precision = 8 * X.dtype.itemsize
    X, means = (convert_array(a, _get_torch_library(is_gpu)) for a in (X, start["means_init"]))

    def fit(iterations):
        trainer = {"max_epochs": iterations, "precision": precision, "enable_progress_bar": False}
        model = GaussianMixture(
            start["n_components"],
            covariance_type=start["covariance_type"],
            init_means=means,
            convergence_tolerance=-np.inf,
            trainer_params=trainer | {"accelerator": "gpu" if is_gpu else "cpu", "devices": 1},
        ).fit(X)
        if not model.model_.means.isfinite().all():  # its remaining iterations are then skipped
            raise RuntimeError("torchgmm returned non-finite means")

    return fit


def make_gmmx_fit(X, start, is_gpu):
    import jax
    from gmmx import EMFitter, GaussianMixtureModelJax

    covariance_type, (k, d) = start["covariance_type"], start["means_init"].shape
    if (
        covariance_type not in ("full", "diag")
        or X.dtype != np.float32
        or is_gpu != (jax.default_backend() == "gpu")
    ):
        return None
    covariances = 2 * (
        np.tile(np.eye(d), (k, 1, 1)) if covariance_type == "full" else np.ones((k, d))
    )
    parameters = [
        a.astype(X.dtype) for a in (start["means_init"], covariances, start["weights_init"])
    ]

    def fit(iterations):
        with jax.enable_x64(False):
            model = GaussianMixtureModelJax.from_squeezed(
                *map(jax.numpy.asarray, parameters), covariance_type=covariance_type
            )
            result = EMFitter(max_iter=iterations, tol=0).fit(jax.numpy.asarray(X), model)
        if result.n_iter != iterations:
            raise RuntimeError(f"gmmx stopped after {result.n_iter} of {iterations} iterations")

    return fit


PEERS = {
    "sklearn-api": ("torch", make_sklearn_array_api_fit),
    "statgpu": ("statgpu", make_statgpu_fit),
    "pomegranate": ("pomegranate", make_pomegranate_fit),
    "torchgmm": ("torchgmm", make_torchgmm_fit),
    "gmmx": ("gmmx", make_gmmx_fit),
}
_MATERIALIZES_DIFFERENCES = {("statgpu", "spherical"), ("gmmx", "full"), ("gmmx", "diag")}


def time_iteration(name, X, start, is_gpu):
    """Return seconds per iteration, None if unavailable or unsupported, or a failure reason."""
    if not is_installed(PEERS[name][0]) or (name == "gmmx" and X.dtype != np.float32):
        return None
    difference_bytes = X.size * start["n_components"] * (8 if name == "statgpu" else X.itemsize)
    if (
        not is_gpu
        and (name, start["covariance_type"]) in _MATERIALIZES_DIFFERENCES
        and difference_bytes > 3 * 2**30
    ):
        return "memory"
    if name != "gmmx":
        return _measure_peer(name, X, start, is_gpu)
    # XLA can deadlock on few cores, so run it in a subprocess with a timeout.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        try:
            return pool.apply_async(_measure_peer, (name, X, start, is_gpu)).get(timeout=25)
        except multiprocessing.TimeoutError:
            return "over 25 s"


def _measure_peer(name, X, start, is_gpu):
    warnings.simplefilter("ignore")
    try:
        fit = PEERS[name][1](X, start, is_gpu)
        if fit is None:
            return None
        library = _get_torch_library(True) if is_gpu else "jax" if name == "gmmx" else "numpy"
        short_time = measure_seconds(lambda: fit(1), library, 0.3)
        for n in (4, 16, 48):  # until the difference exceeds the timing noise of initialization
            extra_time = measure_seconds(lambda n=n: fit(n), library, 0.3) - short_time
            if extra_time > max(short_time / 2, 0.1):
                break
    except BenchmarkTimeoutError:
        raise
    except Exception as error:  # reported in the results
        print(f"{name}: {type(error).__name__}: {str(error)[:100]}")
        return "fails"
    return extra_time / (n - 1) if extra_time > 0 else "noise"
