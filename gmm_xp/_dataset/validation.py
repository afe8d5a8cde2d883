"""Check the rows for non-finite and out-of-range values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .blocks import Block, Call, Task
from .row_source import Rows


def _count_non_finite(backend: Backend, block: Block) -> tuple[Array, ...]:
    x = backend.cast(block.x, backend.accumulation_dtype)
    masks = backend.xp.isnan(x), backend.xp.isinf(x)
    return tuple(
        backend.xp.sum(backend.cast(mask, backend.accumulation_dtype), axis=(0, 1))
        for mask in masks
    )


class NonFiniteError(ValueError):
    """Has the arguments (template, column): a message with the field `{column}`, and its value."""

    def __str__(self) -> str:
        return self.args[0].replace("{column}", repr(self.args[1]))


@contextmanager
def name_columns_in_errors(columns: Sequence[str | int] | None) -> Iterator[None]:
    """Replace the column index in a `NonFiniteError` by its label, unless `columns` is None."""
    try:
        yield
    except NonFiniteError as error:
        template, column = error.args
        error.args = template, column if columns is None else columns[column]
        raise


def _build_non_finite_error(description: str, counts: NumPyArray, advice: str) -> NonFiniteError:
    return NonFiniteError(
        f"X contains {description} in {counts.sum():.0f} value(s), the first of them in column "
        f"{{column}}. {advice}",
        int(counts.nonzero()[0][0]),
    )


def has_missing(rows: Rows, d: int, nan_advice: str | None) -> bool:
    """Test for NaN values. Raise for infinity, and for NaN unless `nan_advice` is None."""
    backend = rows.thread_pool.backend
    nan_counts, inf_counts = backend.to_host(
        backend.xp.stack(rows.reduce(Task(Call(_count_non_finite), 24 * d)))
    )
    if inf_counts.any():
        raise _build_non_finite_error(
            "infinity, or values too large for its dtype,",
            inf_counts,
            "Remove those rows or replace the values.",
        )
    if nan_counts.any() and nan_advice is not None:
        raise _build_non_finite_error("NaN (missing or masked)", nan_counts, nan_advice)
    return bool(nan_counts.any())


def build_overflow_error(
    format_column_name: Callable[[int], str],
    is_out_of_range: NumPyArray,
    scales: NumPyArray,
    is_float32: bool,
) -> ValueError:
    """Build the error for the columns in `is_out_of_range` (g, d), with spread `scales`."""
    dataset_index = is_out_of_range.any(axis=1).argmax()
    columns = np.flatnonzero(is_out_of_range[dataset_index])
    exponents = (
        np.nan_to_num(-np.log10(scales[dataset_index]), posinf=0, neginf=0).round().astype(int)
    )
    advice = ", ".join(f"column {format_column_name(j)} by 1e{exponents[j]}" for j in columns[:5])
    suffix = f" and {columns.size - 5} more columns similarly" if columns.size > 5 else ""
    return ValueError(
        f"A variance or a precision of X overflows {'float32' if is_float32 else 'float64'}. "
        f"Rescale X: multiply {advice}{suffix}" + (", or use float64." if is_float32 else ".")
    )
