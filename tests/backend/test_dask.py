"""Dask arrays, on the local schedulers and on a cluster of two worker processes."""

from contextlib import contextmanager

import numpy as np
import pytest

from gmm_xp import BayesianGaussianMixture, GaussianMixture, GaussianMixtureSearch
from gmm_xp._backend import NUMPY
from gmm_xp._em import solver
from gmm_xp._model.families import FAMILY_CODES

from ..support import (
    COVARIANCE_TYPES,
    assert_close,
    assert_same_fit,
    fit_unconverged,
    is_same_partition,
    make_blobs,
    make_initial_settings,
    make_overlapping,
)

da = pytest.importorskip("dask.array")
dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
dask_ = pytest.importorskip("gmm_xp._backend.dask_")
X = make_overlapping(3000)


@pytest.fixture(scope="module")
def _cluster():
    settings = {
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        yield cluster


@pytest.fixture
def client(_cluster):
    with distributed.Client(_cluster) as client:
        yield client


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("chunks", [(3000, 3), (170, 2), ((1, 0, 2999), 3)])
def test_fit_is_independent_of_chunking(covariance_type, chunks):
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X, 3, covariance_type, 3)), da.from_array(X, chunks)
    )
    assert type(model.means_) is np.ndarray
    assert_same_fit(
        model,
        fit_unconverged(GaussianMixture(**make_initial_settings(X, 3, covariance_type, 3)), X),
    )


@pytest.mark.parametrize("family_code", FAMILY_CODES)
def test_fit_with_sample_weight_and_missing_values(family_code, rng):
    X_missing = np.where(rng.random(X.shape) < 0.1, np.nan, X)
    weights, labels = rng.integers(0, 3, len(X)), X[:, 0] > 3
    model, expected = (
        fit_unconverged(
            GaussianMixture(
                2, covariance_type=family_code, missing="marginalize", tol=0, max_iter=2
            ),
            data,
            sample_weight=weights,
            labels_init=labels,
        )
        for data in (da.from_array(X_missing, (1100, 3)), X_missing)
    )
    assert_same_fit(model, expected)


@pytest.mark.parametrize("lazy_weights", [True, False])
def test_fit_with_unknown_chunk_sizes(lazy_weights):
    X_lazy = da.from_array(X, (500, 2))
    row_mask = (X_lazy[:, 0] > 2) & (da.arange(3000, chunks=500) >= 500)
    X_selected = X[row_mask.compute()]
    weights = X_lazy[:, 1][row_mask] ** 2 if lazy_weights else X_selected[:, 1] ** 2
    model = fit_unconverged(
        GaussianMixture(**make_initial_settings(X)), X_lazy[row_mask], sample_weight=weights
    )
    assert_same_fit(
        model,
        fit_unconverged(
            GaussianMixture(**make_initial_settings(X)),
            X_selected,
            sample_weight=X_selected[:, 1] ** 2,
        ),
    )
    assert_close(model.bic(X_lazy[row_mask]), model.bic(X_selected))
    assert_close(model.predict_proba(X_lazy[row_mask]).compute(), model.predict_proba(X_selected))


def test_predict_and_other_row_outputs_are_lazy():
    model = fit_unconverged(GaussianMixture(**make_initial_settings(X)), X)
    rows = da.from_array(X.astype("f4"), (700, 2))
    methods = [
        getattr(model, name) for name in ("predict", "predict_proba", "score_samples", "impute")
    ]
    methods += [model.mixture_.pdf, model.mixture_.mahalanobis, model.mixture_.component_logpdf]
    methods += [lambda data: model.mixture_.logpdf(data.reshape(10, 300, 3))]
    methods += [lambda data: model.mixture_.regress([0], data.reshape(10, 300, 3)[..., :1])[1]]
    methods += [lambda data, i=i: model.mixture_.regress([0], data[:, :1])[i] for i in (0, 1)]
    for method in methods:
        with dask.config.set(
            scheduler=lambda *data, **k: pytest.fail("The output was computed before compute().")
        ):
            actual = method(rows)
        expected = method(X.astype("f4"))
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_close(actual.compute(), expected, 1e-5)


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
def test_predict_output_is_assignable_to_dask_dataframe(scheduler, request):
    pandas, dataframe = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    if scheduler == "cluster":
        request.getfixturevalue("client")
    frame = pandas.DataFrame(X, columns=["a", "b", "c"])
    dask_frame = dataframe.from_pandas(frame, npartitions=4)
    model = fit_unconverged(GaussianMixture(**make_initial_settings(X)), dask_frame)
    labels, log_densities = model.predict(frame), model.score_samples(frame)
    dask_frame = dask_frame[dask_frame.a > 2]
    actual = dask_frame.assign(
        label=model.predict(dask_frame), density=model.mixture_.logpdf(dask_frame)
    ).compute()
    assert_close(actual.label, labels[frame.a > 2])
    assert_close(actual.density, log_densities[frame.a > 2])


