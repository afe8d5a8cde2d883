"""Kernels for rows with measurement errors: extreme deconvolution (Bovy, Hogg and Roweis 2011).

A row with measurement covariance S has covariance T = Σ + S under a component. With the score u =
T⁻¹(x − μ), its true value has mean μ + Σu and covariance Σ − ΣT⁻¹Σ. The E-step therefore sums only
u, u uᵀ and T⁻¹, which are multiplied by Σ once per component. A missing entry has an infinite
measurement variance.

The kernels support a single data set, and use the accumulation dtype.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ..._backend import Array, Backend, DType
from ..._dataset.blocks import Block, Call, Task
from ..._dataset.dataset import Dataset
from ..._kernels.base import LOG2_E, Kernel, PerRowArrays, PreparedBlock, Sums
from ..._kernels.selection import KernelSelector
from ..._model.families import CovarianceFamily
from ..._model.parameters import LOG_2PI, MixtureParameters, SufficientStatistics
from ..._model.structure import DENSE, DIAGONAL, CovarianceStructure
from .validation import extract_measurement_cov

_MIN_BLOCK_ROWS = 32
"""Operations are vectorized over all (row, component) pairs, so short blocks are efficient."""


class Derivatives(NamedTuple):
    """Each component's log-likelihood gradient and curvature, as responsibility-weighted sums."""

    structure: CovarianceStructure
    """Dense or diagonal, independently of the model's structure."""
    mean_gradient: Array
    """(B, k, d): Σ u, the gradient in μ."""
    covariance_gradient: Array
    """Σ (u uᵀ − T⁻¹), twice the gradient in Σ, with u centered on its mean."""
    precision: Array
    """Σ T⁻¹, the information about μ."""
    squared_precisions: Array
    """(B, k, d): Σ (T⁻¹)ⱼⱼ², twice the information about each variance."""
    data_variances: Array
    """(1, d): the fallback scale for parameters about which the rows have no information."""

    def compute_em_update(
        self, backend: Backend, model: MixtureParameters, counts: Array
    ) -> tuple[Array, Array]:
        """Compute the EM update of each mean and of each scatter."""
        structure, covariances = self.structure, model.covariances
        if structure.is_dense:
            covariances = model.structure.to_dense(backend, covariances)
        mean_shift = (
            structure.matvec(covariances, self.mean_gradient)
            / _replace_zero_counts(backend, counts)[..., None]
        )
        scatter_change = structure.symmetrize(
            structure.transform_covariances(self.covariance_gradient, covariances)
        )
        return mean_shift, convert_scatter_structure(
            backend, scatter_change, structure, model.structure
        )


def _replace_zero_counts(backend: Backend, counts: Array) -> Array:
    return backend.xp.where(counts > 0, counts, 1.0)


def convert_scatter_structure(
    backend: Backend, sums: Array, source: CovarianceStructure, target: CovarianceStructure
) -> Array:
    """Convert the per-component `sums` from the `source` structure to a `target` scatter."""
    if target.is_tied:
        return backend.xp.sum(sums, axis=1, keepdims=True)
    return sums if target.is_dense else source.diagonal(backend, sums)


class _Features(NamedTuple):
    entries: Array
    missing_mask: Array
    """(d, m): 1 for a missing entry, 0 for an observed one."""
    constants: Array
    """(m,): −½ log 2π times the number of observed entries."""


class _KernelArrays(NamedTuple):
    model: MixtureParameters
    theta: Array
    min_pivots: Array | None = None
    """(d, B·k, 1): each feature's variance given the preceding ones. Errors only increase it."""


