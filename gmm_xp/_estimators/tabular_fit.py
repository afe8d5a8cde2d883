"""Fit encoded rows: select the Box-Cox powers on a sample, and then fit all rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._backend import NUMPY, Backend, NumPyArray, move_array
from .._dataset.dataset import Dataset
from .._distribution.predictor import Predictor, RuntimeOptions
from .._extensions.categorical.extension import attach_categories
from .._extensions.power_transform.box_cox import BoxCox
from .._extensions.power_transform.counts import CountColumns
from .._extensions.power_transform.estimation import estimate_powers
from .._fit.component_order import compute_component_order
from .._fit.fit import FitResult, fit_mixtures
from .._fit.settings import FitSettings
from .._model.families import CovarianceFamily
from .._preprocessing.column_reduction import select_columns
from .attributes import PARAMETER_ATTRIBUTES, build_fitted_states
from .fit_warnings import DegenerateFitWarning, PendingWarnings
from .inputs import build_source, open_dataset
from .tabular_distribution import TabularDistribution
from .tabular_encoding import EncodedRows, Encoding, count_levels, list_numeric

_SAMPLE_ROWS, _ROWS_PER_COMPONENT = 1500, 80
"""The minimum size of the sample on which the powers are selected: in all, and per component."""

_MIN_OBSERVED_ROWS = 30
"""That sample has this many values of each numeric column, if the data does."""


class TabularFit(NamedTuple):
    distribution: TabularDistribution
    log_likelihood: float
    """The weighted mean over the rows of the fit."""
    converged: bool
    n_iter: int
    device: str
    pending_warnings: PendingWarnings


def build_transform(encodings: list[Encoding], powers: NumPyArray) -> BoxCox:
    numeric = list_numeric(encodings)
    shifts = np.array([encoding.shift or 1.0 for encoding in numeric])
    return BoxCox(powers, shifts, np.array([encoding.is_whole for encoding in numeric], float))


def find_zero_mass_columns(encodings: list[Encoding]) -> NumPyArray:
    return np.flatnonzero([encoding.has_zero_mass for encoding in list_numeric(encodings)])


def _describe_degeneracy(result: FitResult, order: NumPyArray | None, names: list[str]) -> str:
    """Build the `DegenerateFitWarning` message. It omits values, which are transformed."""
    diagnosis, sentences = result.diagnosis, []
    assert diagnosis is not None
    for label, i in enumerate(range(diagnosis.empty.shape[1]) if order is None else order[0]):
        if columns := [names[j] for j in np.flatnonzero(diagnosis.point_mass[0, i])]:
            sentences.append(f"Component {label} is a point mass in the columns {columns}.")
        if diagnosis.rank_deficient[0, i]:
            sentences.append(f"Component {label} is rank-deficient: its rows lie in a hyperplane.")
        if diagnosis.empty[0, i]:
            sentences.append(f"Component {label} is empty.")
    if sentences:
        sentences.append(
            "The model is usable, but its score and BIC may depend on the variance floor. Reduce "
            "n_components, or list the columns with few values in categorical_features."
        )
    if diagnosis.reg_covar_raised[0]:
        sentences.append("reg_covar left a covariance singular, and was increased.")
    return " ".join(sentences)


@dataclass(frozen=True)
class TabularProblem:
    """Rows that each have a positive weight and an observed cell, and the settings of their fit."""

    rows: EncodedRows
    weights: NumPyArray | None
    encodings: list[Encoding]
    numeric_names: list[str]
    settings: FitSettings
    options: RuntimeOptions
    input_backend: Backend

    @property
    def row_weights(self) -> NumPyArray:
        return np.ones(len(self.rows.codes)) if self.weights is None else self.weights

    def _resolve_settings(self, transform: BoxCox) -> FitSettings:
        if transform.steps.any():
            return self.settings.add_extension(CountColumns.from_rows(self.rows.numbers, transform))
        if self.numeric_names:
            return self.settings
        # A fixed variance gives the placeholder column the density 1 in every component.
        return self.settings._replace(
            family=CovarianceFamily.from_name("diag"),
            reg_covar=1 / (2 * math.pi),
        )

    @contextmanager
    def _open_dataset(self, y: NumPyArray) -> Iterator[Dataset]:
        """Yield a `Dataset` of the numbers `y` that keeps the rows whose numbers are all missing.

        A constant placeholder column makes those rows count as observed. It is then dropped, unless
        it is the only column.
        """
        backend, (n, d) = self.input_backend, y.shape
        if has_placeholder := bool(np.isnan(y).all(axis=1).any()):
            y = np.column_stack([y, np.zeros(n)])
        with backend.apply_settings():
            matrix = move_array(y, backend, backend.accumulation_dtype)
        source = build_source(matrix, self.numeric_names + ["placeholder"] * has_placeholder)
        with open_dataset(matrix, source, self.options, self.weights) as data:
            if has_placeholder and d:
                data = replace(select_columns(data, np.arange(d)), is_reduced=False)
            yield data

    def fit_with_powers(self, powers: NumPyArray) -> TabularFit:
        """Fit the mixture to the rows, transformed by fixed `powers`."""
        transform, sizes = build_transform(self.encodings, powers), count_levels(self.encodings)
        y, settings = (
            transform.transform_rows(self.rows.numbers)[0],
            self._resolve_settings(transform),
        )
        with self._open_dataset(y) as data:
            if sizes:
                data, extension = attach_categories(data, self.rows.codes, sizes, self.row_weights)
                settings = settings.add_extension(extension)
            result = fit_mixtures(data, settings)
            attributes, pending_warnings = build_fitted_states(result, settings)[0]
            order, probabilities = compute_component_order(result), []
            pending_warnings = [
                (
                    category,
                    _describe_degeneracy(result, order, self.numeric_names)
                    if category is DegenerateFitWarning
                    else message,
                )
                for category, message in pending_warnings
            ]
            if sizes:
                logs = data.backend.to_host(result.run.state.parameters.extras.log_probabilities)
                logs = logs[0] if order is None else logs[0, order[0]]
                probabilities = np.split(np.exp(logs, dtype=float), np.cumsum(sizes[:-1]), axis=1)
        arrays = [move_array(attributes[name], NUMPY, np.float64) for name in PARAMETER_ATTRIBUTES]
        distribution = TabularDistribution(
            arrays[0],
            Predictor(settings.family, *arrays) if self.numeric_names else None,
            transform,
            probabilities,
            find_zero_mass_columns(self.encodings),
            attributes["_sample_size"],
            self.options,
        )
        log_densities = distribution.compute_log_densities(self.rows)[0]
        return TabularFit(
            distribution,
            float(np.average(log_densities, weights=self.weights)),
            attributes["converged_"],
            attributes["n_iter_"],
            attributes["device_"],
            pending_warnings,
        )

    def draw_sample(self) -> "TabularProblem":
        """Draw the rows on which the powers are selected. Return `self` if there are few rows."""
        n, size = len(self.rows.codes), max(_SAMPLE_ROWS, _ROWS_PER_COMPONENT * self.settings.k)
        if n <= 2 * size:  # a sample would save less than the additional fit costs
            return self
        order = np.random.default_rng(self.settings.seed).permutation(n)
        observed = (order[~np.isnan(x)[order]][:_MIN_OBSERVED_ROWS] for x in self.rows.numbers.T)
        indices = np.unique(np.concatenate([order[:size], *observed]))
        weights = None if self.weights is None else self.weights[indices]
        return replace(self, rows=self.rows.take_rows(indices), weights=weights)


def _compute_bic_score(fit: TabularFit) -> float:
    """Compute the log-likelihood minus the BIC penalty of the powers."""
    n, powers = fit.distribution.sample_size, fit.distribution.transform.powers
    return n * fit.log_likelihood - np.count_nonzero(powers != 1) * math.log(n) / 2


def _select_powers(problem: TabularProblem, shifts: NumPyArray) -> TabularFit:
    """Return the best of three fits: without powers, with those for a single component, and with
    those for the components of the better of these two."""
    fits = [problem.fit_with_powers(np.ones(shifts.size))]
    counts = problem.row_weights * (fits[0].distribution.sample_size / problem.row_weights.sum())

    def add_fit(responsibilities: NumPyArray) -> None:
        structure, steps = problem.settings.family.structure, fits[0].distribution.transform.steps
        powers = estimate_powers(
            problem.rows.numbers, shifts, steps, responsibilities * counts, structure
        )
        if not any((powers == fit.distribution.transform.powers).all() for fit in fits):
            fits.append(problem.fit_with_powers(powers))

    add_fit(np.ones((1, counts.size)))
    if problem.settings.k > 1:
        add_fit(
            max(fits, key=_compute_bic_score).distribution.compute_responsibilities(problem.rows).T
        )
    return max(fits, key=_compute_bic_score)


def fit_table(problem: TabularProblem) -> TabularFit:
    shifts = np.array([encoding.shift for encoding in list_numeric(problem.encodings)])
    if not shifts.any():
        return problem.fit_with_powers(np.ones(shifts.size))
    sample = problem.draw_sample()
    fit = _select_powers(sample, shifts)
    return fit if sample is problem else problem.fit_with_powers(fit.distribution.transform.powers)
