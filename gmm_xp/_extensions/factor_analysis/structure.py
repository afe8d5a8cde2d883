"""Factor covariances, Σ = W Wᵀ + diag(ψ), where W has q columns. No d × d matrix is formed.

A row is x = μ + W z + ε, with q standard normal factors z and independent residuals ε of variance
ψ. Covariances are packed as (..., 1 + q, d): the row ψ above the q rows of Wᵀ.
"""

import math

from ..._backend import Array, Backend
from ..._model.structure import DENSE, DIAGONAL, CovarianceStructure, DiagonalStructure


class LowRank(DiagonalStructure):
    """Σ = W Wᵀ + diag(ψ), stored as the row ψ above the q rows of Wᵀ.

    A scatter is such an array times a count, so it can be scaled like other scatters, but not added
    elementwise. Only the methods of `DiagonalStructure` that are overridden here are valid.

    The precision factor has these rows: 1 / ψ; values that sum to −½ log|Σ|; and the q rows of V,
    where Σ⁻¹ = diag(1 / ψ) − VᵀV.
    """

    name = "factor"
    is_low_rank = True
    has_correlations = True
    singular_margin = 100.0
    """The ψ of collinear features decrease together, and EM stalls unless all are raised."""

    @property
    def additive_structure(self) -> CovarianceStructure:
        return DIAGONAL

    def get_min_variance_fraction(self, backend: Backend) -> float:
        return 2 * compute_min_specific_fraction(backend)

    def center_sums(
        self, backend: Backend, counts: Array, linear_sums: Array, quadratic_sums: Array
    ) -> Array:
        scatter = estimate_factor_covariances(backend, counts, linear_sums, quadratic_sums)
        scatter *= self.expand_scalars(counts)
        return scatter

    def merge_scatter(
        self,
        backend: Backend,
        scatters: tuple[Array, Array],
        counts: tuple[Array, Array],
        mean_difference: Array,
    ) -> Array:
        total_counts = counts[0] + counts[1]
        first_covariances, second_covariances = (
            scatter / self.expand_scalars(backend.xp.where(count > 0, count, 1.0))
            for scatter, count in zip(scatters, counts, strict=True)
        )
        fraction = counts[1] / backend.xp.where(total_counts > 0, total_counts, 1.0)
        return self.expand_scalars(total_counts) * pool_factor_covariances(
            backend, first_covariances, second_covariances, fraction, mean_difference
        )

    def compute_log_determinants(self, backend: Backend, covariances: Array) -> Array:
        return -2 * backend.xp.sum(
            self.compute_log_diagonal(
                backend, self.compute_precision_cholesky(backend, covariances)
            ),
            axis=-1,
        )

    def _apply_power(
        self, backend: Backend, covariances: Array, rows: Array, power: float
    ) -> Array:
        """Multiply `rows` by (I + AᵀA)^power, where A = Wᵀ ψ^-½."""
        specific_variances, loadings = self.unpack_covariances(covariances)
        scaled_loadings = loadings / backend.xp.sqrt(specific_variances)[..., None, :]
        eigenvalues, eigenvectors = backend.eigh(scaled_loadings @ scaled_loadings.mT)
        axes = eigenvectors.mT @ scaled_loadings
        gains = backend.xp.where(
            eigenvalues > 0, ((1 + eigenvalues) ** power - 1) / eigenvalues, 0.0
        )
        return rows + ((rows @ axes.mT) * gains[..., None, :]) @ axes

    def whiten_rows(
        self, backend: Backend, covariances: Array, precisions_cholesky: Array, rows: Array
    ) -> Array:
        return self._apply_power(
            backend, covariances, rows / backend.xp.sqrt(covariances[..., :1, :]), -0.5
        )

    def unwhiten_rows(
        self, backend: Backend, covariances: Array, precisions_cholesky: Array, rows: Array
    ) -> Array:
        return self._apply_power(backend, covariances, rows, 0.5) * backend.xp.sqrt(
            covariances[..., :1, :]
        )

    def rescale_covariances(
        self, backend: Backend, covariances: Array, axes: Array, axial: Array, radial: Array
    ) -> Array:
        """Apply the `axial` variance only to the factor direction closest to each axis."""
        xp = backend.xp
        specific_variances, loadings = self.unpack_covariances(covariances)
        covariance_root, projections = self.compute_latent_posterior(backend, covariances)
        direction = covariance_root @ (projections @ axes[..., None])
        norm = xp.sqrt(xp.sum(direction * direction, axis=-2, keepdims=True))
        direction = xp.where(norm > 0, direction / norm, 0.0)
        change = (
            self.expand_scalars(xp.sqrt(axial / radial) - 1) * direction * (direction.mT @ loadings)
        )
        loadings = self.expand_scalars(xp.sqrt(radial)) * (loadings + change)
        return self.pack_covariances(backend, radial[..., None] * specific_variances, loadings)

    def pack_covariances(
        self, backend: Backend, specific_variances: Array, loadings: Array
    ) -> Array:
        return backend.xp.concat([specific_variances[..., None, :], loadings], axis=-2)

    def unpack_covariances(self, matrices: Array) -> tuple[Array, Array]:
        """Return ψ (..., d) and Wᵀ (..., q, d)."""
        return matrices[..., 0, :], matrices[..., 1:, :]

    def get_projections(self, factors: Array) -> Array:
        """Return V (..., q, d)."""
        return factors[..., 2:, :]

    def expand_scalars(self, values: Array) -> Array:
        return values[..., None, None]

    def diagonal(self, backend: Backend, matrices: Array) -> Array:
        specific_variances, loadings = self.unpack_covariances(matrices)
        return specific_variances + backend.sum_squares(loadings)

    def add_diagonal(self, backend: Backend, matrices: Array, diagonals: Array) -> Array:
        specific_variances, loadings = self.unpack_covariances(matrices)
        return self.pack_covariances(backend, specific_variances + diagonals, loadings)

    def compute_log_diagonal(self, backend: Backend, precisions_cholesky: Array) -> Array:
        return precisions_cholesky[..., 1, :]

    def to_dense(self, backend: Backend, matrices: Array) -> Array:
        specific_variances, loadings = self.unpack_covariances(matrices)
        return DENSE.add_diagonal(backend, loadings.mT @ loadings, specific_variances)

    def compute_latent_posterior(self, backend: Backend, covariances: Array) -> tuple[Array, Array]:
        """Compute R and V such that the factors of x have mean R V (x − μ) and covariance R Rᵀ."""
        specific_variances, loadings = self.unpack_covariances(covariances)
        scaled_loadings = loadings / specific_variances[..., None, :]
        covariance_root = backend.compute_inverse_cholesky(
            scaled_loadings @ loadings.mT + backend.eye(loadings.shape[-2])
        )
        return covariance_root, covariance_root.mT @ scaled_loadings

    def compute_precision_cholesky(self, backend: Backend, covariances: Array) -> Array:
        xp, specific_variances = backend.xp, covariances[..., :1, :]
        covariance_root, projections = self.compute_latent_posterior(backend, covariances)
        log_det_per_feature = (
            xp.sum(xp.log(DENSE.diagonal(backend, covariance_root)), axis=-1)
            / specific_variances.shape[-1]
        )
        log_diagonals = self.expand_scalars(log_det_per_feature) - 0.5 * xp.log(specific_variances)
        # Adding 0 * log_diagonals propagates NaN.
        return xp.concat(
            [1 / specific_variances + 0 * log_diagonals, log_diagonals, projections], axis=-2
        )

    def compute_precision_diagonal(self, backend: Backend, precisions_cholesky: Array) -> Array:
        """Return 1 / ψ, the precisions given the factors, which determine the rounding error."""
        return precisions_cholesky[..., 0, :]

    def compute_squared_mahalanobis(
        self, backend: Backend, precisions_cholesky: Array, columns: Array
    ) -> Array:
        diagonal_distances = (precisions_cholesky[..., :1, :] @ (columns * columns))[..., 0, :]
        distances = diagonal_distances - backend.sum_squares(
            self.get_projections(precisions_cholesky) @ columns
        )
        return backend.xp.where(
            diagonal_distances == backend.xp.inf, diagonal_distances, backend.xp.abs(distances)
        )


