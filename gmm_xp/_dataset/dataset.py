"""Validate the data before a fit, and compute its means, variances and weight totals."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, SupportsIndex, TypeVar

import numpy as np

from .._backend import NUMPY, Array, Backend, DType, NumPyArray, match_float_dtype, move_array
from .._model.parameters import SufficientStatistics
from .._model.pytree import take_on_device, tree_map
from .._model.structure import DENSE, DIAGONAL
from .blocks import Block, BlockPreprocessing, Call, Task, build_design_matrix
from .rounding_residue import (
    ResidueOptions,
    compute_max_magnitudes,
    find_negligible_columns,
    is_tiny,
)
from .row_source import Rows
from .rows import ArrayRows
from .validation import build_overflow_error, has_missing, name_columns_in_errors
from .weights import SampleSize, WeightTotals, compute_weight_totals, measure_sample_size


class SourceInfo(NamedTuple):
    """The backend, dtype and column labels of the user's array."""

    backend: Backend
    dtype: DType
    """The dtype of the results, on `backend`."""
    columns: Sequence[str | int] | None = None
    """The column labels, if the input is a data frame."""

    def format_column_name(self, j: SupportsIndex) -> str:
        return str(j) if self.columns is None else repr(self.columns[int(j)])


class TiedValues(NamedTuple):
    """The most frequent values of each column. Each field is (g, d, v)."""

    values: Array
    widths: Array
    """The dequantization width of each value; 0 if the value is not tied."""


class ColumnProfile(NamedTuple):
    """Robust summaries of each column, from a sample of the rows. Fields are (g, d) by default."""

    median: Array
    center: Array
    """The quantile nearest to 0. Subtracting it loses no significant digits in any row."""
    scale: Array
    """The variance, or a local variance where distant clusters or outliers dominate it."""
    ridge: Array
    """The variance added to the column if a covariance is singular."""
    quantization_step: Array
    """The quantization step of a rounded column; 0 for any other column."""
    min_difference: Array
    """The smallest distance between two distinct values."""
    tied_fraction: Array
    """The fraction of the values that repeat another."""
    quantiles: Array
    """(g, d, 17), equally spaced from the minimum to the maximum."""
    ties: TiedValues | None = None
    """None if no column has a tied value."""


_PER_DATASET_FIELDS = (
    *("center", "means", "variances", "n_rows", "n_effective", "sample_size", "mean_weight"),
    *("observed_fraction", "has_constant", "origin", "profile", "ignored_columns"),
)


