"""The Student-t E-step, as a wrapper of any Gaussian kernel.

The Gaussian kernel supplies the squared distances δ. It then sums the rows with the weights r·u,
where r is the responsibility and u = (ν + p) / (ν + δ) the expected precision scale of a row with p
features. The wrapper adds the sums from which ν is estimated.
"""

from typing import Any, NamedTuple

from ..._backend import Array, Backend, DType
from ..._kernels.base import LOG2_E, Kernel, Sums
from ..._kernels.blocked import BlockedFullKernel
from ..._model.parameters import MixtureParameters, SufficientStatistics
from .special import compute_log_normalizers


class RadialSums(NamedTuple):
    """Sums over the rows, weighted by the responsibilities."""

    dimensions: Array
    """(B, 1, j): the values of p that occur."""
    counts: Array
    """(B, k, j): of the rows with each of those dimensions."""
    scores: Array
    """(B, k): of log u + 1 − u."""
    squared_deficits: Array
    """(B, k): of (1 − u)² / (ν + p)."""


def compute_log1p(backend: Backend, values: Array, is_exact: bool) -> tuple[Array, Array]:
    """Compute 1 + `values` and its logarithm. NumPy's log1p is many times slower.

    `is_exact` corrects for the rounding of the sum, which matters only if ν is very large.
    """
    sums = backend.add(values, backend.full((1, 1, 1), 1.0, values.dtype))
    logs = backend.xp.log(sums)
    if is_exact:
        logs -= (sums - 1 - values) / sums
    return sums, logs


def clip_overflow(backend: Backend, excess: Array) -> Array:
    """Replace an overflowed distance by a large finite one, and keep NaN."""
    limit = float(backend.xp.finfo(excess.dtype).max) / 8
    return backend.xp.where(excess > limit, limit, excess)


class _Fields(NamedTuple):
    gaussian: Any
    """Its log joint density is (p − δ) / 2."""
    log_peaks: Array
    """(B, k, 1): the log joint density at δ = p."""
    totals: Array
    """(B, k, 1): ν + p."""
    is_exact: bool
    """See `compute_log1p`."""


