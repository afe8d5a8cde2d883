"""Per-row outputs of a model: log-densities, labels, responsibilities, distances and more."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .._backend import Array, Backend, DType, get_backend
from .._extensions.deconvolution.kernels import DeconvolutionKernel
from .._extensions.noise.component import NoiseTerm
from .._kernels.base import LOG2_E, PreparedBlock
from .._kernels.e_step import compute_log_joint, compute_softmax_terms

OutputFunction: TypeAlias = (
    "Callable[[Backend, Any, PreparedBlock], tuple[Array, Array]] | RegressionOutput"
)
"""Returns the values for each row of a block, and a checksum that is finite if they are valid."""


class KernelWithNoise(NamedTuple):
    """A kernel with the uniform noise component appended as the last component."""

    kernel: Any
    term: NoiseTerm

    def add_common_term(self, backend: Backend, features: Any, log_densities: Array) -> Array:
        return log_densities  # kernels that omit a common term are never used with noise


def evaluate_log_joint(
    backend: Backend, kernel: Any, prepared_block: PreparedBlock
) -> tuple[Array, Any]:
    """Call `kernel.compute_log_joint`, and append the noise component for a `KernelWithNoise`."""
    if not isinstance(kernel, KernelWithNoise):
        return kernel.compute_log_joint(backend, prepared_block.features)
    return compute_log_joint(backend, prepared_block, kernel.kernel, (kernel.term,))


def compute_log2_density(
    backend: Backend,
    kernel: Any,
    prepared_block: PreparedBlock,
    max_log_joint: Array,
    totals: Array,
) -> Array:
    """Compute log₂ of each row's density, (B, m), from the softmax's maximum and normalizer."""
    return kernel.add_common_term(
        backend, prepared_block.features, (max_log_joint + backend.xp.log2(totals))[:, 0, :]
    )


def compute_row_log_density(
    backend: Backend, kernel: Any, prepared_block: PreparedBlock
) -> tuple[Array, Array]:
    _, max_log_joint, totals = compute_softmax_terms(
        backend, evaluate_log_joint(backend, kernel, prepared_block)[0]
    )
    values = (
        compute_log2_density(backend, kernel, prepared_block, max_log_joint, totals)[0, :] / LOG2_E
    )
    return backend.xp.where(max_log_joint[0, 0, :] == -math.inf, -math.inf, values), backend.xp.sum(
        values
    )


def compute_labels(
    backend: Backend, kernel: Any, prepared_block: PreparedBlock
) -> tuple[Array, Array]:
    log_joint = evaluate_log_joint(backend, kernel, prepared_block)[0][0, ...]
    max_log_joint = backend.xp.max(log_joint, axis=0)
    components = backend.argmax_columns(log_joint, max_log_joint)
    if isinstance(kernel, KernelWithNoise):
        components = backend.xp.where(components == log_joint.shape[0] - 1, -1, components)
    return components, backend.xp.sum(max_log_joint)


def _normalize_log_joint(backend: Backend, log_joint: Array) -> tuple[Array, Array]:
    min_exponent = -100.0 if log_joint.dtype == backend.xp.float32 else -800.0  # no subnormals
    joint, max_log_joint, totals = backend.compute_softmax_terms_(log_joint, min_exponent)
    # Reset values clamped at the exponent floor to exactly 0, regardless of rounding in exp2.
    joint *= backend.cast(joint > 2.0 ** (min_exponent + 1), joint.dtype)
    joint *= 1 / totals
    return joint[0, ...], backend.xp.sum(max_log_joint)


def compute_posterior_probabilities(
    backend: Backend, kernel: Any, prepared_block: PreparedBlock
) -> tuple[Array, Array]:
    responsibilities, checksum = _normalize_log_joint(
        backend, evaluate_log_joint(backend, kernel, prepared_block)[0]
    )
    return responsibilities.mT, checksum


def compute_mahalanobis_distances(
    backend: Backend, kernel: Any, prepared_block: PreparedBlock
) -> tuple[Array, Array]:
    values = backend.xp.sqrt(
        kernel.compute_squared_distances(backend, prepared_block.features)[0, ...]
    )
    return values.mT, backend.xp.sum(values)


def compute_weighted_log_prob(
    backend: Backend, kernel: Any, prepared_block: PreparedBlock
) -> tuple[Array, Array]:
    """Compute log(weight · density) per component. `kernel` must not omit a common term."""
    values = kernel.compute_log_joint(backend, prepared_block.features)[0][0, ...] / LOG2_E
    return values.mT, backend.xp.sum(backend.xp.max(values, axis=0))


def compute_conditional_means(
    backend: Backend, kernel: Any, prepared_block: PreparedBlock
) -> tuple[Array, Array]:
    """Compute the conditional mean of each entry, given the row's observed values."""
    log_joint, features = evaluate_log_joint(backend, kernel, prepared_block)
    responsibilities, checksum = _normalize_log_joint(backend, log_joint)
    gaussian_kernel = kernel.kernel if isinstance(kernel, KernelWithNoise) else kernel
    offsets = (
        kernel.compute_deconvolved_offsets(backend, features)
        if isinstance(kernel, DeconvolutionKernel)
        else features[0]
    )
    conditional_means = offsets[0, ...] + gaussian_kernel.model.means[0, :, :, None]
    if isinstance(kernel, KernelWithNoise):
        center = backend.xp.broadcast_to(
            kernel.term.box.center[..., None], (1, *conditional_means.shape[1:])
        )
        conditional_means = backend.xp.concat([conditional_means, center])
    return backend.xp.sum(conditional_means * responsibilities[:, None, :], axis=0).mT, checksum