def test_run_tasks_reduces_inside_backend_settings(monkeypatch):
    """CuPy adds on the current device, which `apply_settings` selects."""
    active_contexts, apply_settings = [], NUMPY.apply_settings

    @contextmanager
    def track_settings():
        with apply_settings():
            active_contexts.append(True)
            yield
            active_contexts.pop()

    class PartialSum(tuple):
        def __add__(self, other):
            return PartialSum([self[0] + other[0] * bool(active_contexts)])

    monkeypatch.setattr(NUMPY, "apply_settings", track_settings)
    with dask.config.set(scheduler="synchronous"):
        total = dask_.run_tasks(
            lambda _, i: PartialSum([np.array(i)]), None, [(i,) for i in range(20)], True
        )
    assert total[0] == sum(range(20))


def test_fit_rejects_masked_or_empty_chunks():
    with pytest.raises(ValueError, match="NaN"):
        GaussianMixture().fit(da.ma.masked_greater(da.from_array(X, 500), 5))
    with pytest.raises(ValueError, match="empty"):
        GaussianMixture().fit((rows := da.from_array(X, 500))[rows[:, 0] > 99])


@pytest.mark.only("cupy")
def test_fit_with_cupy_chunks(lib):
    rows = da.from_array(lib(X), (700, 3), asarray=False)
    model = GaussianMixture(3, random_state=0).fit(rows)
    expected = GaussianMixture(3, random_state=0).fit(X)
    assert_same_fit(model, expected, 1e-6, lib.to_numpy)
    assert_close(lib.to_numpy(model.predict(rows).compute()), expected.predict(X))


@pytest.mark.only("torch", "cupy", "torch-cuda")
def test_fit_with_chunks_on_another_device(lib):
    model = GaussianMixture(3, random_state=0, device=lib.device_name).fit(da.from_array(X, 700))
    assert_same_fit(model, GaussianMixture(3, random_state=0).fit(X), 1e-6)


@pytest.mark.slow
def test_fit_initializes_from_all_chunks_of_sorted_rows(client):
    X, labels = make_blobs(n=9000)
    rows = da.from_array(X, 2500)
    model = GaussianMixture(3, random_state=0).fit(rows)
    assert is_same_partition(model.predict(rows).compute(), labels)
    assert_same_fit(model, GaussianMixture(3, random_state=0).fit(X))
    search = GaussianMixtureSearch(
        (2, 3, 4), covariance_types=["tied"], n_init=1, tol=1e-2, random_state=0
    )
    assert search.fit(rows).best_params_["n_components"] == 3
    bayesian, expected = (
        BayesianGaussianMixture(3, random_state=0).fit(data) for data in (rows, X)
    )
    assert_same_fit(bayesian, expected)


def test_fit_recovers_from_killed_worker(client, monkeypatch):
    expected = fit_unconverged(GaussianMixture(**make_initial_settings(X)), X)
    step_counter, original = iter(range(99)), solver.run_safeguarded_step
    workers = set(client.scheduler_info()["workers"])

    def run_step_and_kill_worker(*args):
        if next(step_counter) == 3:
            processes = [nanny.process.process for nanny in client.cluster.workers.values()]
            client.sync(processes[0].kill)
        return original(*args)

    monkeypatch.setattr(solver, "run_safeguarded_step", run_step_and_kill_worker)
    assert_same_fit(
        fit_unconverged(GaussianMixture(**make_initial_settings(X)), da.from_array(X, 300) + 0),
        expected,
    )
    assert len(workers - set(client.scheduler_info()["workers"])) == 1


def test_partial_fit_warms_up_on_small_dask_batches():
    model, expected = GaussianMixture(3, random_state=0), GaussianMixture(3, random_state=0)
    for batch in np.split(X, 10):
        assert_same_fit(model.partial_fit(da.from_array(batch, 100)), expected.partial_fit(batch))