class DeconvolutionKernel(_KernelArrays, Kernel):
    """Base class. Sums 1, u, u uᵀ, T⁻¹ and (T⁻¹)ⱼⱼ², always about the means of the model."""

    is_centered = True
    has_cancellation = False
    sum_structure: CovarianceStructure

    @staticmethod
    def _pack_entries(
        backend: Backend, x: Array, measurement_cov: Array, missing_variances: Array
    ) -> Array:
        """Pack `x` (d, m) with the sum of `measurement_cov` and `missing_variances` (d, m)."""
        raise NotImplementedError

    @classmethod
    def prepare_blocks(
        cls, backend: Backend, block: Block, center: Array, dtype: DType
    ) -> list[PreparedBlock]:
        xp, x = backend.xp, backend.copy(backend.cast(block.x[0, ...], dtype).mT)
        is_missing = xp.isnan(x)
        missing_mask = backend.cast(is_missing, dtype)
        x, missing_variances = (
            xp.where(is_missing, center.mT, x),
            xp.where(is_missing, xp.inf, missing_mask),
        )
        constants = (-0.5 * LOG_2PI) * xp.sum(1 - missing_mask, axis=0)
        entries = cls._pack_entries(
            backend, x, extract_measurement_cov(backend, block), missing_variances
        )
        return [
            PreparedBlock(
                _Features(entries, missing_mask, constants),
                PerRowArrays.from_block(backend, block, dtype),
            )
        ]

    @classmethod
    def build_task(
        cls, backend: Backend, shape: tuple[int, int, int], center: Array, dtype: DType, run: Call
    ) -> Task:
        return (
            super()
            .build_task(backend, shape, center, dtype, run)
            ._replace(min_block_rows=_MIN_BLOCK_ROWS)
        )

    def _compute_log2_joint(
        self, backend: Backend, features: _Features, doubled_log_density: Array
    ) -> Array:
        """Compute `compute_log_joint` from `doubled_log_density`, −log|T| − (x − μ)ᵀ T⁻¹ (x −
        μ)."""
        log_weights = self.model.log_weights[..., None]
        doubled_log_density = backend.xp.reshape(doubled_log_density, (*log_weights.shape[:2], -1))
        doubled_log_density *= 0.5 * LOG2_E
        doubled_log_density += LOG2_E * features.constants
        doubled_log_density += LOG2_E * log_weights
        return doubled_log_density

    def complete_features(self, backend: Backend, features: Any) -> Any:
        return self.compute_log_joint(backend, features)[1]

    def compute_deconvolved_offsets(self, backend: Backend, features: Any) -> Array:
        """Compute Σu (B, k, d, m), the posterior means of the true values minus μ.

        `features` is the second result of `compute_log_joint`.
        """
        raise NotImplementedError

    @staticmethod
    def get_data_totals(data: Dataset) -> Array:
        return data.variances

    def compute_auxiliary(self, backend: Backend, sums: Sums, totals: Array | None) -> Derivatives:
        counts, score_sums, outer_sums, precision, squared_precisions = sums[:5]
        centered_sums = outer_sums - self.sum_structure.outer(
            score_sums, score_sums / _replace_zero_counts(backend, counts)[..., None]
        )
        return Derivatives(
            self.sum_structure,
            score_sums,
            centered_sums - precision,
            precision,
            squared_precisions,
            totals,
        )

    def compute_statistics(
        self,
        backend: Backend,
        sums: Sums,
        model: MixtureParameters,
        origins: Array,
        totals: Array | None,
    ) -> tuple[SufficientStatistics, float]:
        mean_shift, scatter_change = self.compute_auxiliary(
            backend, sums, totals
        ).compute_em_update(backend, model, sums[0])
        statistics = SufficientStatistics(
            model.structure, sums[0], model.means + mean_shift, scatter_change
        )
        scatter = (
            model.structure.expand_scalars(statistics.compute_scatter_counts(backend))
            * model.covariances
        )
        return statistics._replace(scatter=scatter + scatter_change), 0.0


