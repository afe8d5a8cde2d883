"""The distribution of encoded rows: densities, samples and imputations, on the host."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from .._backend import NumPyArray
from .._distribution.outputs import compute_conditional_means, compute_weighted_log_prob
from .._distribution.predictor import Predictor, RuntimeOptions
from .._extensions.power_transform.box_cox import BoxCox
from .tabular_encoding import MISSING, EncodedRows

_BLOCK_ENTRIES = 2**21
"""The maximum of rows × (components + columns) that are evaluated together."""

_MIN_LOG_JOINT = -1e300
"""Replaces the log-density of a row whose distance overflows."""


@dataclass(frozen=True)
class TabularDistribution:
    """A mixture of products: a Gaussian of the transformed numbers, and categorical factors."""

    weights: NumPyArray
    gaussian: Predictor | None
    """None if there is no numeric column."""
    transform: BoxCox
    probabilities: list[NumPyArray]
    """(k, levels) for each column of `EncodedRows.codes`."""
    zero_mass_columns: NumPyArray
    """The indices of the numeric columns that the last entries of `probabilities` describe."""
    sample_size: float
    """Of the fit. An unseen category has the probability 1 / (this + 1) in every component."""
    options: RuntimeOptions

    def list_zero_probabilities(self) -> list[tuple[int, NumPyArray]]:
        """Pair each of `zero_mass_columns` with the probability (k,) that it is 0."""
        tables = self.probabilities[len(self.probabilities) - self.zero_mass_columns.size :]
        return [
            (int(j), table[:, 1]) for j, table in zip(self.zero_mass_columns, tables, strict=True)
        ]

    def split_rows(self, rows: EncodedRows) -> Iterator[EncodedRows]:
        row_size = self.weights.size + rows.numbers.shape[1] + rows.codes.shape[1]
        step = max(1, _BLOCK_ENTRIES // row_size)
        return (rows.take_rows(slice(i, i + step)) for i in range(0, len(rows.codes), step))

    def compute_log_joint(self, rows: EncodedRows) -> NumPyArray:
        """Compute log(weight · density) (n, k), in the original units."""
        if self.gaussian is None:
            log_joint = np.tile(np.log(self.weights), (len(rows.codes), 1))
        else:
            y, log_jacobians = self.transform.transform_rows(rows.numbers)
            log_joint = self.gaussian.evaluate_rows(y, compute_weighted_log_prob, self.options)
            log_joint = np.fmax(log_joint + log_jacobians[:, None], _MIN_LOG_JOINT)
        # The negative codes `UNSEEN` and `MISSING` index these last two rows.
        last_rows = np.outer([-math.log1p(self.sample_size), 0], np.ones(self.weights.size))
        for codes, table in zip(rows.codes.T, self.probabilities, strict=True):
            log_joint += np.vstack([np.log(table.T), last_rows]).take(codes, axis=0)
        return log_joint

    def compute_log_densities(self, rows: EncodedRows) -> tuple[NumPyArray, NumPyArray]:
        """Compute each row's log-density (n,), and its largest log joint density (n,)."""
        blocks = []
        for log_joint in map(self.compute_log_joint, self.split_rows(rows)):
            maxima = log_joint.max(axis=1)
            blocks.append((maxima + np.log(np.exp(log_joint.T - maxima).sum(axis=0)), maxima))
        log_densities, maxima = np.concatenate(blocks, axis=1)
        return log_densities, maxima

    def compute_responsibilities(self, rows: EncodedRows) -> NumPyArray:
        return np.vstack(
            [softmax(self.compute_log_joint(b), axis=1) for b in self.split_rows(rows)]
        )

    def compute_labels(self, rows: EncodedRows) -> NumPyArray:
        return np.hstack([self.compute_log_joint(b).argmax(axis=1) for b in self.split_rows(rows)])

    def draw_rows(self, n: int, rng: np.random.Generator) -> tuple[EncodedRows, NumPyArray]:
        """Draw rows and their labels, ordered by component. Zero masses are only in the codes."""
        if self.gaussian is None:
            counts = rng.multinomial(n, self.weights / self.weights.sum())
            numbers, labels = np.empty((n, 0)), np.arange(counts.size).repeat(counts)
        else:
            y, labels = self.gaussian.sample(n, rng, self.options, shuffle=False)
            numbers, counts = self.transform.invert_rows(y), np.bincount(labels)
        codes = np.empty((n, len(self.probabilities)), "i4")
        for j, table in enumerate(self.probabilities):
            codes[:, j] = np.hstack(
                [
                    rng.choice(p.size, count, p=p / p.sum())
                    for p, count in zip(table, counts, strict=False)
                ]
            )
        return EncodedRows(numbers, codes), labels

    def _impute_block(self, rows: EncodedRows) -> EncodedRows:
        responsibilities = softmax(self.compute_log_joint(rows), axis=1)
        numbers, codes = np.zeros(rows.numbers.shape), rows.codes.copy()
        for j, table in enumerate(self.probabilities):
            indices = np.flatnonzero(codes[:, j] == MISSING)
            for part in np.array_split(
                indices, 1 + indices.size * table.shape[1] // _BLOCK_ENTRIES
            ):
                codes[part, j] = (responsibilities[part] @ table).argmax(axis=1)
        if (gaussian := self.gaussian) is None:
            return EncodedRows(numbers, codes)
        y = self.transform.transform_rows(rows.numbers)[0]
        for i in range(self.weights.size):
            matrices = slice(None) if gaussian.family.structure.is_tied else slice(i, i + 1)
            component = replace(
                gaussian,
                weights=np.ones(1),
                means=gaussian.means[i : i + 1],
                covariances=gaussian.covariances[matrices],
                precisions_cholesky=gaussian.precisions_cholesky[matrices],
            )
            medians = self.transform.invert_rows(
                component.evaluate_rows(y, compute_conditional_means, self.options)
            )
            for j, zero_probabilities in self.list_zero_probabilities():
                medians[:, j] *= 1 - zero_probabilities[i]
            weights = responsibilities[:, i, None]
            numbers += weights * np.where(weights > 0, medians, 0.0)
        return EncodedRows(numbers, codes)

    def impute_rows(self, rows: EncodedRows) -> EncodedRows:
        """Predict the missing cells. The values in the observed cells are arbitrary."""
        numbers, codes = zip(*map(self._impute_block, self.split_rows(rows)), strict=True)
        return EncodedRows(np.vstack(numbers), np.vstack(codes))