class RegressionOutput(NamedTuple):
    """Outputs the conditional mean and covariance of q target features, packed as (m, q + q²)."""

    means: Array
    """(k, q)."""
    slopes: Array
    """(k, q, d)."""
    covariances: Array
    """(k, q, q): the conditional covariance within each component."""

    def __call__(
        self, backend: Backend, kernel: Any, prepared_block: PreparedBlock
    ) -> tuple[Array, Array]:
        responsibilities, checksum = _normalize_log_joint(
            backend, kernel.compute_log_joint(backend, prepared_block.features)[0]
        )
        offsets = prepared_block.features[:, 1:, :] - kernel.means[0, :, :, None]
        return self.compute_moments(backend, responsibilities, offsets), checksum

    def compute_moments(self, backend: Backend, responsibilities: Array, offsets: Array) -> Array:
        """Pack the moments, given `responsibilities` (k, m) and `offsets` x − μ (k, d, m)."""
        xp = backend.xp
        k, q = self.means.shape
        means = xp.permute_dims(self.means[..., None] + self.slopes @ offsets, (2, 1, 0))
        weights = responsibilities.mT[:, None, :]
        mean = xp.sum(means * weights, axis=2)
        deviations = means - mean[..., None]
        between = xp.reshape((deviations * weights) @ deviations.mT, (-1, q * q))
        within = responsibilities.mT @ xp.reshape(self.covariances, (k, q * q))
        return xp.concat([mean, within + between], axis=1)


def get_output_layout(
    output_function: OutputFunction, X: Array, k: int, d: int, has_noise: bool = False
) -> tuple[tuple[int, ...], DType]:
    """Return the shape and dtype of the output for one row of `X`."""
    input_backend = get_backend(X)
    if output_function is compute_labels:
        return (), input_backend.index_dtype
    shape: tuple[int, ...] = (d,) if output_function is compute_conditional_means else ()
    if isinstance(output_function, RegressionOutput):
        q = output_function.means.shape[1]
        shape = (q + q * q,)
    elif output_function in (
        compute_posterior_probabilities,
        compute_mahalanobis_distances,
        compute_weighted_log_prob,
    ):
        shape = (k + (has_noise and output_function is compute_posterior_probabilities),)
    return shape, input_backend.get_result_dtype(X)
