"""Storage layouts of covariances. Parameters and sufficient statistics each carry their layout.

| Structure | Shape            | Holds                                    |
|-----------|------------------|------------------------------------------|
| Dense     | (B, k, d, d)     | a matrix for each component              |
| Tied      | (B, 1, d, d)     | one matrix for all components            |
| Diagonal  | (B, k, d)        | each component's variances               |
| Spherical | (B, k, d)        | one variance per component, repeated     |


A covariance's *precision factor* (`precisions_cholesky`) is the upper-triangular U with
U Uᵀ = Σ⁻¹, or the diagonal of U.
"""

from typing import NamedTuple, cast

from .._backend import Array, Backend, map_matrices


class StaticNode(NamedTuple):
    """A pytree node with no leaves, which can accompany arrays into a compiled function or task."""


class _BaseStructure(StaticNode):
    name: str
    """The `covariance_type` whose attributes have this structure."""
    is_dense = False
    is_tied = False
    is_spherical = False
    is_low_rank = False
    has_correlations = False
    """Whether it can represent correlations between features."""
    singular_margin = 1.0
    """Features within this factor of the singularity threshold are regularized together."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name)


class _AdditiveStructure(_BaseStructure):
    """A structure whose covariances add and scale elementwise."""

    def diagonal(self, backend: Backend, matrices: Array) -> Array:
        raise NotImplementedError

    def from_diagonal(self, backend: Backend, diagonals: Array) -> Array:
        raise NotImplementedError

    def add_diagonal(self, backend: Backend, matrices: Array, diagonals: Array) -> Array:
        return matrices + self.from_diagonal(backend, diagonals)

    def compute_log_diagonal(self, backend: Backend, precisions_cholesky: Array) -> Array:
        return backend.xp.log(self.diagonal(backend, precisions_cholesky))

    @property
    def additive_structure(self) -> "CovarianceStructure":
        """The structure that stores the part of a scatter that adds elementwise."""
        return cast("CovarianceStructure", self)

    def get_min_variance_fraction(self, backend: Backend) -> float:
        """Return the smallest representable ratio of a conditional variance to its variance."""
        return 0.0

    def center_sums(
        self, backend: Backend, counts: Array, linear_sums: Array, quadratic_sums: Array
    ) -> Array:
        """Compute the scatter about the means from sums of 1, x and x xᵀ."""
        shift = linear_sums / backend.xp.where(counts > 0, counts, 1.0)[..., None]
        scatter = self.outer(linear_sums, -shift)
        scatter += quadratic_sums
        return backend.xp.sum(scatter, axis=1, keepdims=True) if self.is_tied else scatter

    def merge_scatter(
        self,
        backend: Backend,
        scatters: tuple[Array, Array],
        counts: tuple[Array, Array],
        mean_difference: Array,
    ) -> Array:
        """Compute the scatter of the union of two groups whose means differ by `step`."""
        total = counts[0] + counts[1]
        weight = counts[0] * (counts[1] / backend.xp.where(total > 0, total, 1.0))
        between = self.outer(mean_difference * weight[..., None], mean_difference)
        if self.is_tied:
            between = backend.xp.sum(between, axis=1, keepdims=True)
        return scatters[0] + scatters[1] + between

    def outer(self, x: Array, y: Array) -> Array:
        raise NotImplementedError


class DenseStructure(_AdditiveStructure):
    name = "full"
    is_dense = True
    has_correlations = True

    def expand_scalars(self, values: Array) -> Array:
        """Append axes to one scalar per component, so that it broadcasts against covariances."""
        return values[..., None, None]

    def outer(self, x: Array, y: Array) -> Array:
        return x[..., :, None] * y[..., None, :]

    def diagonal(self, backend: Backend, matrices: Array) -> Array:
        return backend.xp.linalg.diagonal(matrices)

    def from_diagonal(self, backend: Backend, diagonals: Array) -> Array:
        return diagonals[..., None] * backend.cast(
            backend.eye(diagonals.shape[-1]), diagonals.dtype
        )

    def to_dense(self, backend: Backend, matrices: Array) -> Array:
        return matrices

    def symmetrize(self, matrices: Array) -> Array:
        return 0.5 * (matrices + matrices.mT)

    def compute_precision_cholesky(self, backend: Backend, covariances: Array) -> Array:
        return map_matrices(backend, backend.compute_inverse_cholesky, covariances)

    def compute_precisions(self, precisions_cholesky: Array) -> Array:
        return precisions_cholesky @ precisions_cholesky.mT

    def compute_precision_diagonal(self, backend: Backend, precisions_cholesky: Array) -> Array:
        return backend.dot_rows(precisions_cholesky, precisions_cholesky)

    def compute_product_trace(self, backend: Backend, x: Array, y: Array) -> Array:
        """Compute the trace of the product of two symmetric matrices."""
        return backend.xp.sum(backend.dot_rows(x, y), axis=-1)

    def matvec(self, matrices: Array, vectors: Array) -> Array:
        """Multiply each component's symmetric matrix by its vector."""
        return (matrices @ vectors[..., None])[..., 0]

    def transform_vectors(self, vectors: Array, matrices: Array) -> Array:
        """Compute v U for each component's vector v. A precision factor U whitens v."""
        return (vectors[..., None, :] @ matrices)[..., 0, :]

    def transform_covariances(self, covariances: Array, matrices: Array) -> Array:
        """Compute Uᵀ A U: the covariance of v U, where v has the covariance A."""
        return matrices.mT @ covariances @ matrices

    def invert_precision_cholesky(self, covariances: Array, precisions_cholesky: Array) -> Array:
        """Compute U⁻¹ = Uᵀ Σ."""
        return precisions_cholesky.mT @ covariances

    def compute_eigenvalues(self, backend: Backend, matrices: Array) -> Array:
        return backend.eigvalsh(matrices)

    def compute_squared_mahalanobis(
        self, backend: Backend, precisions_cholesky: Array, columns: Array
    ) -> Array:
        """Compute |Uᵀ x|² for each column x of `columns` (..., d, m)."""
        return backend.sum_squares(precisions_cholesky.mT @ columns)

    def compute_gram(self, backend: Backend, columns: Array) -> Array:
        """Sum x xᵀ over the columns x of `columns` (..., d, m)."""
        return columns @ columns.mT

    def compute_log_determinants(self, backend: Backend, covariances: Array) -> Array:
        return backend.xp.linalg.slogdet(covariances)[1]

    def whiten_rows(
        self, backend: Backend, covariances: Array, precisions_cholesky: Array, rows: Array
    ) -> Array:
        """Transform offsets (B, k, m, d) so that each component's covariance is the identity."""
        return rows @ precisions_cholesky

    def unwhiten_rows(
        self, backend: Backend, covariances: Array, precisions_cholesky: Array, rows: Array
    ) -> Array:
        """Invert `whiten_rows`."""
        return rows @ self.invert_precision_cholesky(covariances, precisions_cholesky)

    def rescale_covariances(
        self, backend: Backend, covariances: Array, axes: Array, axial: Array, radial: Array
    ) -> Array:
        """Multiply variances by `axial` along `axes` (whitened length 1), elsewhere by `radial`."""
        axial_term = self.outer((axial - radial)[..., None] * axes, axes)
        return self.expand_scalars(radial) * covariances + axial_term


