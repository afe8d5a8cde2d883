"""The covariance family of a mixture of factor analyzers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..._backend import Array, Backend
from ..._model.families import CovarianceFamily
from ..._model.structure import CovarianceStructure
from .structure import LOW_RANK


@dataclass(frozen=True)
class FactorAnalysisFamily(CovarianceFamily):
    """Σ_k = W_k W_kᵀ + diag(ψ_k). The E-step statistics already have this form."""

    code: str = "factor"
    n_factors: int = 0
    """The number of columns of each W; 0 until it has been selected from the data."""
    parameter_names = ("weights", "means", "loadings", "specific_variances")

    @property
    def structure(self) -> CovarianceStructure:
        return LOW_RANK

    @property
    def has_variable_covariance(self) -> bool:
        return True

    def get_covariance_shape(self, k: int, d: int) -> tuple[int, ...]:
        return k, d, d

    def to_public_arrays(
        self, covariances: Array, precisions_cholesky: Array | None
    ) -> list[Array]:
        specific_variances, loadings = LOW_RANK.unpack_covariances(covariances)
        return [loadings.mT, specific_variances]

    def to_internal_arrays(
        self, backend: Backend, arrays: Sequence[Array], d: int
    ) -> tuple[Array, Array]:
        covariances = LOW_RANK.pack_covariances(backend, arrays[1], arrays[0].mT)[None, ...]
        return covariances, LOW_RANK.compute_precision_cholesky(backend, covariances)

    def count_parameters(self, k: int, d: int) -> int:
        """Count the parameters up to rotations of W, and at most those of a full covariance."""
        q = min(self.n_factors, d)
        return k * d + k - 1 + k * min(d + d * q - q * (q - 1) // 2, d * (d + 1) // 2)

    def count_min_rows(self, d: int) -> int:
        return min(self.n_factors + 2, d + 1)

    def count_min_sufficient_rows(self, d: int) -> float:
        """Solve d·((q + 1) / n)² = 1/16 for n. The left side is a new row's loss from bias in ψ."""
        return 4 * (self.count_min_rows(d) - 1) * math.sqrt(d)

    def count_stored_values(self, k: int, d: int) -> int:
        return k * (2 * d + self.n_factors * (d + self.n_factors))

    def count_row_operations(self, d: int) -> float:
        return self.count_parameters(1, d)

    def count_jointly_estimated_features(self, d: int) -> float:
        return min(self.n_factors + 1, d)

    def constrain_covariances(
        self, backend: Backend, empirical_covariances: Array, counts: Array, previous: Array | None
    ) -> Array:
        return empirical_covariances


def resolve_family(name: object, d: int = 1) -> CovarianceFamily:
    """Return the family of a `covariance_type`, including "factor"."""
    is_factor = isinstance(name, str) and name.upper() == "FACTOR"
    return FactorAnalysisFamily() if is_factor else CovarianceFamily.from_name(name, d)
