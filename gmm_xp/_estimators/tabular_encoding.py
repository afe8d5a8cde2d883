"""Infer the kind of each column, and convert tables to numbers and category codes and back."""

from collections import defaultdict
from decimal import Decimal
from numbers import Number, Real
from typing import Any, NamedTuple

import numpy as np

from .._backend import NumPyArray
from .._columns import resolve_feature_indices
from .._extensions.power_transform.estimation import compute_shift
from .tabular_frames import Column, ColumnType, get_float_range, get_integer_range

MISSING, UNSEEN = -1, -2
"""The codes of a missing cell, and of a category that the training data did not have."""

_MAX_DISTINCT_FRACTION, _MIN_IDENTIFIER_COUNT = 0.5, 10
"""A column with more categories than this fraction of its cells and this count is an identifier."""

_MIN_POSITIVE_VALUES = 3
"""A column with fewer distinct positive values has too few to estimate a power from."""

_POINT_MASS_RATIO = 3
"""Zero is a point mass if it is over this many times as frequent as any other value."""


class Encoding(NamedTuple):
    """How one column is modeled, as plain values that can be saved."""

    categories: list[Any] | None = None
    """None for a numeric column."""
    is_whole: bool = False
    minimum: float = 0.0
    """Of the training values."""
    shift: float = 0.0
    """Of the Box-Cox transform; 0 if the column cannot have one."""
    has_zero_mass: bool = False
    """Whether zero has a probability of its own. The Gaussian then describes the other values."""
    is_constant: bool = False
    float_dtype: str = "float64"
    """The dtype to which the training data had rounded any floats among `categories`."""

    @property
    def has_labels(self) -> bool:
        """Whether any category is neither a number nor a boolean."""
        return not all(isinstance(category, Number) for category in self.categories or ())


class EncodedRows(NamedTuple):
    numbers: NumPyArray
    """(n, d): the numeric columns, with NaN for a missing cell and for a point mass at zero."""
    codes: NumPyArray
    """(n, c): the categorical columns, and then whether each column with a zero mass is 0."""

    def take_rows(self, indices: NumPyArray | slice) -> "EncodedRows":
        return EncodedRows(self.numbers[indices], self.codes[indices])

    def find_observed_rows(self) -> NumPyArray:
        """Return a mask of the rows that have any value."""
        return ~np.isnan(self.numbers).all(axis=1) | (self.codes != MISSING).any(axis=1)


def _find_used_cells(column: Column, weights: NumPyArray | None) -> NumPyArray:
    return ~column.is_missing if weights is None else ~column.is_missing & (weights > 0)


def _is_binary(column: Column, weights: NumPyArray | None) -> bool:
    """Whether a numeric column has exactly two values, both whole.

    The dtype is not tested, since pandas and NumPy store integers with missing cells as floats.
    """
    values = column.to_numbers()[_find_used_cells(column, weights)]
    if not values.size or (low := values.min()) == (high := values.max()):
        return False
    return bool(low % 1 == high % 1 == 0 and ((values == low) | (values == high)).all())


def resolve_categorical_mask(
    option: Any, columns: list[Column], weights: NumPyArray | None
) -> list[bool]:
    """Convert the parameter `categorical_features` to one boolean per column."""
    if isinstance(option, str) and option == "from_dtype":
        return [column.is_categorical or _is_binary(column, weights) for column in columns]
    if option is not None and np.ndim(option) != 1:
        raise ValueError(
            "The 'categorical_features' parameter must be 'from_dtype', None, or a list of names, "
            f"indices or booleans. Got {option!r} instead."
        )
    features, d = [] if option is None else np.array(option, object).tolist(), len(columns)
    if features and all(isinstance(feature, bool | np.bool_) for feature in features):
        if len(features) != d:
            raise ValueError(
                f"categorical_features is a mask of length {len(features)}, but X has {d} columns."
            )
        return list(map(bool, features))
    names = [str(column.type.name) for column in columns]
    try:
        indices = resolve_feature_indices(features, d, names) if features else []
    except ValueError as error:
        raise ValueError(f"Invalid categorical_features: {error}") from None
    return [j in indices for j in range(d)]