LOW_RANK = LowRank()


def compute_min_specific_fraction(backend: Backend) -> float:
    """Compute the lower bound on ψ as a fraction of the feature's variance.

    ψ is computed as a difference, and keeps 5 significant digits at this bound (3 in float32).
    """
    eps = backend.get_epsilon(backend.accumulation_dtype)
    return min(1e5 * eps, math.sqrt(eps))


def estimate_factor_covariances(
    backend: Backend, counts: Array, linear_sums: Array, quadratic_sums: Array
) -> Array:
    """Estimate the covariances by one step of parameter-expanded EM (Liu, Rubin and Wu 1998).

    x is regressed on the factors, whose covariance is also estimated and then absorbed into W.
    Standard EM fixes it at I, and needs hundreds of steps to find the scale of a strong factor.

    `linear_sums` (B, k, d) holds the sums of x. `quadratic_sums` (B, k, 1 + q, 1 + d + q) holds the
    expected sums of z times (1, x, z) in its last q rows, and the sums of x² in the x columns of
    its first row.
    """
    xp, d = backend.xp, linear_sums.shape[-1]
    counts = xp.where(counts > 0, counts, 1.0)[..., None]
    mean, latent_mean = linear_sums / counts, quadratic_sums[..., 1:, :1] / counts[..., None]
    variances = quadratic_sums[..., 0, 1 : 1 + d] / counts - mean * mean
    cross_scatter = quadratic_sums[..., 1:, 1 : 1 + d] - latent_mean * linear_sums[..., None, :]
    latent_covariance = (
        quadratic_sums[..., 1:, 1 + d :] / counts[..., None] - latent_mean * latent_mean.mT
    )
    # The kernels' z is the model's z times a triangular matrix, which this root inverts. Any other
    # root would rotate the loadings in every step, which breaks momentum.
    inverse_root = backend.compute_inverse_cholesky(
        xp.flip(DENSE.symmetrize(latent_covariance), axis=(-2, -1))
    )
    # The root of an empty component is set to 0.
    inverse_root = xp.flip(xp.where(xp.isfinite(inverse_root), inverse_root, 0.0), axis=(-2, -1))
    loadings = (inverse_root.mT / counts[..., None]) @ cross_scatter
    specific_variances = variances - backend.sum_squares(loadings)
    return LOW_RANK.pack_covariances(
        backend,
        xp.maximum(specific_variances, compute_min_specific_fraction(backend) * variances),
        loadings,
    )