class DiagonalDeconvolutionKernel(DeconvolutionKernel):
    """For independent errors and diagonal covariances, where all operations are elementwise."""

    sum_structure = DIAGONAL

    @staticmethod
    def _pack_entries(
        backend: Backend, x: Array, measurement_cov: Array, missing_variances: Array
    ) -> Array:
        return backend.xp.stack([x, measurement_cov + missing_variances])

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return 3 * d + 1, n_models * k * (5 * d + 2), 4 * d

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        return cls(model, backend.xp.stack([-model.means, model.covariances])[..., None])

    def compute_log_joint(self, backend: Backend, features: _Features) -> tuple[Array, Any]:
        offsets_and_variances = backend.add(self.theta, features.entries[:, None, None, :, :])
        offsets, precisions = offsets_and_variances[0, ...], offsets_and_variances[1, ...]
        precisions **= -1
        u = backend.multiply(offsets, precisions)
        terms = backend.xp.log(precisions + features.missing_mask)
        offsets *= u
        terms -= offsets
        return self._compute_log2_joint(backend, features, backend.xp.sum(terms, axis=2)), (
            u,
            precisions,
        )

    def compute_deconvolved_offsets(self, backend: Backend, features: Any) -> Array:
        return self.model.covariances[..., None] * features[0]

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        joint = joint if scale is None else joint * scale
        sums = [backend.xp.sum(joint, axis=2)]
        for values in features:
            sums.append((values @ joint[..., None])[..., 0])
            values *= values
            sums.append((values @ joint[..., None])[..., 0])
        return tuple(sums)


