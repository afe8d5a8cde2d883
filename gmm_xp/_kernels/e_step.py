"""The E-step: compute responsibilities and sufficient statistics, block by block."""

from typing import Any, NamedTuple, Protocol

from .._backend import Array, Backend, DType
from .._dataset.blocks import Block, Call, Task
from .._dataset.dataset import Dataset
from .._dataset.rows import ArrayRows, sum_results
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models
from .base import LOG2_E, Kernel, PreparedBlock, Sums, compute_weighted_sums
from .candidate_sets import CandidateSets
from .expanded import ExpandedKernel
from .row_terms import RowTerms
from .selection import KernelConfig


class EStepResult(NamedTuple):
    """The result of an E-step for B models."""

    statistics: SufficientStatistics
    log_likelihood: Array
    """(B,): summed over the rows."""
    candidate_sets: CandidateSets | None = None
    """The candidate sets for the next pass, if this one was truncated."""
    auxiliary: Any = None
    """See `Kernel.compute_auxiliary`."""


def get_min_exponent(backend: Backend, dtype: DType) -> float:
    """Return the lower bound on log₂(responsibility), which avoids slow subnormal arithmetic.

    A component that loses every row therefore moves to the data's mean instead of becoming 0/0.
    Below -512, glibc's `exp2` takes more than twice as long.
    """
    return -100.0 if dtype == backend.xp.float32 else -500.0


def compute_softmax_terms(backend: Backend, log_joint: Array) -> tuple[Array, Array, Array]:
    """Overwrite `compute_log_joint` (B, k, m) with 2^(log_joint − maximum over k), and return it.

    Also return the maxima and the sums over k, both (B, 1, m).
    """
    return backend.compute_softmax_terms_(log_joint, get_min_exponent(backend, log_joint.dtype))


def compute_log_joint(
    backend: Backend, prepared_block: PreparedBlock, kernel: Kernel, terms: RowTerms
) -> tuple[Array, Any]:
    """Compute the kernel's log joint densities and features, and apply `terms` to the former."""
    log_joint, features = kernel.compute_log_joint(backend, prepared_block.features)
    for term in terms:
        log_joint = term.apply(backend, log_joint, prepared_block.per_row)
    return log_joint, features


def accumulate_statistics(
    backend: Backend, prepared_block: PreparedBlock, kernel: Kernel, terms: RowTerms = ()
) -> Sums:
    """Sum one block: a background component's count if any, the log-likelihood, the features."""
    if not backend.is_cpu and isinstance(kernel, ExpandedKernel) and not terms:
        return _accumulate_on_accelerator(backend, prepared_block, kernel)
    log_joint, features = compute_log_joint(backend, prepared_block, kernel, terms)
    joint, log_densities, normalizers = compute_softmax_terms(backend, log_joint)
    log_densities += backend.xp.log2(normalizers)
    scale, log_likelihood = _apply_sample_weights(
        backend, normalizers**-1, log_densities, prepared_block.per_row.weights
    )
    background: Sums = ()
    if has_background(terms):
        background, joint = (
            (backend.accumulate_row_sums((joint[:, -1:, :] * scale)[:, 0, :]),),
            joint[:, :-1, :],
        )
    return *background, log_likelihood, *kernel.accumulate_sums(backend, features, joint, scale)


def has_background(terms: RowTerms) -> bool:
    return any(term.adds_component for term in terms)


def _accumulate_on_accelerator(
    backend: Backend, prepared_block: PreparedBlock, kernel: ExpandedKernel
) -> Sums:
    """Do `accumulate_statistics` in fewer passes over the (B, k, m) array, an accelerator's
    bottleneck.

    Subnormal numbers are not slower there, so the floor is applied after summing the rows. This is
    possible because a row's responsibilities sum to 1, so that the components' sums add up to the
    sums over all rows.
    """
    xp, features = backend.xp, prepared_block.features
    n_datasets, p, _ = features.shape
    theta, k = xp.reshape(kernel.theta, (n_datasets, -1, p)), kernel.theta.shape[1]
    joint, scale, log_densities = backend.compute_product_softmax(theta, features, k)
    scale, log_likelihood = _apply_sample_weights(
        backend, scale, log_densities, prepared_block.per_row.weights
    )
    sums = compute_weighted_sums(backend, features, joint, scale)
    floor = 2.0 ** get_min_exponent(backend, features.dtype)
    return log_likelihood, sums + floor * xp.sum(sums, axis=1, keepdims=True)


