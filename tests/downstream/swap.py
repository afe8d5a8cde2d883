"""A pytest plugin that replaces the estimators in `sklearn.mixture` with those of gmm_xp.

It also marks the scikit-learn tests that are expected to fail with them, with the reasons.
"""

import pytest
import sklearn.mixture

import gmm_xp

sklearn.mixture.GaussianMixture = gmm_xp.GaussianMixture
sklearn.mixture.BayesianGaussianMixture = gmm_xp.BayesianGaussianMixture

_MESSAGE_DIFFERS = "same error or warning, with a different message"
_USES_PRIVATE_API = "calls scikit-learn's private API"
EXPECTED_FAILURES = {
    "test_check_weights": _MESSAGE_DIFFERS,
    "test_check_means": _MESSAGE_DIFFERS,
    "test_check_precisions": _MESSAGE_DIFFERS,
    "test_bayesian_mixture_precisions_prior_initialisation": _MESSAGE_DIFFERS,
    "test_gaussian_mixture_fit_convergence_warning": _MESSAGE_DIFFERS,
    "test_compare_covar_type": _USES_PRIVATE_API,
    "test_gaussian_mixture_precisions_init": _USES_PRIVATE_API,
    "test_gaussian_mixture_all_init_does_not_estimate_gaussian_parameters": _USES_PRIVATE_API,
    "test_regularisation": "a singular covariance gives a usable model, not an error",
    "test_gaussian_mixture_raises_where_array_api_not_implemented": "all init_params are supported",
    "test_gaussian_mixture_precisions_init_diag": "a start at the maximum is returned unchanged",
}
FLAKY_TESTS = {
    "test_multiple_init": "assumes a default of n_init=1, but the default can outperform n_init=5",
    "test_init": "compares lower bounds that are equal up to rounding error",
}


def pytest_collection_modifyitems(items):
    for item in items:
        name = item.originalname
        if item.module.__name__.startswith("sklearn.") and name in EXPECTED_FAILURES | FLAKY_TESTS:
            reason = (EXPECTED_FAILURES | FLAKY_TESTS)[name]
            item.add_marker(pytest.mark.xfail(reason=reason, strict=name in EXPECTED_FAILURES))
