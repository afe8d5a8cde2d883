"""Tests of behavior that packages written for scikit-learn's mixtures depend on."""

import numpy as np
import pytest
from sklearn import mixture

from gmm_xp import (
    BayesianGaussianMixture,
    DegenerateFitWarning,
    GaussianMixture,
    GaussianMixtureSearch,
    fit_many,
)

from ..support import (
    assert_close,
    compute_log_joint,
    fit_unconverged,
    get_parameters,
    make_blobs,
    make_overlapping,
    parametrize_dtype,
    parametrize_type,
)

X = make_overlapping(200)
parametrize_estimator = pytest.mark.parametrize(
    "estimator", [GaussianMixture, BayesianGaussianMixture]
)


def seed_numpy(seed):
    np.random.seed(seed)  # noqa: NPY002


@pytest.mark.parametrize(
    "draw_values",
    [
        lambda: GaussianMixture(3, init_params="random", max_iter=0).fit(X).means_,
        lambda: BayesianGaussianMixture(3, init_params="random", max_iter=0).fit(X).means_,
        lambda: fit_many(GaussianMixture(3, init_params="random", max_iter=0), [X])[0].means_,
        lambda: GaussianMixtureSearch([3], init_params="random", max_iter=0).fit(X).mixture_.means,
        lambda: GaussianMixture().fit(X).sample(3)[0],
        lambda: GaussianMixture().fit(X).mixture_.sample(3),
    ],
)
def test_random_state_none_uses_numpy_global_seed(draw_values):
    seed_numpy(1)
    first, second = draw_values(), draw_values()
    seed_numpy(1)
    assert (draw_values() == first).all()
    assert (second != first).any()


def test_isinstance_matches_only_corresponding_sklearn_class():
    class Subclass(GaussianMixture):
        pass

    sklearn_classes = mixture.GaussianMixture, mixture.BayesianGaussianMixture
    models = GaussianMixture(), Subclass(), BayesianGaussianMixture()
    actual = [
        [isinstance(model, sklearn_class) for sklearn_class in sklearn_classes] for model in models
    ]
    assert actual == [[True, False], [True, False], [False, True]]
    assert not [
        base
        for model in models
        for base in type(model).__mro__
        if "sklearn.mixture" in base.__module__
    ]


def test_to_sklearn_with_patched_sklearn_class(monkeypatch):
    sklearn_class = mixture.GaussianMixture
    monkeypatch.setattr(mixture, "GaussianMixture", GaussianMixture)
    assert type(GaussianMixture().fit(X).to_sklearn()) is sklearn_class


@parametrize_type
@pytest.mark.parametrize(
    "model",
    [
        GaussianMixture(),
        BayesianGaussianMixture(),
        BayesianGaussianMixture(weight_concentration_prior_type="dirichlet_distribution"),
    ],
    ids=["maximum_likelihood", "dirichlet_process", "dirichlet_distribution"],
)
def test_estimate_methods_match_sklearn(lib, model, covariance_type):
    model.set_params(
        n_components=3, covariance_type=covariance_type, n_init=1, max_iter=3, random_state=0
    )
    sklearn_model = fit_unconverged(model, lib(X)).to_sklearn()
    # For the outlier, the responsibilities underflow but their logarithms do not.
    rows = np.concatenate([X, 100 * X[:1]])
    assert_close(lib.to_numpy(model._estimate_log_weights()), sklearn_model._estimate_log_weights())
    for method_name in ("_estimate_log_prob", "_estimate_weighted_log_prob"):
        assert_close(
            lib.to_numpy(getattr(model, method_name)(lib(rows))),
            getattr(sklearn_model, method_name)(rows),
        )
    for method_name in ("_estimate_log_prob_resp", "_e_step"):
        pairs = zip(
            getattr(model, method_name)(lib(rows)),
            getattr(sklearn_model, method_name)(rows),
            strict=True,
        )
        for actual, expected in pairs:
            assert_close(lib.to_numpy(actual), expected)
    if isinstance(model, GaussianMixture):
        assert model._n_parameters() == sklearn_model._n_parameters()


@parametrize_type
def test_estimate_log_prob_marginalizes_missing_values(covariance_type, rng):
    X_missing = np.where(rng.random(X.shape) < 0.2, np.nan, X)
    model = GaussianMixture(
        2, covariance_type=covariance_type, missing="marginalize", random_state=0
    ).fit(X)
    expected = compute_log_joint(X_missing, *get_parameters(model))
    assert_close(model._estimate_weighted_log_prob(X_missing), expected)
    assert_close(model._estimate_log_prob(X_missing), expected - np.log(model.weights_))


