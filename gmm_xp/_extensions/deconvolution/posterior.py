"""The posterior distribution of a row's true value, given its measurement error.

Under a component (μ, Σ), a row x with measurement covariance S has the gain K = Σ(Σ + S)⁻¹. Its
true value has mean μ + K(x − μ) and covariance (I − K)Σ(I − K)ᵀ + KSKᵀ. This is the Joseph form,
which stays positive semi-definite where Σ − KΣ would cancel.
"""

from typing import Any, NamedTuple

from ..._backend import Array, Backend
from ..._dataset.blocks import Block, Call, Task
from ..._kernels.base import Kernel
from ..._kernels.e_step import compute_softmax_terms
from ..._model.parameters import MixtureParameters
from ..._model.structure import DENSE, TIED
from ..missing.kernels import DenseMissingKernel
from .kernels import DenseDeconvolutionKernel, DiagonalDeconvolutionKernel
from .validation import MEASUREMENT_COV, extract_measurement_cov


def _compute_joseph_covariances(
    backend: Backend, gains: Array, covariances: Array, measurement_cov: Array
) -> Array:
    complements = backend.eye(gains.shape[-1]) - gains
    return complements @ covariances @ complements.mT + gains @ measurement_cov @ gains.mT


def _sum_over_components(backend: Backend, responsibilities: Array, matrices: Array) -> Array:
    """Sum `matrices` (k or 1, m, d, d), weighted by `responsibilities` (k, m)."""
    return backend.xp.sum(responsibilities[..., None, None] * matrices, axis=0)