@dataclass
class Dataset:
    """Validated rows of g data sets, and their summary statistics. Weights have a mean of 1."""

    rows: Rows
    source: SourceInfo
    center: Array
    """(g, d): a point within the data, subtracted from the rows before sums are accumulated."""
    means: Array
    variances: Array
    """(g, d); exactly 0 for a column that is constant or contains only rounding residue."""
    n_rows: NumPyArray
    """(g,): the number of rows with positive weight and an observed value; also their total
    weight."""
    n_effective: NumPyArray
    """(g,): the number of independent rows, which determines the regularization. It is Kish's size
    until `assign_effective_sample_size` accounts for counts, duplicates and histograms."""
    sample_size: NumPyArray
    """(g,): the number of observations, for the criteria, the Bayesian priors and resampling."""
    mean_weight: NumPyArray
    """(g,): the mean of `sample_weight` before normalization."""
    observed_fraction: NumPyArray
    """(g, d): the weighted fraction of non-missing values in each column."""
    has_constant: NumPyArray
    """(g,): whether some column has a variance of 0."""
    has_missing: bool
    origin: NumPyArray | None
    """(g, d): the offset subtracted from float64 rows for a device without float64."""
    ignored_columns: NumPyArray | None = None
    """(g, d): mask of the non-constant columns that are small enough to count as rounding
    residue."""
    in_memory: bool = False
    """Whether the rows are one preprocessed array on the device, in the accumulation dtype."""
    force_unequal_weights: bool = False
    """Whether the positive weights differ. If False, `n_effective` may still imply that they do."""
    has_count_weights: bool = True
    """Whether `sample_weight` is None or holds counts, as opposed to survey weights."""
    is_histogram: bool = False
    """Whether the rows are the bins of a histogram."""

    is_reduced: bool = False
    """Whether constant and collinear columns have been dropped."""

    is_exact: bool = True
    """Whether values are free of measurement error, so that equal values indicate a tie."""
    extra_bytes: int = 0
    """Size per row of the arrays in `Block.extras`."""
    discount_offsets: Callable[[Backend, Block, Array], Array] | None = None
    """Returns divisors (d, m) for the squared offsets that decide a row's sampling probability."""
    extensions: tuple[Any, ...] = ()
    """The fit's extensions that the rows require, such as the one for missing values."""
    profile: ColumnProfile | None = None
    """Set by `get_column_profile`, and inherited by samples."""
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False)
    """Results of the functions decorated with `cache_on_dataset`."""

    @cached_property
    def backend(self) -> Backend:
        return self.rows.thread_pool.backend

    @cached_property
    def n_datasets(self) -> int:
        return self.n_rows.size

    @cached_property
    def max_n_rows(self) -> float:
        return float(self.n_rows.max())

    @cached_property
    def n_features(self) -> int:
        return self.center.shape[1]

    @property
    def row_bytes(self) -> int:
        """The approximate size of a copy of one row and its extras."""
        return 8 * (self.n_features + 4) + self.extra_bytes

    @cached_property
    def dtype(self) -> DType:
        """The dtype of the results, on the compute backend."""
        return match_float_dtype(self.source.dtype, self.source.backend, self.backend)

    @cached_property
    def has_unequal_weights(self) -> NumPyArray:
        return (self.n_effective > 1.001 * self.n_rows) | self.force_unequal_weights

    @property
    def arrays(self) -> Block:
        """All rows as one block. Requires `ArrayRows`."""
        assert isinstance(self.rows, ArrayRows)
        return self.rows.arrays

    @cached_property
    def row_weight(self) -> Array:
        """(g,): the weight of one of the `n_effective` observations."""
        return self.backend.from_host(self.n_rows / self.n_effective)

    @cached_property
    def total_weight(self) -> Array:
        """(g,): `n_rows`, on the device."""
        return self.backend.from_host(self.n_rows, self.backend.accumulation_dtype)

    @cached_property
    def second_moments(self) -> Array:
        """(g, 1, d, d): the weighted sum of (x − center)(x − center)ᵀ."""
        return compute_second_moments(self.rows, self.center)

    def convert_points(self, values: Array) -> Array:
        """Convert points (1, k, d) from any library to this backend, and subtract `origin`."""
        if self.origin is not None:
            values = move_array(values, NUMPY, np.float64) - self.origin[:, None, :]
        return move_array(values, self.backend, self.backend.accumulation_dtype)

    def convert_parameters(self, log_weights: Array, means: Array, *matrices: Array) -> list[Array]:
        """Convert a model's arrays from any library to this backend and origin. None stays None."""
        backend = self.backend
        log_weights, *converted = (
            array if array is None else move_array(array, backend, backend.accumulation_dtype)
            for array in (log_weights, *matrices)
        )
        return [log_weights, means if means is None else self.convert_points(means), *converted]

    def take(self, dataset_indices: NumPyArray) -> "Dataset":
        """Select the data sets with the indices `sets`."""
        if dataset_indices.size == self.n_datasets:
            return self
        rows = self.rows
        assert isinstance(rows, ArrayRows)

        def take_datasets(array: Any) -> Any:
            return array if isinstance(array, bool) else take_on_device(array, dataset_indices)

        arrays = {name: value for name, value in vars(self).items() if name in _PER_DATASET_FIELDS}
        return replace(
            self,
            rows=replace(
                rows,
                arrays=tree_map(take_datasets, rows.arrays),
                preprocessing=tree_map(take_datasets, rows.preprocessing),
            ),
            **{name: tree_map(take_datasets, value) for name, value in arrays.items()},
        )


P = ParamSpec("P")
R = TypeVar("R")


def cache_on_dataset(
    function: Callable[Concatenate[Dataset, P], R],
) -> Callable[Concatenate[Dataset, P], R]:
    """Store the results of `function` in its first argument. Other arguments must be hashable."""

    @wraps(function)
    def cached_function(data: Dataset, /, *args: P.args, **kwargs: P.kwargs) -> R:
        key = (function, *args, *kwargs.items())
        if key not in data.cache:
            data.cache[key] = function(data, *args, **kwargs)
        return data.cache[key]

    return cached_function


