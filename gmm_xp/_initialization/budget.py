"""The time and memory budget of the initialization search."""

import math
from typing import NamedTuple

from .._dataset.sampling import MIN_SAMPLE_ROWS
from .._em.truncation import MIN_TRUNCATED_COMPONENTS
from .._kernels.selection import DEFAULT_KERNELS, KernelSelector
from .._model.families import CovarianceFamily

MAX_CANDIDATES = 6
"""The maximum number of starts, or of moves in one round, that short EM runs compare."""

_BASE_ITERATIONS, _EXTRA_ITERATIONS, _MAX_EXTRA_NANOSECONDS = 3, 40, 2.5e8
"""The time limit of a search, in iterations of scikit-learn's EM on all rows: the base count, plus
the extra count, whose time is capped at `_MAX_EXTRA_NANOSECONDS`."""

_MAX_KERNEL_RATIO = 8
"""The time limit grows with the cost of an extension's kernel, up to this factor."""

MAX_SHORT_EM_STEPS = 12
"""The length of a short EM run. The budget is counted in such runs: a candidate needs two."""

_ROWS_PER_SQRT_N, _MAX_SQRT_ROWS = 60, 12_000
"""The sample has this many times √n rows, so that smaller clusters are detected in larger data."""

_ROWS_PER_COMPONENT, _ROWS_PER_FEATURE = 80, 10
"""The minimum sample size for each component, and for each feature of its covariance."""

_TILE_RATIO = 1.5
"""A tile's capacity is this many times the row count of an average component."""

_MAX_ENTRIES = 2**22
"""The maximum size of the sample, and of the working copies of a batch's parameters."""

_PARAMETER_COPIES = 8


class SearchBudget(NamedTuple):
    sample_size: int
    """The number of rows on which the search runs."""
    n_starts: int
    n_moves: int
    """In each round."""
    max_steps: float
    """The number of single-model EM steps after which no further round of moves begins."""
    tile_rows: int
    """The maximum number of a component's rows on which its splits are proposed."""


def _estimate_nanoseconds(
    family: CovarianceFamily,
    kernels: KernelSelector,
    row_count: float,
    k: int,
    d: int,
    is_baseline: bool,
) -> float:
    """Estimate the time of one model's iteration: in a batch, or by scikit-learn if `is_baseline`.

    The coefficients are fixed at those of one CPU core, so that a seed gives the same fit on every
    machine.
    """
    structure = family.structure
    factorizations = (
        (1 if structure.is_tied else k) * structure.is_dense * (0.3 * d**3 + 30 * d * d)
    )
    if is_baseline:
        # Only dense covariances take elementwise passes over the rows for each component.
        per_row = (
            0.24 * family.count_row_operations(d) + 4 * d / (1 if structure.is_dense else k) + 25
        )
        return row_count * k * per_row + factorizations + 1e5 * (4 + k)
    per_row = 0.12 * kernels.count_row_operations(family, d) + 8
    return row_count * k * per_row + 3 * factorizations + 60 * k * d


def compute_budget(
    family: CovarianceFamily, kernels: KernelSelector, n: int, k: int, d: int
) -> SearchBudget:
    """Compute the budget for data sets of n rows."""
    sample_size = k * max(_ROWS_PER_COMPONENT, _ROWS_PER_FEATURE * family.count_min_rows(d))
    sample_size = max(sample_size, int(min(_ROWS_PER_SQRT_N * n**0.5, _MAX_SQRT_ROWS)))
    sample_size = max(MIN_SAMPLE_ROWS, 8 * k, min(sample_size, _MAX_ENTRIES // d))
    # A weighted sample of most rows would contain duplicates.
    sample_size = n if n <= 1.5 * sample_size else sample_size
    baseline_time = _estimate_nanoseconds(family, kernels, n, k, d, True)
    time_limit = _BASE_ITERATIONS * baseline_time + min(
        _EXTRA_ITERATIONS * baseline_time, _MAX_EXTRA_NANOSECONDS
    )
    step_time, default_step_time = (
        _estimate_nanoseconds(family, selector, sample_size, k, d, False)
        for selector in (kernels, DEFAULT_KERNELS)
    )
    time_limit *= min(step_time / default_step_time, _MAX_KERNEL_RATIO)

    # Lengths are rounded, so that similar data sets have equal budgets and can share a batch.
    max_steps = 2 ** (math.floor(2 * math.log2(time_limit / step_time)) / 2)
    tile_rows = min(_TILE_RATIO / k, 1) * 2 ** (math.ceil(2 * math.log2(sample_size)) / 2)
    max_models = _MAX_ENTRIES // family.count_parameters(k, d)
    n_starts = min(
        int(max_steps / (2 * MAX_SHORT_EM_STEPS)), max_models // _PARAMETER_COPIES, MAX_CANDIDATES
    )
    n_starts, n_moves = max(n_starts, 1), max(n_starts, max_steps > MAX_SHORT_EM_STEPS)
    if k >= MIN_TRUNCATED_COMPONENTS:  # one move changes many components, and steps are truncated
        n_starts, n_moves, max_steps = 2, 1, math.inf
    if max_models < 4 or (n_starts == 1 and n < k * family.count_min_rows(d)):
        n_starts, n_moves = 1, 0  # too little memory, or too few rows to compare covariances
    sample_size = max(sample_size, MIN_SAMPLE_ROWS)
    return SearchBudget(
        sample_size, n_starts, int(n_moves), max_steps, 16 * math.ceil(tile_rows / 16)
    )
