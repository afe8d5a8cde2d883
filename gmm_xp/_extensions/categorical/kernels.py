"""The E-step with categorical columns, as a wrapper of any Gaussian kernel.

A *level* is one category of one column. The L levels of all c columns are numbered consecutively.
With one indicator feature per level, the log-probabilities and the level counts are each one matrix
product. A missing cell has no indicator set, which marginalizes it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._backend import Array, Backend, DType
from ..._dataset.blocks import Block, Call, Task
from ..._dataset.dataset import Dataset
from ..._kernels.base import (
    LOG2_E,
    Kernel,
    PreparedBlock,
    Sums,
    compute_weighted_sums,
    multiply_by_features,
)
from ..._model.extras import ExtendedStatistics
from ..._model.parameters import MixtureParameters, SufficientStatistics

LEVELS = "levels"
"""The key in `Block.extras` of each cell's level (g, m, c), which is −1 if the cell is missing."""


def build_indicators(backend: Backend, levels: Array, level_columns: Array, dtype: DType) -> Array:
    """One-hot encode `levels` (g, m, c) as (g, L, m). `level_columns` (L,) indexes the columns."""
    columns = backend.take(backend.cast(levels, dtype).mT, level_columns, axis=1)
    indices = backend.cast(backend.arange(level_columns.shape[0]), dtype)
    return backend.cast(columns == indices[:, None], dtype)


def _prepare_with_indicators(
    backend: Backend, block: Block, level_columns: Array, prepare: Call, itemsize: int
) -> list[PreparedBlock]:
    dtype = backend.xp.float32 if itemsize == 4 else backend.accumulation_dtype
    prepared_blocks = []
    for features, per_row in prepare.function(backend, block, *prepare.args):
        levels = block.extras[LEVELS]
        if per_row.row_indices is not None:
            levels = backend.take(levels, per_row.row_indices, axis=1)
        indicators = build_indicators(backend, levels, level_columns, dtype)
        prepared_blocks.append(PreparedBlock((features, indicators), per_row))
    return prepared_blocks


class _Fields(NamedTuple):
    gaussian: Any
    log2_probabilities: Array
    """(B, k, L)."""


class CategoricalKernel(_Fields, Kernel):
    """Its features are the Gaussian kernel's, and the indicators."""

    @property
    def is_centered(self) -> bool:  # type: ignore[override]
        return self.gaussian.is_centered

    def get_data_totals(self, data: Dataset) -> Array | None:  # type: ignore[override]
        return self.gaussian.get_data_totals(data)

    def compute_log_joint(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        gaussian_features, indicators = features
        log_joint, gaussian_features = self.gaussian.compute_log_joint(backend, gaussian_features)
        log_joint += multiply_by_features(backend, self.log2_probabilities, indicators)
        return log_joint, (gaussian_features, indicators)

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        gaussian_features, indicators = features
        if scale is not None:
            joint *= scale
        level_counts = compute_weighted_sums(
            backend, indicators, backend.cast(joint, indicators.dtype), None
        )
        return level_counts, *self.gaussian.accumulate_sums(backend, gaussian_features, joint, None)

    def compute_statistics(
        self,
        backend: Backend,
        sums: Sums,
        model: MixtureParameters,
        origins: Array,
        totals: Array | None,
    ) -> tuple[SufficientStatistics, Array]:
        """The common term includes the log-prior, so that EM never lowers the bound."""
        statistics, common_term = self.gaussian.compute_statistics(
            backend, sums[1:], model, origins, totals
        )
        return add_frequencies(backend, statistics, sums[0]), common_term + model.extras.log_prior


def add_frequencies(
    backend: Backend, statistics: SufficientStatistics, level_counts: Array
) -> ExtendedStatistics:
    """Extend `statistics` by `level_counts` (B, k, L), as fractions of each component's count."""
    counts = backend.xp.where(statistics.counts > 0, statistics.counts, 1.0)
    return ExtendedStatistics.from_gaussian(statistics, level_counts / counts[..., None])


class CategoricalParameters(NamedTuple):
    """The `ExtraParameters` of B models."""

    log_probabilities: Array
    """(B, k, L)."""
    log_prior: Array
    """(B,): the log-likelihood of the pseudo-counts."""
    level_columns: Array
    """(B, L): the column of each level, which is the same for every model."""

    def build_kernel(
        self,
        backend: Backend,
        model: MixtureParameters,
        gaussian_class: Any,
        build_gaussian: Callable[[MixtureParameters], Any],
        dtype: DType,
    ) -> CategoricalKernel:
        return CategoricalKernel(
            build_gaussian(MixtureParameters(*model[:5])),
            backend.cast(LOG2_E * self.log_probabilities, dtype),
        )

    def extend_task(self, task: Task, itemsize: int) -> Task:
        model_count, k, level_count = self.log_probabilities.shape
        args = self.level_columns[0, :], task.prepare, itemsize
        return task._replace(
            row_bytes=task.row_bytes + itemsize * (2 * level_count + model_count * k),
            prepare=Call(_prepare_with_indicators, args),
            prepared_bytes=task.prepared_bytes + itemsize * level_count,
            cache_key=task.cache_key and (task.cache_key, LEVELS),
        )