def _apply_sample_weights(
    backend: Backend, scale: Array | None, log_densities: Array, weights: Array | None
) -> tuple[Array | None, Array]:
    """Return `scale` (B, 1, m) times `weights`, and the weighted sum (B,) of `score_samples`."""
    if weights is not None:
        weights = broadcast_to_models(backend, weights, log_densities.shape[0])
        scale = weights if scale is None else scale * weights
        log_densities *= weights
    return scale, backend.accumulate_row_sums(log_densities[:, 0, :])


class Partition(Protocol):
    """Hard assignments, which replace the responsibilities during initialization."""

    def compute_responsibilities(self, backend: Backend, block: Block) -> Array:
        """Compute (B, k, m), with columns that sum to 1, or to 0 for an excluded row."""


class PosteriorPartition(NamedTuple):
    """The soft partition defined by a model's responsibilities."""

    kernel: Kernel
    prepare: Call
    terms: RowTerms

    def compute_responsibilities(self, backend: Backend, block: Block) -> Array:
        """Compute (B, k, m) in the block's row order; a background component adds a row to k."""
        prepared_blocks, block_responsibilities = (
            self.prepare.function(backend, block, *self.prepare.args),
            [],
        )
        for prepared_block in prepared_blocks:
            joint, _, normalizers = compute_softmax_terms(
                backend, compute_log_joint(backend, prepared_block, self.kernel, self.terms)[0]
            )
            joint *= normalizers**-1
            block_responsibilities.append(joint)
        if len(prepared_blocks) == 1:
            return block_responsibilities[0]
        order = backend.xp.argsort(
            backend.xp.concat(
                [prepared_block.per_row.row_indices for prepared_block in prepared_blocks]
            )
        )
        return backend.take(backend.xp.concat(block_responsibilities, axis=2), order, axis=2)


def build_task(
    data: Dataset,
    parameters: MixtureParameters,
    config: KernelConfig,
    origins: Array | None,
    terms: RowTerms,
) -> tuple[Kernel, RowTerms, Task]:
    """Build the kernel, the bound terms, and the task that runs `accumulate_statistics` with
    them."""
    backend = data.backend
    kernel = config.build_kernel(backend, parameters, data.center, origins)
    terms = tuple(term.bind_parameters(backend, parameters) for term in terms)
    task = config.build_task(
        backend, parameters, data.center, Call(accumulate_statistics, (kernel, terms))
    )
    for term in terms:
        task = term.extend_task(task)
    return kernel, terms, task


def build_posterior(
    data: Dataset, parameters: MixtureParameters, config: KernelConfig, terms: RowTerms = ()
) -> tuple[PosteriorPartition, Task]:
    """Build the posterior, and a task without `run` that sizes the blocks for it."""
    kernel, terms, task = build_task(
        data, parameters, config, config.get_origins(parameters), terms
    )
    assert task.prepare is not None
    return PosteriorPartition(kernel, task.prepare, terms), task._replace(
        prepare=None, cache_key=None
    )


def run_full_e_step(
    data: Dataset,
    parameters: MixtureParameters,
    config: KernelConfig,
    origins: Array | None = None,
    terms: RowTerms = (),
) -> EStepResult:
    """Compute the sufficient statistics of `data` under the responsibilities of `parameters`.

    A centered kernel takes its sums about `origins` (B, k, d), which should be near the resulting
    means. They default to the means of `parameters`.
    """
    origins = config.get_origins(parameters) if origins is None else origins
    kernel, terms, task = build_task(data, parameters, config, origins, terms)
    total_weight = data.total_weight if has_background(terms) else None
    sums = tuple(data.rows.reduce(task))
    return build_e_step_result(data, kernel, sums, parameters, origins, total_weight)


class ResidentEStep(NamedTuple):
    """`run_full_e_step` as a pure function, for rows that fit in one block on the device."""

    config: KernelConfig
    terms: RowTerms
    prepared_blocks: list[PreparedBlock]
    center: Array
    totals: Array | None
    total_weight: Array | None
    """Set if there is a background component."""

    @classmethod
    def from_dataset(
        cls, data: Dataset, parameters: MixtureParameters, config: KernelConfig, terms: RowTerms
    ) -> "ResidentEStep | None":
        """Prepare the rows for models of the shape of `parameters`; None if they do not fit."""
        kernel, _, task = build_task(
            data, parameters, config, config.get_origins(parameters), terms
        )
        rows = data.rows
        blocks = rows.prepare_single_block(task) if isinstance(rows, ArrayRows) else None
        if blocks is None:
            return None
        total_weight = data.total_weight if has_background(terms) else None
        return cls(config, terms, blocks, data.center, kernel.get_data_totals(data), total_weight)

    def run(self, backend: Backend, parameters: MixtureParameters) -> EStepResult:
        origins = self.config.get_origins(parameters)
        kernel = self.config.build_kernel(backend, parameters, self.center, origins)
        terms = tuple(term.bind_parameters(backend, parameters) for term in self.terms)
        sums = sum_results(
            accumulate_statistics(backend, block, kernel, terms) for block in self.prepared_blocks
        )
        args = parameters, origins, self.center, self.totals, self.total_weight
        return _finalize_sums(backend, kernel, tuple(sums), *args)


