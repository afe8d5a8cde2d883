"""The first cases of the sweep. `python -m tests.sweep` runs thousands."""

import pickle
from dataclasses import replace

import pytest

from .. import sweep_errors
from ..sweep import (
    KNOWN_FAILURES,
    Case,
    add_factors,
    add_option,
    check_case,
    draw_case,
    fit_case,
    make_table,
)

TINY_CASE = Case(
    0, "default", "full", "none", False, "float64", "sum column", "equal spheres", (10, 10), 2
)
SMALL_CASES = [case for case in map(draw_case, range(150, 300)) if case.k == 2 and case.d <= 10][
    :10
]
BASE_CASES = [draw_case(seed) for seed in range(150) if ("base", seed) not in KNOWN_FAILURES]
OPTION_CASES = [
    case for case in map(add_option, map(draw_case, range(120))) if case.option != "none"
]
FACTOR_CASES = [
    add_factors(case)
    for case in map(draw_case, range(70))
    if case.d * sum(case.sizes) < 8000 and ("factors", case.seed) not in KNOWN_FAILURES
]


def mark_slow_cases(cases):
    """Mark all but the first third of `cases` as slow."""
    n_default = len(cases) // 3
    slow_cases = [pytest.param(case, marks=pytest.mark.slow) for case in cases[n_default:]]
    return [*cases[:n_default], *slow_cases]


def format_case_id(case):
    fields = (case.seed, case.estimator, case.covariance_type, case.perturbation, case.option)
    return "-".join(map(str, fields)).replace(" ", "_")


@pytest.mark.only("numpy", "torch", "cupy", "torch-cuda")
@pytest.mark.parametrize("case", mark_slow_cases(BASE_CASES), ids=format_case_id)
def test_fit_on_sweep_case(lib, case):
    check_case(case, lib)


@pytest.mark.only("numpy", "torch-cuda")
@pytest.mark.parametrize("case", mark_slow_cases(OPTION_CASES), ids=format_case_id)
def test_fit_on_sweep_case_with_noise_fixed_weights_or_labels(lib, case):
    check_case(case, lib)


@pytest.mark.only("numpy", "torch-cuda")
@pytest.mark.parametrize("seed", mark_slow_cases(range(1, 20)))
def test_fit_on_sweep_case_with_measurement_cov(lib, seed):
    sweep_errors.check_case(seed, lib)


@pytest.mark.only("numpy", "torch-cuda")
@pytest.mark.parametrize("case", mark_slow_cases(FACTOR_CASES), ids=format_case_id)
def test_fit_on_sweep_case_with_factor_covariance(lib, case):
    check_case(case, lib)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", [128, 332, 403])
def test_fit_factor_covariance_with_fill_value_or_sum_column(lib, seed):
    check_case(add_factors(draw_case(seed)), lib)


@pytest.mark.only("strict")
@pytest.mark.parametrize("case", SMALL_CASES, ids=format_case_id)
def test_fit_on_small_sweep_case_with_array_api_strict(lib, case):
    check_case(case, lib)


@pytest.mark.only("jax")
@pytest.mark.parametrize(
    "case", [TINY_CASE, replace(TINY_CASE, seed=1, estimator="bayesian")], ids=format_case_id
)
@pytest.mark.slow_on_jax
def test_fit_on_tiny_sweep_case_with_jax(lib, case):
    check_case(case, lib)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", [2736, 10977, 11130])
def test_partial_fit_refits_short_stream_frequently(lib, seed):
    check_case(draw_case(seed), lib)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", [600865, 601146])
def test_fit_does_not_split_clusters_into_small_shrunk_components(lib, seed):
    check_case(draw_case(seed), lib)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", [302452, 7557, 800699], ids=["wide", "roundoff", "constant"])
@pytest.mark.slow
def test_partial_fit_detects_late_cluster_in_long_stream(lib, seed):
    check_case(replace(draw_case(seed), estimator="sorted stream"), lib)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("seed", [203722])
def test_search_fit_with_count_weights_and_fewer_rows_than_features(lib, seed):
    check_case(draw_case(seed), lib)


@pytest.mark.only("numpy")
@pytest.mark.filterwarnings("ignore::gmm_xp.DegenerateFitWarning")
def test_partial_fit_on_short_stream_with_fill_value_is_picklable(lib):
    case = draw_case(70440)
    model = fit_case(case, make_table(case), lib)
    assert (pickle.loads(pickle.dumps(model)).means_ == model.means_).all()