class TiedStructure(DenseStructure):
    name = "tied"
    is_tied = True

    def matvec(self, matrices: Array, vectors: Array) -> Array:
        return vectors @ matrices[:, 0, ...]

    def transform_vectors(self, vectors: Array, matrices: Array) -> Array:
        return vectors @ matrices[:, 0, ...]


class DiagonalStructure(_AdditiveStructure):
    """Diagonal covariances. `DenseStructure` documents the methods."""

    name = "diag"

    def expand_scalars(self, values: Array) -> Array:
        return values[..., None]

    def outer(self, x: Array, y: Array) -> Array:
        return x * y

    def diagonal(self, backend: Backend, matrices: Array) -> Array:
        return matrices

    def from_diagonal(self, backend: Backend, diagonals: Array) -> Array:
        return diagonals

    def to_dense(self, backend: Backend, matrices: Array) -> Array:
        return DENSE.from_diagonal(backend, matrices)

    def symmetrize(self, matrices: Array) -> Array:
        return matrices

    def compute_precision_cholesky(self, backend: Backend, covariances: Array) -> Array:
        return 1 / backend.xp.sqrt(covariances)

    def compute_precisions(self, precisions_cholesky: Array) -> Array:
        return precisions_cholesky * precisions_cholesky

    def compute_precision_diagonal(self, backend: Backend, precisions_cholesky: Array) -> Array:
        return precisions_cholesky * precisions_cholesky

    def compute_product_trace(self, backend: Backend, x: Array, y: Array) -> Array:
        return backend.dot_rows(x, y)

    def matvec(self, matrices: Array, vectors: Array) -> Array:
        return matrices * vectors

    def transform_vectors(self, vectors: Array, matrices: Array) -> Array:
        return vectors * matrices

    def transform_covariances(self, covariances: Array, matrices: Array) -> Array:
        return matrices * covariances * matrices

    def invert_precision_cholesky(self, covariances: Array, precisions_cholesky: Array) -> Array:
        return precisions_cholesky * covariances

    def compute_eigenvalues(self, backend: Backend, matrices: Array) -> Array:
        return matrices

    def compute_squared_mahalanobis(
        self, backend: Backend, precisions_cholesky: Array, columns: Array
    ) -> Array:
        return backend.sum_squares(precisions_cholesky[..., None] * columns)

    def compute_gram(self, backend: Backend, columns: Array) -> Array:
        return backend.xp.sum(columns * columns, axis=-1)

    def compute_log_determinants(self, backend: Backend, covariances: Array) -> Array:
        return backend.xp.sum(backend.xp.log(covariances), axis=-1)

    def whiten_rows(
        self, backend: Backend, covariances: Array, precisions_cholesky: Array, rows: Array
    ) -> Array:
        return rows * precisions_cholesky[..., None, :]

    def unwhiten_rows(
        self, backend: Backend, covariances: Array, precisions_cholesky: Array, rows: Array
    ) -> Array:
        return rows / precisions_cholesky[..., None, :]

    def rescale_covariances(
        self, backend: Backend, covariances: Array, axes: Array, axial: Array, radial: Array
    ) -> Array:
        return self.expand_scalars(radial) * covariances


class SphericalStructure(DiagonalStructure):
    name = "spherical"
    is_spherical = True

    def compute_log_determinants(self, backend: Backend, covariances: Array) -> Array:
        return covariances.shape[-1] * backend.xp.log(backend.xp.mean(covariances, axis=-1))


CovarianceStructure = DenseStructure | DiagonalStructure
DENSE, TIED, DIAGONAL, SPHERICAL = (
    DenseStructure(),
    TiedStructure(),
    DiagonalStructure(),
    SphericalStructure(),
)