class DenseDeconvolutionKernel(DeconvolutionKernel):
    """Factorizes one matrix for each (row, component) pair.

    LAPACK would process them sequentially. Here the matrix axes come first, and each elimination
    step is vectorized over all pairs.
    """

    sum_structure = DENSE

    @staticmethod
    def _pack_entries(
        backend: Backend, x: Array, measurement_cov: Array, missing_variances: Array
    ) -> Array:
        """Pack the augmented matrices [S | x], of shape (d, d + 1, 1, m)."""
        on_diagonal = backend.eye(x.shape[0])[..., None] > 0
        if measurement_cov.ndim == 2:
            matrices = backend.xp.where(on_diagonal, measurement_cov + missing_variances, 0.0)
        else:
            matrices = backend.xp.where(
                on_diagonal, measurement_cov + missing_variances, measurement_cov
            )
        return backend.xp.concat([matrices, x[:, None, :]], axis=1)[:, :, None, :]

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        return (d + 1) ** 2, n_models * k * (2 * d * (d + 2) + 2), 2 * d * (d + 1)

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        """Build θ, the augmented matrices [Σ | −μ], of shape (d, d + 1, B·k, 1)."""
        xp, structure, (n_models, k, d) = backend.xp, model.structure, model.means.shape
        covariances = xp.broadcast_to(
            structure.to_dense(backend, model.covariances), (n_models, k, d, d)
        )
        theta = xp.concat([covariances, -model.means[..., None]], axis=3)
        theta = xp.permute_dims(xp.reshape(theta, (n_models * k, d, d + 1)), (1, 2, 0))
        min_pivots = xp.broadcast_to(
            structure.diagonal(backend, model.precisions_cholesky) ** -2, (n_models, k, d)
        )
        min_pivots = xp.reshape(min_pivots, (n_models * k, d)).mT
        return cls(model, backend.copy(theta)[..., None], backend.copy(min_pivots)[..., None])

    def _factorize_matrices(self, backend: Backend, augmented: Array) -> tuple[Array, Array]:
        """Transform [T | x − μ] into [W | W(x − μ)], where W is lower triangular and WᵀW = T⁻¹.

        This is an in-place Cholesky elimination: each column of W overwrites an eliminated column
        of T. Also return the diagonal of W.
        """
        xp, d, inverse_roots = backend.xp, augmented.shape[0], []
        assert self.min_pivots is not None
        for j in range(d):
            # Rounding error in a large singular S could make a pivot too small or negative.
            inverse_roots.append(
                1 / xp.sqrt(xp.maximum(augmented[j, j, ...], self.min_pivots[j, ...]))
            )
            augmented = backend.put_(augmented, (j, j, ...), 1.0)
            augmented = backend.apply_binary_op_(
                augmented, (j, ...), "multiply", augmented[j, ...], inverse_roots[j]
            )
            if j + 1 < d:
                trailing = slice(j + 1, d)
                augmented = backend.put_(augmented, (trailing, j, ...), 0.0)
                update = backend.multiply(
                    augmented[j, trailing, None, ...], augmented[j, None, ...]
                )
                augmented = backend.apply_binary_op_(
                    augmented, (trailing, ...), "subtract", augmented[trailing, ...], update
                )
                augmented = backend.put_(augmented, (j, trailing, ...), 0.0)
                del update
        return augmented, xp.stack(inverse_roots)

    def compute_log_joint(self, backend: Backend, features: _Features) -> tuple[Array, Any]:
        xp, d = backend.xp, self.theta.shape[0]
        augmented, inverse_roots = self._factorize_matrices(
            backend, backend.add(self.theta, features.entries)
        )
        squared_norms = xp.reshape(
            backend.sum_squares(xp.reshape(augmented, (d, -1))), augmented.shape[1:]
        )
        inverse_roots += features.missing_mask[:, None, :]
        doubled_log_density = 2 * xp.sum(xp.log(inverse_roots), axis=0) - squared_norms[d, ...]
        return self._compute_log2_joint(backend, features, doubled_log_density), (
            augmented,
            squared_norms[:d, ...],
        )

    def _compute_scores(self, backend: Backend, augmented: Array) -> Array:
        """Compute u = T⁻¹(x − μ), of shape (B·k, d, m)."""
        d = augmented.shape[0]
        return backend.xp.permute_dims(
            backend.sum_products(augmented[:, :d, ...], augmented[:, d:, ...]), (1, 0, 2)
        )

    def compute_entry_terms(self, backend: Backend, features: _Features) -> tuple[Array, Array]:
        """Compute u and the diagonal of T⁻¹, each (B·k, d, m)."""
        augmented, diagonals = self.complete_features(backend, features)
        return self._compute_scores(backend, augmented), backend.xp.permute_dims(
            diagonals, (1, 0, 2)
        )

    def compute_deconvolved_offsets(self, backend: Backend, features: Any) -> Array:
        u = backend.xp.reshape(
            self._compute_scores(backend, features[0]), (*self.model.means.shape, -1)
        )
        return self.model.structure.to_dense(backend, self.model.covariances) @ u

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        xp, (augmented, diagonals), (n_models, k, d) = backend.xp, features, self.model.means.shape
        joint = xp.reshape(joint if scale is None else joint * scale, (n_models * k, 1, -1))
        u = self._compute_scores(backend, augmented)
        inverse_factors = augmented[:, :d, ...]
        weighted = backend.multiply(inverse_factors, joint[None, None, :, 0, :])
        precision = xp.permute_dims(weighted, (0, 2, 1, 3)) @ xp.permute_dims(
            inverse_factors, (0, 2, 3, 1)
        )
        diagonals *= diagonals
        sums = (
            xp.sum(joint, axis=(1, 2)),
            (u @ joint.mT)[..., 0],
            (u * joint) @ u.mT,
            xp.sum(precision, axis=0),
            (xp.permute_dims(diagonals, (1, 0, 2)) @ joint.mT)[..., 0],
        )
        return tuple(xp.reshape(array, (n_models, k, *array.shape[1:])) for array in sums)


@dataclass(frozen=True)
class DeconvolutionKernelSelector(KernelSelector):
    """Selects the kernel for rows with measurement errors, which may also have missing entries."""

    correlated: bool
    """Whether `measurement_cov` holds matrices instead of variances."""
    supports_grouping = False

    def get_fast_kernel(self, structure: CovarianceStructure, n_components: float, d: int) -> None:
        return None

    def get_stable_kernel(self, structure: CovarianceStructure) -> type[Kernel]:
        return (
            DenseDeconvolutionKernel
            if structure.is_dense or self.correlated
            else DiagonalDeconvolutionKernel
        )

    def count_row_operations(self, family: CovarianceFamily, d: int) -> float:
        return 4 * d**3 + 40 * d * d if family.structure.is_dense or self.correlated else 60 * d
