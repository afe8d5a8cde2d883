"""The fourteen covariance families, each with its M-step and its parameter count.

Σ_k = λ_k D_k A_k D_kᵀ has a volume λ, a shape A (diagonal, determinant 1) and an orientation D. A
code states, in that order, whether each is Equal across components, Variable, or the Identity
(Celeux and Govaert 1995). An M-step selects the axes D, then solves a diagonal problem in them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._backend import Array, Backend, NumPyArray
from .structure import DENSE, DIAGONAL, SPHERICAL, TIED, CovarianceStructure

SKLEARN_TYPE_CODES = {"spherical": "VII", "diag": "VVI", "tied": "EEE", "full": "VVV"}
UNIVARIATE_CODES = {"E": "EII", "V": "VII"}
"""mclust's codes for equal and variable variances."""
FAMILY_CODES = (
    *("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE"),
    *("VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"),
)
# Five families have no closed-form M-step. Their inner iterations start from the previous
# covariances and each increases the likelihood, so a small fixed count suffices, which avoids a
# host transfer for a convergence check.
_COLD_START_ITERATIONS, _WARM_START_ITERATIONS = 24, 2


@dataclass(frozen=True)
class CovarianceFamily:
    """A constraint on the covariances."""

    code: str
    parameter_names = ("weights", "means", "covariances", "precisions_cholesky")
    """Names of the public arrays that define a model."""

    @classmethod
    def from_name(cls, name: object, d: int = 1) -> "CovarianceFamily":
        """Parse the `covariance_type` `name`. Pass the number of features `d` if it is known."""
        code = SKLEARN_TYPE_CODES.get(name, name.upper()) if isinstance(name, str) else None
        if code in UNIVARIATE_CODES:
            if d > 1:
                raise ValueError(
                    f"covariance_type={name!r} is for one feature, but there are {d}. Use "
                    f"'{code * 3}', or another three-letter code."
                )
            code = UNIVARIATE_CODES[code]
        if code not in FAMILY_CODES:
            raise ValueError(
                f"covariance_type={name!r} is not known. Use 'full', 'tied', 'diag', 'spherical', "
                f"'factor' or one of {', '.join(FAMILY_CODES)}; or for one feature, 'E' or 'V'."
            )
        return cls(code)

    @cached_property
    def structure(self) -> CovarianceStructure:
        """The most compact structure that can store this family's covariances."""
        if self.code[2] == "I":
            return SPHERICAL if self.code[1] == "I" else DIAGONAL
        return TIED if self.code == "EEE" else DENSE

    @property
    def has_variable_covariance(self) -> bool:
        """Whether the volume, shape or orientation varies between components."""
        return "V" in self.code

    def get_covariance_shape(self, k: int, d: int) -> tuple[int, ...]:
        """Return the shape of the public `covariances_` array."""
        shapes = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
        return shapes[self.structure.name]

    def to_public_shape(self, matrices: Array) -> Array:
        """Convert a batch of covariances or precision factors to the public shape."""
        if self.structure.is_spherical:
            return matrices[..., 0]
        return matrices[:, 0, ...] if self.structure.is_tied else matrices

    def to_internal_shape(self, backend: Backend, matrices: Array, d: int) -> Array:
        """Convert one model's public covariances or precision factors to a batch of one."""
        if self.structure.is_spherical:
            return backend.xp.broadcast_to(matrices[None, :, None], (1, matrices.shape[0], d))
        return matrices[None, None, ...] if self.structure.is_tied else matrices[None, ...]

    def to_public_arrays(
        self, covariances: Array, precisions_cholesky: Array | None
    ) -> list[Array]:
        """Return batches of the last two public arrays; the last may need `precisions_cholesky`."""
        return [
            self.to_public_shape(m) for m in (covariances, precisions_cholesky) if m is not None
        ]

    def to_internal_arrays(
        self, backend: Backend, arrays: Sequence[Array], d: int
    ) -> tuple[Array, Array]:
        """Convert one model's public `arrays` to a batch of covariances and precision factors."""
        return self.to_internal_shape(backend, arrays[0], d), self.to_internal_shape(
            backend, arrays[1], d
        )

    def count_parameters(self, k: int, d: int) -> int:
        """Count the free parameters of the whole mixture."""
        counts = [{"I": 0, "E": 1, "V": k}[letter] for letter in self.code]
        return k * d + k - 1 + counts[0] + counts[1] * (d - 1) + counts[2] * d * (d - 1) // 2

    def compute_unshared_fraction(self, d: int) -> float:
        """Compute the fraction of an unconstrained covariance's parameters that is not shared."""
        n_unshared = self.count_parameters(2, d) - self.count_parameters(1, d) - d - 1
        return n_unshared / (d * (d + 1) / 2 if self.structure.is_dense else d)

    def count_min_rows(self, d: int) -> int:
        """Count the minimum rows that determine one component's unshared parameters."""
        if self.code[2] == "V":
            return d + 1
        return 2 if "V" in self.code else 1

    def count_min_sufficient_rows(self, d: int) -> float:
        """Count the rows that maximum likelihood needs, if more than its parameters imply."""
        return 0.0

    def count_stored_values(self, k: int, d: int) -> int:
        """Count the elements of the arrays of means and covariances."""
        return k * d + (1 if self.structure.is_tied else k) * (
            d * d if self.structure.is_dense else d
        )

    def count_component_parameters(self, d: int) -> int:
        """Count the free parameters that one additional component has."""
        return self.count_parameters(2, d) - self.count_parameters(1, d)

    def count_row_operations(self, d: int) -> float:
        """Count the multiplications per row and component in an E-step."""
        return d * d / 2 + d if self.structure.is_dense and not self.structure.is_tied else 2 * d

    def count_jointly_estimated_features(self, d: int) -> float:
        """Return the number of features whose covariance one component estimates jointly."""
        return d if self.code[2] == "V" else 1

    def constrain_covariances(
        self, backend: Backend, empirical_covariances: Array, counts: Array, previous: Array | None
    ) -> Array:
        """Compute the family's maximum-likelihood covariances from the unconstrained estimates.

        `counts` is the total row weight of each estimate. Iterative families start from `previous`.
        """
        xp = backend.xp
        volume, shape, orientation = tuple(self.code)
        if self.code in ("VVV", "EEE", "VVI"):
            return empirical_covariances
        weights = counts / xp.sum(counts, axis=1, keepdims=True)
        if orientation == "I":
            if shape == "I":
                empirical_covariances = xp.broadcast_to(
                    xp.mean(empirical_covariances, axis=-1, keepdims=True),
                    empirical_covariances.shape,
                )
            return (
                empirical_covariances
                if self.code == "VII"
                else _constrain_variances(
                    backend, self.code, empirical_covariances, weights, previous
                )
            )
        if shape == "E" and orientation == "E":
            return _fit_proportional_covariances(
                backend, DENSE, empirical_covariances, weights, previous
            )
        if shape == "V" and orientation == "V":
            volumes = _compute_volumes(
                backend,
                DENSE.diagonal(
                    backend, DENSE.compute_precision_cholesky(backend, empirical_covariances)
                )
                ** -2,
            )
            return empirical_covariances * DENSE.expand_scalars(
                xp.sum(weights * volumes, axis=1, keepdims=True) / volumes
            )
        if orientation == "V":
            variances, axes = _compute_principal_axes(backend, empirical_covariances)
            previous_variances = None if previous is None else DENSE.diagonal(backend, previous)
            variances = _constrain_variances(
                backend, self.code, variances, weights, previous_variances
            )
        else:
            variances, axes = _fit_common_axes(
                backend, volume + "VI", empirical_covariances, weights, previous
            )
        return (axes * variances[..., None, :]) @ axes.mT