@parametrize_estimator
@pytest.mark.parametrize(
    "hook", ["_m_step", "_e_step", "_initialize", "_initialize_parameters", "_estimate_log_prob"]
)
def test_init_subclass_rejects_override_of_unused_hook(estimator, hook):
    namespace = {hook: lambda self, *args: None}
    with pytest.raises(TypeError, match=f"Subclass overrides {hook},"):
        type("Subclass", (estimator,), namespace)
    with pytest.raises(TypeError, match=f"Subclass overrides {hook},"):
        type("Subclass", (type("Mixin", (), namespace), estimator), {})


def test_aic_uses_overridden_n_parameters():
    class Subclass(GaussianMixture):
        def _n_parameters(self):
            return 7

    model = Subclass().fit(X)
    assert_close(model.aic(X), 14 - 2 * len(X) * model.score(X))


@pytest.mark.parametrize(
    "model",
    [GaussianMixture(), BayesianGaussianMixture(), GaussianMixtureSearch([1])],
    ids=repr,
)
def test_predict_warns_at_caller_on_feature_name_mismatch(model):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X, columns=["a", "b", "c"])
    for unnamed in (X, pandas.DataFrame(X)):
        for method in (model.predict, model.score):
            model.fit(frame)
            method(frame)
            with pytest.warns(UserWarning, match="X does not have valid feature names") as caught:
                method(unnamed)
            assert [warning.filename for warning in caught] == [__file__]
            model.fit(unnamed)
            method(X)
            with pytest.warns(UserWarning, match="X has feature names"):
                method(frame)
    with pytest.raises(ValueError, match="order differs"):
        model.predict(pandas.DataFrame(X)[[1, 0, 2]])


@parametrize_type
@pytest.mark.parametrize("n_init", ["auto", 3])
def test_fit_predict_labels_are_independent_of_seed(lib, covariance_type, n_init):
    rows, labels = make_blobs([[12, 0], [-12, 5], [0, -12]], sd=[1, 0.5, 2])
    for seed in range(3):
        model = GaussianMixture(
            3, covariance_type=covariance_type, n_init=n_init, random_state=seed
        )
        assert (lib.to_numpy(model.fit_predict(lib(rows))) == np.array([2, 0, 1])[labels]).all()
    if covariance_type != "tied":
        variances = get_parameters(model, lib.to_numpy)[2][:, 0, 0]
        assert variances.argsort().tolist() == [0, 2, 1]


@parametrize_dtype
@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
@pytest.mark.parametrize("first_feature", [[0.3] * 4, [1e4 + 0.1] * 4, [0.1, 0.1, 0.7, 0.7]])
def test_fit_orders_by_next_feature_when_means_tie_within_rounding(first_feature, dtype):
    rows, labels = make_blobs([[0], [20], [40], [60]])
    rows = np.column_stack([np.array(first_feature)[labels], rows]).astype(dtype)
    for seed in range(4):
        assert (GaussianMixture(4, random_state=seed).fit_predict(rows) == labels).all()


def test_fit_many_search_and_partial_fit_sort_components():
    rows, labels = make_blobs([[-12, 5], [0, -12], [12, 0]], n=700)
    for seed in range(3):
        model = GaussianMixture(3, random_state=seed)
        assert (fit_many(model, [rows, -rows])[1].predict(-rows) == 2 - labels).all()
        search = GaussianMixtureSearch([3], covariance_types="tied", random_state=seed)
        assert (search.fit_predict(rows) == labels).all()
        for batch in (rows, rows[::10]):
            online_model = GaussianMixture(3, random_state=seed).partial_fit(batch)
            assert (online_model.predict(rows) == labels).all()


def test_fit_preserves_order_of_user_initialization():
    centers = [[12, 0], [-12, 5], [0, -12]]
    rows, labels = make_blobs(centers)
    assert (GaussianMixture(3).fit_predict(rows, labels_init=labels) == labels).all()
    model = GaussianMixture(3, means_init=centers, warm_start=True)
    assert (model.fit_predict(rows) == labels).all()
    assert (model.set_params(means_init=None).fit_predict(rows) == labels).all()


def test_fit_warning_reports_sorted_component_index():
    rows, _ = make_blobs([[-20], [0], [20]], sd=[1, 1, 0])
    for seed in range(4):
        with pytest.warns(DegenerateFitWarning, match="Component 2 is a point mass.* value 20 "):
            GaussianMixture(3, random_state=seed).fit(rows)