class _SharedErrorPosterior(NamedTuple):
    """For one S in all rows: each Σ + S is factorized once.

    The measured rows follow the mixture with covariances Σ + S. Its missing-value kernel completes
    a row, and the gain then applies to the completed row.
    """

    kernel: DenseMissingKernel
    gains: Array
    """(k, d, d), or (1, d, d) if tied."""
    covariances: Array
    """(k, d, d): each component's posterior covariance for a complete row."""

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, measurement_cov: Array
    ) -> "_SharedErrorPosterior":
        _, k, d = model.means.shape
        if measurement_cov.ndim == 1:
            measurement_cov = DENSE.from_diagonal(backend, measurement_cov)
        covariances = model.structure.to_dense(backend, model.covariances)
        convolved_model = MixtureParameters.from_covariances(
            backend,
            TIED if model.structure.is_tied else DENSE,
            model.log_weights,
            model.means,
            covariances + measurement_cov,
        )
        kernel = DenseMissingKernel.from_parameters(
            backend, convolved_model, center, model.means, backend.accumulation_dtype
        )
        factors = convolved_model.precisions_cholesky[0, ...]
        gains = covariances[0, ...] @ factors @ factors.mT
        posterior_covariances = _compute_joseph_covariances(
            backend, gains, covariances[0, ...], measurement_cov
        )
        return cls(kernel, gains, backend.xp.broadcast_to(posterior_covariances, (k, d, d)))

    def compute_offsets(self, backend: Backend, features: Any) -> Array:
        """Compute each component's posterior mean minus μ, as (k, d, m)."""
        return self.gains @ features[0][0, ...]

    def sum_covariances(
        self, backend: Backend, block: Block, features: Any, responsibilities: Array
    ) -> Array:
        """Sum the components' posterior covariances by `responsibilities`, as (m, d, d)."""
        xp, (k, m), d = backend.xp, responsibilities.shape, self.gains.shape[-1]
        covariances = xp.reshape(
            responsibilities.mT @ xp.reshape(self.covariances, (k, d * d)), (m, d, d)
        )
        _, missing_covariances, missing_indices = features
        if missing_indices is None:
            return covariances
        # Propagate the uncertainty of the q completed entries through their columns of the gain.
        gains = backend.take(self.gains, missing_indices.entry_indices // m, axis=2)
        gains = xp.permute_dims(xp.reshape(gains, (gains.shape[0], d, -1, m)), (0, 3, 1, 2))
        missing_covariances = xp.permute_dims(missing_covariances[0, ...], (0, 3, 1, 2))
        return covariances + _sum_over_components(
            backend, responsibilities, gains @ missing_covariances @ gains.mT
        )


class _DensePosterior(NamedTuple):
    """For one S per row. `_SharedErrorPosterior` documents the methods."""

    kernel: DenseDeconvolutionKernel

    def compute_offsets(self, backend: Backend, features: Any) -> Array:
        return self.kernel.compute_deconvolved_offsets(backend, features)[0, ...]

    def sum_covariances(
        self, backend: Backend, block: Block, features: Any, responsibilities: Array
    ) -> Array:
        xp, model, d = backend.xp, self.kernel.model, block.x.shape[2]
        factors = backend.copy(xp.permute_dims(features[0][:, :d, ...], (2, 3, 0, 1)))
        covariances = model.structure.to_dense(backend, model.covariances)[0, :, None, ...]
        measurement_cov = extract_measurement_cov(backend, block)
        measurement_cov = (
            DENSE.from_diagonal(backend, measurement_cov.mT)
            if measurement_cov.ndim == 2
            else backend.copy(xp.permute_dims(measurement_cov, (2, 0, 1)))
        )
        gains = covariances @ factors.mT @ factors
        return _sum_over_components(
            backend,
            responsibilities,
            _compute_joseph_covariances(backend, gains, covariances, measurement_cov),
        )


class _DiagonalPosterior(NamedTuple):
    """For diagonal Σ and S, which need no factorization."""

    kernel: DiagonalDeconvolutionKernel

    def compute_offsets(self, backend: Backend, features: Any) -> Array:
        return self.kernel.compute_deconvolved_offsets(backend, features)[0, ...]

    def sum_covariances(
        self, backend: Backend, block: Block, features: Any, responsibilities: Array
    ) -> Array:
        variances = self.kernel.model.covariances[0, ..., None]
        gains = variances * features[1][0, ...]
        variances = (1 - gains) ** 2 * variances + gains**2 * extract_measurement_cov(
            backend, block
        )
        return DENSE.from_diagonal(
            backend, backend.xp.sum(responsibilities[:, None, :] * variances, axis=0).mT
        )


_Posterior = _SharedErrorPosterior | _DensePosterior | _DiagonalPosterior


def _compute_moments(
    backend: Backend, block: Block, posterior: _Posterior, features: Any, return_cov: bool
) -> Array:
    """Compute the means (m, d), followed by the flattened covariances if `return_cov`."""
    xp = backend.xp
    log_joint, features = posterior.kernel.compute_log_joint(backend, features)
    joint, _, totals = compute_softmax_terms(backend, log_joint)
    responsibilities = (joint / totals)[0, ...]
    component_means = posterior.compute_offsets(backend, features)
    component_means += posterior.kernel.model.means[0, :, :, None]
    means = xp.sum(component_means * responsibilities[:, None, :], axis=0)
    if not return_cov:
        return means.mT
    deviations = (component_means - means) * xp.sqrt(responsibilities)[:, None, :]
    deviations = backend.copy(xp.permute_dims(deviations, (2, 1, 0)))
    covariances = DENSE.symmetrize(
        deviations @ deviations.mT
        + posterior.sum_covariances(backend, block, features, responsibilities)
    )
    return xp.concat([means.mT, xp.reshape(covariances, (means.shape[1], -1))], axis=1)


def _denoise_block(
    backend: Backend,
    block: Block,
    posterior: _Posterior,
    prepare: Call,
    shared_cov: Array | None,
    return_cov: bool,
) -> tuple[Array, Array]:
    """Return the packed moments of `block`, and a checksum that is finite if they are valid."""
    xp = backend.xp
    if shared_cov is not None:
        shape = (*block.x.shape[:2], *shared_cov.shape)
        block = block.add_extras(**{MEASUREMENT_COV: xp.broadcast_to(shared_cov, shape)})
    prepared_blocks = prepare.function(backend, block, *prepare.args)
    results = [
        _compute_moments(backend, block, posterior, prepared_block.features, return_cov)
        for prepared_block in prepared_blocks
    ]
    moments = results[0]
    if len(results) > 1:  # the missing-value kernel has reordered the rows
        row_indices = xp.concat([prepared.per_row.row_indices for prepared in prepared_blocks])
        moments = backend.take(xp.concat(results), xp.argsort(row_indices))
    return moments, xp.sum(moments)


def build_denoising_task(
    backend: Backend,
    model: MixtureParameters,
    center: Array,
    shared_cov: Array | None,
    *,
    correlated: bool,
    has_missing: bool,
    return_cov: bool,
) -> Task:
    """Build the task for `ArrayRows.map` that computes the packed posterior moments.

    `shared_cov`, (d,) or (d, d), is the error of every row. If it is None, the blocks hold one
    error per row. `correlated` tells whether the errors are matrices instead of variances.
    """
    (_, k, d), dtype = model.means.shape, backend.accumulation_dtype
    kernel_args = backend, model, center, model.means, dtype
    posterior: _Posterior
    if not (model.structure.is_dense or correlated):
        posterior = _DiagonalPosterior(DiagonalDeconvolutionKernel.from_parameters(*kernel_args))
        n_matrices = 4
    elif shared_cov is None:
        posterior = _DensePosterior(DenseDeconvolutionKernel.from_parameters(*kernel_args))
        n_matrices = 4 + 6 * k
    else:
        posterior = _SharedErrorPosterior.from_parameters(backend, model, center, shared_cov)
        n_matrices = 4 + 4 * k * has_missing
    kernel: Kernel = posterior.kernel
    task = kernel.build_task(backend, model.means.shape, center, dtype, Call(_denoise_block))
    return task._replace(
        run=Call(_denoise_block, (posterior, task.prepare, shared_cov, return_cov)),
        prepare=None,
        row_bytes=task.row_bytes + 8 * (4 * k * d + return_cov * n_matrices * d * d),
    )