def _normalize_counts(
    backend: Backend, statistics: SufficientStatistics, background_count: Array, total_weight: Array
) -> SufficientStatistics:
    """Remove the rounding error of the counts' sum, which could exceed `background_count`."""
    count_sum = backend.xp.sum(statistics.counts, axis=1) + background_count
    return statistics.scale_weights(
        broadcast_to_models(backend, total_weight, background_count.shape[0]) / count_sum
    )


def _sum_partition(
    backend: Backend, block: Block, kernel: Kernel, prepare: Call, partition: Partition
) -> Any:
    responsibilities = partition.compute_responsibilities(backend, block)
    if block.weights is not None:
        responsibilities = responsibilities * broadcast_to_models(
            backend, block.weights[:, None, :], responsibilities.shape[0]
        )

    def sum_prepared_block(prepared_block: PreparedBlock) -> Sums:
        positions = prepared_block.per_row.row_indices
        joint = (
            responsibilities
            if positions is None
            else backend.take(responsibilities, positions, axis=2)
        )
        return kernel.accumulate_sums(
            backend, kernel.complete_features(backend, prepared_block.features), joint, None
        )

    prepared_blocks = prepare.function(backend, block, *prepare.args)
    return backend.full((responsibilities.shape[0],), 0.0), *sum_results(
        map(sum_prepared_block, prepared_blocks)
    )


def compute_partition_statistics(
    data: Dataset, parameters: MixtureParameters, config: KernelConfig, partition: Partition
) -> SufficientStatistics:
    """Compute the statistics of a fixed `partition`. `parameters` supply any latent values."""
    (n_models, k, _), origins = parameters.means.shape, config.get_origins(parameters)
    kernel, _, task = build_task(data, parameters, config, origins, ())
    run = Call(_sum_partition, (kernel, task.prepare, partition))
    row_bytes = task.row_bytes + 16 * k * n_models // data.n_datasets
    sums = data.rows.reduce(
        task._replace(run=run, row_bytes=row_bytes, prepare=None, cache_key=None)
    )
    return build_e_step_result(data, kernel, tuple(sums), parameters, origins).statistics


def build_e_step_result(
    data: Dataset,
    kernel: Kernel,
    sums: Sums,
    parameters: MixtureParameters,
    origins: Array | None,
    total_weight: Array | None = None,
) -> EStepResult:
    """Build the E-step result from the `sums` of `accumulate_statistics`.

    `total_weight` is required if they begin with the count of a background component.
    """
    args = parameters, origins, data.center, kernel.get_data_totals(data), total_weight
    return data.backend.jit_compile(_finalize_sums)(data.backend, kernel, sums, *args)


def _finalize_sums(
    backend: Backend,
    kernel: Kernel,
    sums: Sums,
    parameters: MixtureParameters,
    origins: Array | None,
    center: Array,
    totals: Array | None,
    total_weight: Array | None,
) -> EStepResult:
    origins = origins if kernel.is_centered else center[:, None, :]
    if total_weight is None:
        return finalize_e_step(backend, kernel, sums, parameters, origins, totals)
    expectation = finalize_e_step(backend, kernel, sums[1:], parameters, origins, totals)
    statistics = _normalize_counts(backend, expectation.statistics, sums[0], total_weight)
    return expectation._replace(statistics=statistics)


def finalize_e_step(
    backend: Backend,
    kernel: Kernel,
    sums: Sums,
    parameters: MixtureParameters,
    origins: Array,
    totals: Array | None,
) -> EStepResult:
    origins = broadcast_to_models(backend, origins, parameters.means.shape[0])
    statistics, common_term = kernel.compute_statistics(
        backend, sums[1:], parameters, origins, totals
    )
    auxiliary = kernel.compute_auxiliary(backend, sums[1:], totals)
    return EStepResult(statistics, sums[0] / LOG2_E + common_term, None, auxiliary)
