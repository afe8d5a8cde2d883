"""The parameters of a `Mixture`, in the form for closed-form operations and autodiff."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from .._backend import Array, Backend, DType, TracingBackend, move_array
from .._extensions.factor_analysis.structure import LOW_RANK
from .._model.structure import DENSE, CovarianceStructure
from .._validation import broadcast_shapes
from .blocks import index_batch_axes
from .predictor import Predictor


class DistributionParameters(NamedTuple):
    """Parameter arrays whose leading axes broadcast against each other.

    Unlike `MixtureParameters`, it stores the weights and not their logarithms, which have no
    derivative at a weight of 0.
    """

    structure: CovarianceStructure
    weights: Array
    """(..., k), normalized."""
    means: Array
    """(..., k, d)."""
    covariances: Array
    """In the layout of `structure`, with any leading axes instead of the axis B."""
    precisions_cholesky: Array
    """None if built with `factorize=False`, which is valid only for traced log-densities."""

    @classmethod
    def from_public_arrays(
        cls,
        backend: Backend,
        structure: CovarianceStructure,
        arrays: Sequence[Array],
        factorize: bool = True,
    ) -> Self:
        """Build from a family's `fields`, and compute the precision factors if they are omitted.

        The weights are normalized and the covariances symmetrized, so that gradients respect those
        constraints.
        """
        xp, (weights, means, *matrices) = backend.xp, arrays
        if structure.is_low_rank:
            loadings, specific_variances = matrices
            shape = broadcast_shapes(loadings.shape[:-1], specific_variances.shape)
            loadings = xp.broadcast_to(loadings, (*shape, loadings.shape[-1])).mT
            matrices = [
                LOW_RANK.pack_covariances(
                    backend, xp.broadcast_to(specific_variances, shape), loadings
                )
            ]
        else:
            matrices = [to_internal_shape(backend, structure, m, means.shape[-1]) for m in matrices]
        if not factorize:
            matrices = [matrices[0], None]
        elif len(matrices) == 1:
            covariances = structure.symmetrize(matrices[0])
            matrices = [covariances, structure.compute_precision_cholesky(backend, covariances)]
        return cls(structure, weights / xp.sum(weights, axis=-1, keepdims=True), means, *matrices)

    @property
    def core_ndims(self) -> tuple[int, ...]:
        """The number of axes of each array that belong to one mixture."""
        covariance_ndim = 3 if self.structure.has_correlations else 2
        return 1, 2, covariance_ndim, covariance_ndim

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return broadcast_shapes(
            *[array.shape[:-ndim] for array, ndim in self._pair_with_core_ndims()]
        )

    def _pair_with_core_ndims(self) -> list[tuple[Array, int]]:
        arrays = self.weights, self.means, self.covariances, self.precisions_cholesky
        return list(zip(arrays, self.core_ndims, strict=True))

    def select_mixture(self, index: tuple[int, ...]) -> Self:
        """Return the parameters at `index` of a batch that these parameters broadcast to."""
        arrays = [index_batch_axes(*pair, index) for pair in self._pair_with_core_ndims()]
        return type(self)(self.structure, *arrays)

    def to_dense(self, backend: Backend) -> Self:
        """Convert diagonal or factor covariances to matrices."""
        if self.structure.is_dense:
            return self
        covariances = self.structure.to_dense(backend, self.covariances)
        return self._replace(structure=DENSE).replace_components(backend, self.means, covariances)

    def replace_components(self, backend: Backend, means: Array, covariances: Array) -> Self:
        """Replace the means and covariances, and recompute the precision factors."""
        factors = self.structure.compute_precision_cholesky(backend, covariances)
        return self._replace(means=means, covariances=covariances, precisions_cholesky=factors)

    def to_public_arrays(self) -> list[Array]:
        """Convert to the four `fields` of the structure's family."""
        if self.structure.is_low_rank:
            specific_variances, loadings = LOW_RANK.unpack_covariances(self.covariances)
            return [self.weights, self.means, loadings.mT, specific_variances]
        matrices = self.covariances, self.precisions_cholesky
        return [self.weights, self.means, *(to_public_shape(self.structure, m) for m in matrices)]

    def compute_variances(self, backend: Backend) -> Array:
        """Compute the variances (..., k, d), or (..., 1, d) if tied."""
        return self.structure.diagonal(backend, self.covariances)


def build_concrete_parameters(backend: Backend, predictor: Predictor) -> DistributionParameters:
    """Transfer the arrays of `predictor` to `backend`, in its accumulation dtype."""
    arrays = (
        predictor.weights,
        predictor.means,
        predictor.covariances,
        predictor.precisions_cholesky,
    )
    return DistributionParameters.from_public_arrays(
        backend,
        predictor.family.structure,
        [move_array(array, backend, backend.accumulation_dtype) for array in arrays],
    )


def build_traced_parameters(
    backend: TracingBackend,
    structure: CovarianceStructure,
    arrays: Sequence[Any],
    is_constant: bool,
    dtype: DType = None,
) -> DistributionParameters:
    """Convert a family's `fields` to `backend`, keeping gradients.

    By default they get the accumulation dtype and precision factors. With `dtype`, they are for one
    evaluation of densities in that dtype, which is faster without the factors.
    """
    converted = [
        backend.convert_constant(array)
        if is_constant
        else backend.convert_input(array, "A parameter")
        for array in arrays
    ]
    factorize, dtype = dtype is None, backend.accumulation_dtype if dtype is None else dtype
    return DistributionParameters.from_public_arrays(
        backend, structure, [backend.cast(array, dtype) for array in converted], factorize
    )


def to_internal_shape(
    backend: Backend, structure: CovarianceStructure, matrices: Array, d: int
) -> Array:
    """Convert public covariances or precision factors to the layout of `structure`."""
    if structure.is_spherical:
        return backend.xp.broadcast_to(matrices[..., None], (*matrices.shape, d))
    return matrices[..., None, :, :] if structure.is_tied else matrices


def to_public_shape(structure: CovarianceStructure, matrices: Array) -> Array:
    """Invert `to_internal_shape`."""
    if structure.is_spherical:
        return matrices[..., 0]
    return matrices[..., 0, :, :] if structure.is_tied else matrices