def share_cached_result(
    function: Callable[[Dataset], Any], source: Dataset, target: Dataset
) -> None:
    """Make a `cache_on_dataset` function return its result on `source` for `target` too."""
    target.cache[(inspect.unwrap(function),)] = function(source)


def _sum_second_moments(backend: Backend, block: Block, center: Array) -> tuple[Array]:
    offsets = build_design_matrix(
        backend,
        block.x,
        backend.cast(center, backend.accumulation_dtype),
        backend.accumulation_dtype,
    )[:, None, 1:, :]
    if block.weights is not None:
        offsets = offsets * backend.xp.sqrt(block.weights)[:, None, None, :]
    return (DENSE.compute_gram(backend, offsets),)


def compute_second_moments(rows: Rows, center: Array) -> Array:
    return rows.reduce(Task(Call(_sum_second_moments, (center,)), 16 * (center.shape[1] + 1)))[0]


def _compute_column_moments(backend: Backend, block: Block, has_nan: bool) -> SufficientStatistics:
    """Compute statistics with one univariate component per column, since their counts differ."""
    xp = backend.xp
    x = build_design_matrix(backend, block.x, None, backend.accumulation_dtype)[:, 1:, :]
    n_datasets, d, m = x.shape
    weights = (backend.full((n_datasets, m), 1.0) if block.weights is None else block.weights)[
        ..., None
    ]
    counts = xp.broadcast_to(backend.accumulate_row_sums(weights[..., 0])[:, None], (n_datasets, d))
    if has_nan:
        observed_mask = backend.cast(~xp.isnan(x), backend.accumulation_dtype)
        x, counts = xp.where(xp.isnan(x), 0.0, x), backend.matmul(observed_mask, weights)[..., 0]
    origins = backend.matmul(x, weights) / xp.where(counts > 0, counts, 1.0)[..., None]
    x -= origins
    if has_nan:
        x *= observed_mask
    first_moments = backend.matmul(x, weights)
    x *= x
    return SufficientStatistics.from_sums(
        backend, DIAGONAL, origins, counts, first_moments, backend.matmul(x, weights)
    )


def _reduce_column_moments(rows: Rows, d: int, has_nan: bool) -> NumPyArray:
    """Compute each column's total weight, mean and scatter over all blocks, as (3, g, d)."""
    backend = rows.thread_pool.backend
    statistics = rows.reduce(
        Task(Call(_compute_column_moments, (has_nan,)), 8 * (d + 2) * (1 + 2 * has_nan))
    )
    if statistics is None:
        raise ValueError("X is empty: it has 0 sample(s). Pass at least one row.")
    return backend.to_host(backend.jit_compile(_stack_moments)(backend, statistics)).astype(float)


def _stack_moments(backend: Backend, statistics: SufficientStatistics) -> Array:
    _, counts, means, scatter = statistics
    return backend.xp.stack([counts, means[..., 0], scatter[..., 0]])


def _normalize_weights(
    rows: Rows, shape: tuple[int, int], is_weighted: bool, has_nan: bool
) -> tuple[Rows, WeightTotals | None]:
    """Scale the weights to a mean of 1, and replace the values of zero-weight rows by 0."""
    if not (is_weighted or has_nan):
        return rows, None
    backend = rows.thread_pool.backend
    n_datasets, d = shape
    totals = compute_weight_totals(
        rows.replace_preprocessing(BlockPreprocessing(skip_all_missing=has_nan)), d
    )
    has_dropped_rows = bool(totals.n_dropped.any())
    scale = backend.from_host(1 / totals.mean)[:, None] if is_weighted else None
    fill_value = backend.full((n_datasets, 1, d), 0.0) if has_dropped_rows else None
    return rows.replace_preprocessing(
        BlockPreprocessing(scale, fill_value, has_nan and has_dropped_rows)
    ), totals