def _compute_principal_axes(backend: Backend, matrices: Array) -> tuple[Array, Array]:
    """Compute ascending eigenvalues and eigenvectors, robustly to very different feature scales.

    LAPACK computes the small eigenvalues of such a matrix accurately only if its large entries come
    first.
    """
    xp = backend.xp
    order = xp.argsort(-DENSE.diagonal(backend, matrices), axis=-1, stable=True)
    permutation = backend.cast(
        order[..., None, :] == backend.arange(order.shape[-1])[:, None], matrices.dtype
    )
    variances, axes = backend.eigh(permutation.mT @ matrices @ permutation)
    return variances, permutation @ axes


def _compute_volumes(backend: Backend, variances: Array) -> Array:
    """Compute the geometric mean of `variances` over the features."""
    return backend.xp.exp(backend.xp.mean(backend.xp.log(variances), axis=-1))


def _constrain_variances(
    backend: Backend, code: str, variances: Array, weights: Array, previous: Array | None
) -> Array:
    """Fit `variances` (B, k, d) under the volume and shape constraints of `code`."""
    xp = backend.xp
    volume, shape = code[0], code[1]
    if volume == "V":
        return (
            variances
            if shape == "V"
            else _fit_proportional_covariances(backend, DIAGONAL, variances, weights, previous)
        )
    if shape == "V":
        volumes = _compute_volumes(backend, variances)
        return variances * (xp.sum(weights * volumes, axis=1, keepdims=True) / volumes)[..., None]
    return xp.broadcast_to(
        xp.sum(weights[..., None] * variances, axis=1, keepdims=True), variances.shape
    )


