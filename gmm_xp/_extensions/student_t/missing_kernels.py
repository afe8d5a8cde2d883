"""The Student-t E-step for rows with missing entries.

The observed entries are Student-t with the same ν, so p differs between the rows. The conditional
covariance of the missing entries is that of the Gaussian divided by u, so its weight is r, not r·u.
"""

from typing import Any, NamedTuple

from ..._backend import Array, Backend, DType
from ..._kernels.base import LOG2_E, Sums
from ..._model.parameters import LOG_2PI, MixtureParameters, SufficientStatistics
from ..._model.structure import DENSE
from ..missing.conditioning import ConditionalMoments, condition_on_observed
from .kernels import RadialSums, StudentTKernel, clip_overflow, compute_log1p
from .special import compute_log_normalizers


class RowScales(NamedTuple):
    """The precision scale u of each row under each component, (B, k, m)."""

    values: Array
    log_reciprocals: Array
    """−log u."""
    deficits: Array
    """1 − u."""


class _Tables(NamedTuple):
    """(B, k, d + 1), by the number of observed entries."""

    log_peaks: Array
    """The log mixing weight plus the log normalizer."""
    dimensions: Array
    feature_peaks: Array
    """(B, k, d): the terms of the Gaussian's log-density at its mean."""


class _MissingStudentTKernel(StudentTKernel):
    """`gaussian` has mixing weights of 1, `log_peaks` holds `_Tables`, and `totals` is a table."""

    @staticmethod
    def get_dimensions(backend: Backend, model: MixtureParameters) -> Array:
        counts = backend.cast(backend.arange(model.means.shape[2] + 1), backend.accumulation_dtype)
        return backend.xp.minimum(model.extras.rank[..., None], counts)

    @classmethod
    def prepare_arrays(
        cls, backend: Backend, model: MixtureParameters, dtype: DType
    ) -> tuple[MixtureParameters, Any, Array]:
        dof, p = model.extras.values[..., None], cls.get_dimensions(backend, model)
        tables = (
            model.log_weights[..., None] + compute_log_normalizers(backend, dof, p),
            p,
            model.compute_log_cholesky_diagonals(backend) - LOG_2PI / 2,
        )
        return (
            MixtureParameters(model.structure, backend.full(dof.shape[:2], 0.0), *model[2:5]),
            _Tables(*(backend.cast(table, dtype) for table in tables)),
            backend.cast(dof + p, dtype),
        )

    def compute_marginal_terms(
        self, backend: Backend, features: Any
    ) -> tuple[Array, Array, Array, Any]:
        """Compute δ, the Gaussian's log peak and the observed count (m,), and its features."""
        raise NotImplementedError

    def accumulate_weighted_sums(
        self, backend: Backend, features: Any, joint: Array, scales: RowScales
    ) -> Sums:
        raise NotImplementedError

    def compute_log_joint(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        distances, gaussian_peaks, counts, features = self.compute_marginal_terms(backend, features)
        counts = backend.cast(counts, backend.index_dtype)
        log_peaks, p, totals = (
            backend.take(table, counts, axis=2) for table in (*self.log_peaks[:2], self.totals)
        )
        excess = clip_overflow(backend, (distances - p) / totals)
        reciprocals, logs = compute_log1p(backend, excess, self.is_exact)
        scales = RowScales(reciprocals**-1, logs, excess / reciprocals)
        log_joint = LOG2_E * (log_peaks + gaussian_peaks - totals / 2 * logs)
        return log_joint, (features, scales, counts, totals)

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        features, scales, observed_counts, totals = features
        joint = joint if scale is None else joint * scale
        indicators = observed_counts[:, None] == backend.arange(self.totals.shape[2])
        sums = (
            joint @ backend.cast(indicators, joint.dtype),
            backend.dot_rows(joint, scales.deficits - scales.log_reciprocals),
            backend.dot_rows(joint, scales.deficits * scales.deficits / totals),
            *self.accumulate_weighted_sums(backend, features, joint, scales),
        )
        return tuple(backend.cast(array, backend.accumulation_dtype) for array in sums)

    def unpack_statistics(
        self, backend: Backend, sums: Sums, model: MixtureParameters, origins: Array
    ) -> tuple[SufficientStatistics, RadialSums]:
        return (
            self.compute_gaussian_statistics(backend, sums[3:], model, origins),
            RadialSums(self.get_dimensions(backend, model), *sums[:3]),
        )


class DenseMissingStudentTKernel(_MissingStudentTKernel):
    """Wraps `DenseMissingKernel`."""

    def compute_marginal_terms(
        self, backend: Backend, features: Any
    ) -> tuple[Array, Array, Array, Any]:
        (columns, indices), gaussian = features, self.gaussian
        (d, m), log_peaks, q = columns.shape, gaussian.log_peaks[..., None], 0
        if indices is None:
            moments = ConditionalMoments(columns - gaussian.means[..., None], None, None)
        else:
            moments = condition_on_observed(
                backend, columns, indices, gaussian.means, gaussian.precisions
            )
            q = moments.covariances.shape[2]
            log_peaks = log_peaks + (moments.log_det + q * LOG_2PI) / 2
        distances = DENSE.compute_squared_mahalanobis(
            backend, gaussian.precisions_cholesky, moments.offsets
        )
        return distances, log_peaks, backend.full((m,), float(d - q)), (*moments[:2], indices)

    def accumulate_weighted_sums(
        self, backend: Backend, features: Any, joint: Array, scales: RowScales
    ) -> Sums:
        offsets, covariances, indices = features
        if indices is not None:
            covariances = covariances / scales.values[:, :, None, None, :]
        features = offsets, covariances, indices
        return self.accumulate_gaussian_sums(backend, features, joint * scales.values)


class DiagonalMissingStudentTKernel(_MissingStudentTKernel):
    """Wraps `DiagonalMissingKernel` or `ExpandedDiagonalMissingKernel`."""

    def _get_observed_mask(self, features: Any) -> Array:
        """Return the mask (d, m) among the features of the Gaussian kernel."""
        d = self.totals.shape[2] - 1
        return features[1] if self.is_centered else features[0, 1 + 2 * d :, :]

    def compute_marginal_terms(
        self, backend: Backend, features: Any
    ) -> tuple[Array, Array, Array, Any]:
        log_densities, features = self.gaussian.compute_log_joint(backend, features)
        observed_mask = self._get_observed_mask(features)
        log_peaks = self.log_peaks.feature_peaks @ observed_mask
        distances = 2 * (log_peaks - log_densities / LOG2_E)
        return distances, log_peaks, backend.xp.sum(observed_mask, axis=0), features

    def accumulate_weighted_sums(
        self, backend: Backend, features: Any, joint: Array, scales: RowScales
    ) -> Sums:
        missing_deficits = (joint * scales.deficits) @ (1 - self._get_observed_mask(features)).mT
        weights = joint * scales.values
        return missing_deficits, *self.accumulate_gaussian_sums(backend, features, weights)

    def compute_gaussian_statistics(
        self, backend: Backend, sums: Sums, model: MixtureParameters, origins: Array
    ) -> SufficientStatistics:
        statistics = super().compute_gaussian_statistics(backend, sums[1:], model, origins)
        return statistics._replace(scatter=statistics.scatter + sums[0] * model.covariances)