def compute_column_statistics(
    rows: Rows,
    shape: tuple[int, int],
    source: SourceInfo,
    is_weighted: bool,
    nan_advice: str | None,
    allow_empty_columns: bool = False,
    residue: ResidueOptions = ResidueOptions(),  # noqa: B008
) -> Dataset:
    """Validate `rows` and build their `Dataset`. `shape` is (g, d).

    NaN marks a missing value if `nan_advice` is None. Otherwise it raises a ValueError whose
    message ends with `nan_advice`.
    """
    backend, input_backend = rows.thread_pool.backend, source.backend
    n_datasets, d = shape
    is_float32 = source.dtype == input_backend.xp.float32
    is_downcast = not is_float32 and backend.accumulation_dtype == backend.xp.float32
    raw_rows = rows if is_downcast else rows.move_to_device()
    has_nan = False
    rows, totals = _normalize_weights(raw_rows, shape, is_weighted, has_nan)
    counts, means, scatter = _reduce_column_moments(rows, d, has_nan)
    if not np.isfinite(scatter).all():
        with name_columns_in_errors(source.columns):
            has_nan = has_missing(rows, d, nan_advice)
    if has_nan:
        rows, totals = _normalize_weights(raw_rows, shape, is_weighted, has_nan)
        counts, means, scatter = _reduce_column_moments(rows, d, has_nan)
    origin = np.zeros(shape)
    for _ in range(2 * is_downcast):  # each float32 pass finds seven more digits of the mean
        origin = origin + np.nan_to_num(means)
        rows = rows.replace_preprocessing(
            rows.preprocessing._replace(origin=move_array(origin[:, None, :], input_backend))
        )
        counts, means, scatter = _reduce_column_moments(rows, d, has_nan)
    if not (allow_empty_columns or counts.all()):
        column_names = ", ".join(
            map(source.format_column_name, np.flatnonzero(~counts.all(axis=0)))
        )
        raise ValueError(
            f"Column(s) [{column_names}] of X are wholly missing, so their parameters cannot be "
            "estimated. Drop them or, if later batches of a stream have values in them, pass a "
            "larger first batch."
        )
    variances = scatter / counts.clip(min=1e-30)
    is_negligible, is_ambiguous = find_negligible_columns(
        rows, means, variances, origin, is_float32, residue
    )
    min_second_moment = np.finfo(
        "f4" if backend.accumulation_dtype == backend.xp.float32 else "f8"
    ).tiny / backend.get_epsilon(backend.accumulation_dtype)
    may_underflow = variances + means**2 < min_second_moment
    if may_underflow.any() or not np.isfinite(variances).all():
        max_magnitudes = compute_max_magnitudes(rows, d)
        if (
            is_out_of_range := ~np.isfinite(variances)
            | (may_underflow & ~is_tiny(max_magnitudes, is_float32))
        ).any():
            raise build_overflow_error(
                source.format_column_name,
                is_out_of_range,
                max_magnitudes,
                backend.accumulation_dtype == backend.xp.float32,
            )
    variances[is_negligible] = 0
    center = backend.from_host(
        means.astype("f4") if is_float32 else means, backend.accumulation_dtype
    )
    if rows.preprocessing.fill_value is not None:
        rows = rows.replace_preprocessing(
            rows.preprocessing._replace(fill_value=center[:, None, :])
        )
    n_rows = counts[:, 0] if totals is None else totals.n_rows
    mean_weight = np.ones(n_datasets) if totals is None else totals.mean
    size = (
        measure_sample_size(rows, d, n_rows, mean_weight)
        if is_weighted
        else SampleSize(n_rows, n_rows, np.ones(n_datasets, bool))
    )
    return Dataset(
        rows,
        source,
        center,
        means=backend.from_host(means),
        variances=backend.from_host(variances),
        n_rows=n_rows,
        n_effective=size.kish_size,
        sample_size=size.n_observations,
        force_unequal_weights=bool((n_rows > 1.001 * size.kish_size).any()),
        has_count_weights=bool(size.has_count_weights.all()),
        mean_weight=mean_weight,
        observed_fraction=counts / n_rows[:, None],
        has_constant=is_negligible.sum(axis=1) > 0,
        has_missing=has_nan,
        origin=origin if is_downcast else None,
        ignored_columns=is_ambiguous if is_ambiguous.any() else None,
    )
