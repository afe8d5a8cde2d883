"""Fill the missing cells of a frame or an array, keeping its library and dtypes."""

from typing import Any

import numpy as np

from .tabular_arrays import convert_output, get_input_backend
from .tabular_distribution import TabularDistribution
from .tabular_encoding import EncodedRows, Encoding, decode_columns
from .tabular_frames import (
    INFERRED_DTYPE,
    ColumnType,
    InputTable,
    build_table,
    replace_columns,
)


def _resolve_imputed_type(
    table: InputTable, index: int, encoding: Encoding, fitted_types: list[ColumnType] | None
) -> ColumnType:
    """Keep the type of a column, unless it is wholly missing: that dtype is often arbitrary."""
    column = table.columns[index]
    if not column.is_missing.all():
        return column.type
    if fitted_types is not None:
        return fitted_types[index]._replace(name=column.type.name)
    if encoding.has_labels or column.is_categorical:
        return ColumnType(column.type.name, INFERRED_DTYPE if table.library else "object")
    return column.type


def impute_table(
    X: Any,
    table: InputTable,
    rows: EncodedRows,
    distribution: TabularDistribution,
    encodings: list[Encoding],
    fitted_types: list[ColumnType] | None,
) -> Any:
    """Return a filled copy of `X`, which was read as `table` and encoded as `rows`.

    `fitted_types` is None unless `X` is a frame of the same library as the training data.
    """
    columns, library = table
    types = [_resolve_imputed_type(table, j, e, fitted_types) for j, e in enumerate(encodings)]
    is_incomplete = np.any([column.is_missing for column in columns], axis=0)
    filled = {}
    if is_incomplete.any():
        imputed = distribution.impute_rows(rows.take_rows(is_incomplete))
        for j, values in enumerate(decode_columns(imputed, encodings, types)):
            if (is_missing := columns[j].is_missing).any():
                filled[j] = np.fromiter(columns[j].to_objects(), object)
                filled[j][is_missing] = values[is_missing[is_incomplete]]
    if library is not None:
        return replace_columns(X, library, [(types[j], filled[j]) for j in filled])
    matrix = build_table(None, types, [filled.get(j, c.values) for j, c in enumerate(columns)])
    return matrix if matrix.dtype == object else convert_output(matrix, get_input_backend(X))
