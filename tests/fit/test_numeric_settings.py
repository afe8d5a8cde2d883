"""A fit with numeric settings skips the column analysis of the default fit."""

from unittest import mock

import numpy as np
import pytest

from gmm_xp import DegenerateFitWarning, GaussianMixture
from gmm_xp._preprocessing import column_profile, duplicate_rows

from ..support import COVARIANCE_TYPES, make_blobs

SETTINGS = {"reg_covar": 1e-6, "tol": 1e-3, "n_init": 1, "random_state": 0}


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_fit_with_numeric_settings_skips_column_profile(lib, covariance_type):
    X, _ = make_blobs()
    X = np.c_[X, np.zeros(len(X))].repeat(2, axis=0)  # a constant column, and duplicate rows
    with (
        mock.patch.object(column_profile, "_profile_sample", side_effect=AssertionError),
        mock.patch.object(duplicate_rows, "_sort_rows", side_effect=AssertionError),
    ):
        model = GaussianMixture(3, covariance_type=covariance_type, **SETTINGS).fit(lib(X))
    assert model.converged_


def test_fit_with_numeric_settings_reports_point_mass_without_tie_widths(lib):
    X, labels = make_blobs()
    X = np.c_[np.zeros(len(X)), X, np.where(labels == 0, 50.0, X[:, 0])]
    with (
        mock.patch.object(column_profile, "find_tied_values", side_effect=AssertionError),
        pytest.warns(DegenerateFitWarning, match=r"share the value 50 in column 3\."),
    ):
        GaussianMixture(3, covariance_type="diag", **SETTINGS).fit(lib(X))