def keep_principal_factors(backend: Backend, covariances: Array, q: int) -> Array:
    """Keep the `q` strongest factors, in decreasing order, and add the others' variance to ψ.

    Strength is measured relative to ψ, so it is invariant to the units of the features.
    """
    xp = backend.xp
    specific_variances, loadings = LOW_RANK.unpack_covariances(covariances)
    min_specific_variances = compute_min_specific_fraction(backend) * LOW_RANK.diagonal(
        backend, covariances
    )
    scaled_loadings = (
        loadings
        * xp.where(
            min_specific_variances > 0,
            1 / xp.maximum(specific_variances, min_specific_variances),
            0.0,
        )[..., None, :]
    )
    rotated_loadings = backend.eigh(-(scaled_loadings @ loadings.mT))[1].mT @ loadings
    if q < rotated_loadings.shape[-2]:
        specific_variances = specific_variances + backend.sum_squares(rotated_loadings[..., q:, :])
    return LOW_RANK.pack_covariances(backend, specific_variances, rotated_loadings[..., :q, :])


def pool_factor_covariances(
    backend: Backend,
    first_covariances: Array,
    second_covariances: Array,
    second_fraction: Array,
    mean_difference: Array,
) -> Array:
    """Compute the covariance of the union of two groups whose means differ by `mean_difference`.

    The second group has `second_fraction` (B, k) of the rows. The 2q + 1 factors are reduced to q.
    """
    xp, first_fraction = backend.xp, 1 - second_fraction
    (first_specific, first_loadings), (second_specific, second_loadings) = map(
        LOW_RANK.unpack_covariances, (first_covariances, second_covariances)
    )
    loading_terms = [
        (first_fraction, first_loadings),
        (second_fraction, second_loadings),
        (first_fraction * second_fraction, mean_difference[..., None, :]),
    ]
    loadings = xp.concat(
        [LOW_RANK.expand_scalars(xp.sqrt(w)) * term for w, term in loading_terms], axis=-2
    )
    specific_variances = (
        first_fraction[..., None] * first_specific + second_fraction[..., None] * second_specific
    )
    return keep_principal_factors(
        backend,
        LOW_RANK.pack_covariances(backend, specific_variances, loadings),
        first_loadings.shape[-2],
    )