class StudentTKernel(_Fields, Kernel):
    """For complete rows."""

    @property
    def is_centered(self) -> bool:  # type: ignore[override]
        return self.gaussian.is_centered

    @staticmethod
    def get_dimensions(backend: Backend, model: MixtureParameters) -> Array:
        """Return the values (B, 1, j) that p can have."""
        return backend.xp.minimum(
            model.extras.rank[..., None], backend.full((1,), float(model.means.shape[2]))
        )

    @classmethod
    def prepare_arrays(
        cls, backend: Backend, model: MixtureParameters, dtype: DType
    ) -> tuple[MixtureParameters, Array, Array]:
        """Compute the parameters of the Gaussian kernel, and the next two fields."""
        dof, p = model.extras.values[..., None], cls.get_dimensions(backend, model)
        gaussian = MixtureParameters(model.structure, 0.0, *model[2:5])
        gaussian_peaks = gaussian.compute_log_peak_densities(backend)
        log_peaks = (model.log_weights + gaussian_peaks)[..., None]
        log_peaks = LOG2_E * (log_peaks + compute_log_normalizers(backend, dof, p))
        log_weights = backend.xp.broadcast_to(p[..., 0] / 2 - gaussian_peaks, dof.shape[:2])
        return (
            gaussian._replace(log_weights=log_weights),
            backend.cast(log_peaks, dtype),
            backend.cast(dof + p, dtype),
        )

    def compute_gaussian_terms(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        return self.gaussian.compute_log_joint(backend, features)

    def compute_log_joint(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        """The features to accumulate include 1/u − 1 = (δ − p) / (ν + p), 1/u, and −log u."""
        excess, features = self.compute_gaussian_terms(backend, features)
        excess *= (-2 / LOG2_E) / self.totals
        if self.is_centered:
            excess = clip_overflow(backend, excess)
        reciprocals, logs = compute_log1p(backend, excess, self.is_exact)
        log_joint = backend.multiply(logs, (-LOG2_E / 2) * self.totals)
        log_joint += self.log_peaks
        return log_joint, (features, excess, reciprocals, logs)

    def accumulate_gaussian_sums(self, backend: Backend, features: Any, weights: Array) -> Sums:
        return self.gaussian.accumulate_sums(backend, features, weights, None)

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        xp, (features, excess, deficits, logs) = backend.xp, features
        if scale is not None:
            joint *= scale
        log_sums = backend.dot_rows(joint, logs)
        # In place: `joint` becomes r·u, `deficits` 1 − u, and `excess` r·(1 − u).
        deficits **= -1
        joint *= deficits
        deficits *= excess
        excess *= joint
        sums = log_sums, xp.sum(excess, axis=2), backend.dot_rows(excess, deficits)
        return (
            backend.cast(xp.stack(sums), backend.accumulation_dtype),
            *self.accumulate_gaussian_sums(backend, features, joint),
        )

    def unpack_statistics(
        self, backend: Backend, sums: Sums, model: MixtureParameters, origins: Array
    ) -> tuple[SufficientStatistics, RadialSums]:
        """Compute the statistics of the rows with the weights r·u, and the radial sums."""
        weighted = self.compute_gaussian_statistics(backend, sums[1:], model, origins)
        p, (logs, deficits, squares) = (
            self.get_dimensions(backend, model),
            backend.xp.unstack(sums[0]),
        )
        counts, totals = weighted.counts + deficits, model.extras.values + p[..., 0]
        return weighted, RadialSums(p, counts[..., None], deficits - logs, squares / totals)

    def compute_gaussian_statistics(
        self, backend: Backend, sums: Sums, model: MixtureParameters, origins: Array
    ) -> SufficientStatistics:
        return self.gaussian.compute_statistics(backend, sums, model, origins, None)[0]

    def compute_statistics(
        self,
        backend: Backend,
        sums: Sums,
        model: MixtureParameters,
        origins: Array,
        totals: Array | None,
    ) -> tuple[SufficientStatistics, float]:
        weighted, radial_sums = self.unpack_statistics(backend, sums, model, origins)
        return model.extras.compute_statistics(backend, weighted, radial_sums), 0.0


class TiedStudentTKernel(StudentTKernel):
    """Wraps `TiedKernel`, whose common term and second moments here depend on the scales u."""

    def compute_gaussian_terms(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        terms, _ = self.gaussian.compute_log_joint(backend, features)
        terms += self.gaussian.add_common_term(backend, features, 0.0)[:, None, :]
        return terms, features

    def accumulate_gaussian_sums(self, backend: Backend, features: Any, weights: Array) -> Sums:
        xp = backend.xp
        x = backend.multiply(features[:, 1:, :], xp.sqrt(xp.sum(weights, axis=1, keepdims=True)))
        second_moments = backend.cast(backend.matmul_transposed(x, x), backend.accumulation_dtype)
        return *super().accumulate_gaussian_sums(backend, features, weights), second_moments

    def compute_gaussian_statistics(
        self, backend: Backend, sums: Sums, model: MixtureParameters, origins: Array
    ) -> SufficientStatistics:
        second_moments = sums[1][:, None, ...]
        return self.gaussian.compute_statistics(backend, sums, model, origins, second_moments)[0]


class RowScaledBlockedKernel(BlockedFullKernel):
    """Moves each row's total weight into its features.

    The base class skips negligible weights. That of an outlier is negligible, but its product with
    the squared distance is not.
    """

    def accumulate_sums(
        self, backend: Backend, features: Array, joint: Array, scale: Array | None
    ) -> Sums:
        totals = backend.xp.sum(joint, axis=(0, 1), keepdims=True)
        totals = backend.xp.where(totals > 0, totals, 1.0)
        joint /= totals
        features = backend.multiply(features, backend.xp.sqrt(totals))
        return super().accumulate_sums(backend, features, joint, scale)