def _find_categories(column: Column, is_used: NumPyArray, observation_count: float) -> list[Any]:
    values, indices = column.factorization
    distinct = {values[i] for i in np.flatnonzero(np.bincount(indices[is_used])).tolist()}
    if len(distinct) > max(_MIN_IDENTIFIER_COUNT, _MAX_DISTINCT_FRACTION * observation_count):
        raise ValueError(
            f"Column {column.type.name!r} of X has {len(distinct):,} categories in "
            f"{observation_count:,.0f} cells, like an identifier or free text. Drop it, or group "
            "its values into fewer categories."
        )
    if (declared := column.type.declared_categories) is not None:
        return [category for category in declared if category in distinct]
    categories = [value.item() if isinstance(value, np.generic) else value for value in distinct]
    categories = [int(c) if isinstance(c, Decimal) and c % 1 == 0 else c for c in categories]
    return sorted(categories, key=lambda value: (isinstance(value, str), value))


def infer_encoding(
    column: Column, is_categorical: bool, weights: NumPyArray | None, allows_transform: bool
) -> Encoding:
    """Infer the encoding from the observed cells with a positive weight."""
    is_used = _find_used_cells(column, weights)
    if not is_used.any():
        raise ValueError(
            f"Column {column.type.name!r} of X is wholly missing, so its parameters cannot be "
            "estimated. Drop it."
        )
    weights = None if weights is None else weights[is_used]
    if is_categorical:
        count = max(is_used.sum(), 0 if weights is None else weights.sum())
        return Encoding(_find_categories(column, is_used, count), float_dtype=column.float_dtype)
    values = column.to_numbers()[is_used]
    minimum, is_whole = float(values.min()), bool((values == values.round()).all())
    encoding = Encoding(None, is_whole, minimum, is_constant=bool(minimum == values.max()))
    if not (allows_transform and minimum >= 0):
        return encoding
    distinct, counts = np.unique(values, return_counts=True)
    if np.count_nonzero(distinct) < _MIN_POSITIVE_VALUES:
        return encoding
    if weights is not None:
        counts = np.bincount(distinct.searchsorted(values), weights)
    has_zero_mass = bool(distinct[0] == 0 and counts[0] > _POINT_MASS_RATIO * counts[1:].max())
    shift = compute_shift(distinct[int(has_zero_mass) :])
    return encoding._replace(shift=shift, has_zero_mass=has_zero_mass)


def list_numeric(encodings: list[Encoding]) -> list[Encoding]:
    return [encoding for encoding in encodings if encoding.categories is None]


def count_levels(encodings: list[Encoding]) -> list[int]:
    """Count the codes of each column of `EncodedRows.codes`."""
    sizes = [len(encoding.categories) for encoding in encodings if encoding.categories is not None]
    return sizes + [2 for encoding in encodings if encoding.has_zero_mass]


def _get_comparable_type(cls: type) -> type:
    """Return the base type within which values can be equal, such as 1, 1.0 and True."""
    if issubclass(cls, Number | np.bool_):
        return Number
    return next((base for base in (str, bytes) if issubclass(cls, base)), cls)


def _round_numbers(values: list[Any], dtype: str) -> list[float]:
    """Round `values` to `dtype`. An overflow or a non-number gives NaN, which equals nothing."""
    numbers = np.array([v if isinstance(v, Real | Decimal) else np.nan for v in values], float)
    with np.errstate(over="ignore"):
        rounded = numbers.astype(dtype)
    return np.where(np.isfinite(rounded), rounded, np.nan).tolist()


def _match_rounded_categories(
    name: Any, values: list[Any], categories: list[Any], dtype: str
) -> list[int]:
    """Find the code of the category that equals each of `values` in `dtype`, or `UNSEEN`."""
    codes_by_number = defaultdict(list)
    for code, number in enumerate(_round_numbers(categories, dtype)):
        codes_by_number[number].append(code)
    matches = [codes_by_number.get(number, [UNSEEN]) for number in _round_numbers(values, dtype)]
    for value, codes in zip(values, matches, strict=True):
        if len(codes) > 1:
            raise ValueError(
                f"Column {name!r} of X has the value {value}, but {dtype} cannot distinguish the "
                f"categories {[categories[code] for code in codes[:3]]}. Use the dtype of fit."
            )
    return [codes[0] for codes in matches]


