"""The tables that profile the components of a `TabularMixture`, in the original units."""

import numpy as np
from scipy.special import ndtri

from .._backend import NUMPY, NumPyArray
from .tables import Table, format_to_scale
from .tabular_distribution import TabularDistribution
from .tabular_encoding import Encoding, list_numeric

_MAX_DISPLAYED_CATEGORIES = 8
"""Of each column. The least frequent ones are pooled."""


def _compute_quartiles(distribution: TabularDistribution) -> NumPyArray:
    """Compute each component's quartiles (3, k, d). Those of a column with a zero mass are of its
    other values."""
    if distribution.gaussian is None:
        return np.empty((3, distribution.weights.size, 0))
    with NUMPY.apply_settings():
        variances = distribution.gaussian.to_parameters(NUMPY).compute_variances(NUMPY)[0]
    offsets = ndtri([0.25, 0.5, 0.75])[:, None, None] * np.sqrt(variances)
    return distribution.transform.invert_rows(distribution.gaussian.means + offsets)


def _format_probabilities(label: str, probabilities: NumPyArray) -> list[str]:
    return [label, *(f"{probability:.3f}" for probability in probabilities)]


def build_component_tables(
    distribution: TabularDistribution, names: list[str], encodings: list[Encoding]
) -> list[Table]:
    """Build the tables of weights, quartiles and probabilities, with a column per component."""
    header = ["", *map(str, range(distribution.weights.size))]
    numeric_names = [n for n, e in zip(names, encodings, strict=True) if e.categories is None]
    quartiles, quartile_rows, probability_rows = _compute_quartiles(distribution), [], []
    for j, encoding in enumerate(list_numeric(encodings)):
        values = quartiles[..., j].clip(min=0 if encoding.minimum >= 0 else -np.inf)
        scale = 10 * float(np.median(values[2] - values[0]))
        cells = ([format_to_scale(value, scale) for value in triple] for triple in values.T)
        label = numeric_names[j] + " (if not 0)" * encoding.has_zero_mass
        quartile_rows.append([label, *(f"{mid} ({low} to {high})" for low, mid, high in cells)])
    categorical = [(n, e.categories) for n, e in zip(names, encodings, strict=True) if e.categories]
    for (name, categories), table in zip(categorical, distribution.probabilities, strict=False):
        order = np.argsort(-distribution.weights @ table, kind="stable")
        displayed, pooled = np.split(order, [_MAX_DISPLAYED_CATEGORIES])
        for i in np.sort(displayed):
            probability_rows.append(_format_probabilities(f"{name} = {categories[i]}", table[:, i]))
        if pooled.size:
            label = f"{name}: {pooled.size} more"
            probability_rows.append(_format_probabilities(label, table[:, pooled].sum(axis=1)))
    for j, probabilities in distribution.list_zero_probabilities():
        probability_rows.append(_format_probabilities(f"{numeric_names[j]} = 0", probabilities))
    tables = [
        Table("Components", header, [_format_probabilities("weight", distribution.weights)]),
        Table("Medians (and quartiles)", header, quartile_rows),
        Table("Probabilities", header, probability_rows),
    ]
    return [table for table in tables if table.rows]