def _fit_proportional_covariances(
    backend: Backend,
    structure: CovarianceStructure,
    covariances: Array,
    weights: Array,
    previous: Array | None,
) -> Array:
    """Fit Σ_k = λ_k C by alternating between C and λ_k. The traces, ∝ λ, initialize λ."""
    xp = backend.xp
    scales = xp.sum(
        structure.diagonal(backend, covariances if previous is None else previous), axis=-1
    )
    for _ in range(_COLD_START_ITERATIONS if previous is None else _WARM_START_ITERATIONS):
        shared_covariance = xp.sum(
            structure.expand_scalars(weights / scales) * covariances, axis=1, keepdims=True
        )
        precision = structure.compute_precisions(
            structure.compute_precision_cholesky(backend, shared_covariance)
        )
        scales = (
            structure.compute_product_trace(backend, covariances, precision) / covariances.shape[-1]
        )
    return structure.expand_scalars(scales) * shared_covariance


def _fit_common_axes(
    backend: Backend, code: str, covariances: Array, weights: Array, previous: Array | None
) -> tuple[Array, Array]:
    """Fit variances (B, k, d) along axes (B, 1, d, d) that all components share.

    With the variances fixed, rotating axes i and j by θ changes the objective by
    p·cos 2θ + q·sin 2θ, which has a closed-form minimum. Disjoint pairs are independent, so they
    are rotated together. Browne and McNicholas (2014) minimize this objective by majorization.
    """
    xp = backend.xp
    k, d = covariances.shape[1:3]
    # A sum of the previous covariances with distinct weights has their common axes as eigenvectors.
    coefficients = weights if previous is None else backend.get_constant(_build_distinct_weights, k)
    initial = covariances if previous is None else previous
    _, axes = _compute_principal_axes(
        backend, xp.sum(DENSE.expand_scalars(coefficients) * initial, axis=1, keepdims=True)
    )
    rotated = axes.mT @ covariances @ axes
    pair_masks = backend.get_constant(_build_pair_masks, d)
    for _ in range(max(1, _COLD_START_ITERATIONS // d) if previous is None else 1):
        for i in range(pair_masks.shape[0]):
            variances = DENSE.diagonal(backend, rotated)
            slope = weights[..., None] / _constrain_variances(
                backend, code, variances, weights, None
            )
            slope = slope[..., :, None] - slope[..., None, :]
            difference = variances[..., None, :] - variances[..., :, None]
            sine = xp.sum(slope * rotated, axis=1, keepdims=True)
            cosine = 0.5 * xp.sum(slope * difference, axis=1, keepdims=True)
            # Take each angle from the upper triangle; the lower one must be its exact negative.
            angles = 0.5 * xp.atan2(sine, cosine) * pair_masks[i, ...]
            angles = angles - angles.mT
            cosines = xp.cos(xp.sum(angles, axis=-1))
            rotation = DENSE.from_diagonal(backend, cosines) + xp.sin(angles)
            axes, rotated = axes @ rotation, rotation.mT @ rotated @ rotation
    return _constrain_variances(
        backend, code, DENSE.diagonal(backend, rotated), weights, None
    ), axes


def _build_distinct_weights(k: int) -> NumPyArray:
    return np.sqrt(np.arange(k) + math.pi)


def _build_pair_masks(d: int) -> NumPyArray:
    """Build round-robin masks (n_rounds, d, d) of disjoint pairs i < j, covering each pair once."""
    n_rounds = d - 1 + d % 2
    i, j = np.triu_indices(d, 1)
    masks = np.zeros((n_rounds, d, d))
    masks[np.where(j == n_rounds, 2 * i, i + j) % n_rounds, i, j] = 1
    return masks