def _encode_categories(column: Column, encoding: Encoding) -> NumPyArray:
    """Convert to codes. Raise if a value is unseen because no category has a comparable type."""
    categories, (values, indices) = encoding.categories or [], column.factorization
    code_by_category = {category: i for i, category in enumerate(categories)}
    codes = np.array([*(code_by_category.get(value, UNSEEN) for value in values), MISSING], "i4")
    unseen_indices = np.flatnonzero(codes == UNSEEN)
    fitted_types = set(map(type, categories))
    comparable_types = set(map(_get_comparable_type, fitted_types))
    for cls in dict.fromkeys(type(values[i]) for i in unseen_indices):
        if _get_comparable_type(cls) not in comparable_types:
            fitted_names = " or ".join(sorted(fitted.__name__ for fitted in fitted_types))
            raise ValueError(
                f"Column {column.type.name!r} of X has values of type {cls.__name__}, but its "
                f"categories had type {fitted_names} in fit. Convert it to that type."
            )
    # The names sort by precision. 0.1 is a different number in each of these dtypes.
    dtype = min(column.float_dtype, encoding.float_dtype)
    if dtype != max(column.float_dtype, encoding.float_dtype):
        rounded_codes = _match_rounded_categories(column.type.name, values, categories, dtype)
        codes[unseen_indices] = np.take(rounded_codes, unseen_indices)
    return codes[indices]


def encode_columns(columns: list[Column], encodings: list[Encoding]) -> EncodedRows:
    numbers, codes, zero_codes, n = [], [], [], len(columns[0].is_missing)
    for column, encoding in zip(columns, encodings, strict=True):
        if encoding.categories is not None:
            codes.append(_encode_categories(column, encoding))
            continue
        values = column.to_numbers()
        if encoding.has_zero_mass:
            zero_codes.append(np.where(column.is_missing, MISSING, values == 0))
            values = np.where(values == 0, np.nan, values)
        numbers.append(values)
    return EncodedRows(
        np.array(numbers).reshape(-1, n).T, np.array(codes + zero_codes, "i4").reshape(-1, n).T
    )


def select_observed_rows(
    rows: EncodedRows, weights: NumPyArray | None
) -> tuple[EncodedRows, NumPyArray | None]:
    """Drop the rows that have no weight or no value."""
    is_used = rows.find_observed_rows() & (True if weights is None else weights > 0)
    if not is_used.any():
        raise ValueError("X has no row with an observed value and a positive sample_weight.")
    if is_used.all():
        return rows, weights
    return rows.take_rows(is_used), None if weights is None else weights[is_used]


def reflect_samples(rows: EncodedRows, encodings: list[Encoding]) -> EncodedRows:
    """Reflect the Gaussian draws of each non-negative column at its lower bound, and set its zeros.

    The bound is 0 for real values. For whole numbers it is the lowest value that rounds to a valid
    count: to 0, or to 1 if the column had no zero or its zeros have a probability of their own.
    """
    numbers, numeric = rows.numbers.copy(), list_numeric(encodings)
    zero_codes = iter(rows.codes.T[len(encodings) - len(numeric) :])
    for values, encoding in zip(numbers.T, numeric, strict=True):
        if encoding.minimum < 0:
            continue
        if encoding.is_whole:
            lowest_count = int(encoding.minimum > 0 or encoding.has_zero_mass)
            values[:] = lowest_count + np.floor(abs(values - (lowest_count - 0.5)))
        else:
            values[:] = abs(values)
        if encoding.has_zero_mass:
            values[next(zero_codes) == 1] = 0
    return EncodedRows(numbers, rows.codes)


def decode_columns(
    rows: EncodedRows, encodings: list[Encoding], types: list[ColumnType]
) -> list[NumPyArray]:
    """Convert complete `rows` to valid values of each column. The zero codes are not read."""
    numbers, codes, columns = iter(rows.numbers.T), iter(rows.codes.T), []
    for encoding, column_type in zip(encodings, types, strict=True):
        if encoding.categories is not None:
            columns.append(np.fromiter(encoding.categories, object)[next(codes)])
            continue
        values, integer_range = next(numbers), get_integer_range(column_type)
        values = values.round() + 0.0 if encoding.is_whole or integer_range else values
        is_invalid = encoding.is_constant | ((encoding.minimum >= 0) & (values <= 0))
        values = np.where(is_invalid, encoding.minimum, values)
        columns.append(values.clip(*(integer_range or get_float_range(column_type))))
    return columns
