"""The fit plan extension for categorical columns."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._backend import Array, Backend, NumPyArray
from ..._dataset.dataset import Dataset
from ..._dataset.rows import ArrayRows
from ..._em.plan import FitPlan
from ..._em.solver import create_momentum
from ..._fit.settings import Extension, FitSettings
from ..._kernels.selection import KernelSelector
from ..._model.extras import ExtendedStatistics
from .initialization import add_partition_frequencies, create_mixed_starts
from .kernels import LEVELS, CategoricalParameters


class _CategoricalStep(NamedTuple):
    """Estimates the probabilities from the level counts plus pseudo-counts."""

    pseudo_counts: Array
    """(L,): for each component."""
    level_columns: Array
    """(L,)."""
    memberships: Array
    """(L, c): 1 if the level belongs to the column, else 0."""

    def estimate_extras(
        self, backend: Backend, statistics: ExtendedStatistics
    ) -> CategoricalParameters:
        xp = backend.xp
        # An extrapolated frequency can be negative.
        frequencies = xp.where(statistics.extras > 0, statistics.extras, 0.0)
        counts = statistics.counts[..., None] * frequencies + self.pseudo_counts
        log_probabilities = xp.log(counts / (counts @ self.memberships @ self.memberships.mT))
        return CategoricalParameters(
            log_probabilities,
            xp.sum(log_probabilities * self.pseudo_counts, axis=(1, 2)),
            xp.broadcast_to(self.level_columns, (counts.shape[0], counts.shape[2])),
        )


class _DenseKernels(KernelSelector):
    """Rules out truncation, which selects candidate components by the numeric columns alone."""

    supports_truncation = False


@dataclass(frozen=True, eq=False)
class CategoricalColumns(Extension):
    """Multiplies each component by one categorical distribution per column.

    Each column is smoothed by one pseudo-observation with its marginal frequencies, which the
    components share equally.
    """

    level_columns: NumPyArray
    """(L,): the column of each level, ascending."""
    marginals: NumPyArray
    """(L,): each level's positive frequency among the observed cells of its column."""
    priority = 5

    def count_parameters(self, settings: FitSettings, d: int) -> int:
        return settings.k * (self.level_columns.size - int(self.level_columns[-1]) - 1)

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        backend, data = plan.backend, plan.data
        level_columns, marginals = map(backend.from_host, (self.level_columns, self.marginals))
        memberships = self.level_columns[:, None] == np.unique(self.level_columns)
        observation_weight = float(data.n_rows[0] / data.sample_size[0])
        step = _CategoricalStep(
            marginals * (observation_weight / plan.k),
            level_columns,
            backend.from_host(1.0 * memberships),
        )
        plan = plan.replace_m_step(extras_step=step).replace_initializer(
            create_starts=partial(create_mixed_starts, level_columns),
            complete_statistics=partial(add_partition_frequencies, level_columns, marginals),
        )
        kernels = plan.kernels if data.has_missing else _DenseKernels()
        return replace(plan, kernels=kernels, create_accelerator=create_momentum)


def attach_categories(
    data: Dataset, codes: NumPyArray, sizes: list[int], weights: NumPyArray
) -> tuple[Dataset, CategoricalColumns]:
    """Add `codes` (n, c) to the rows of `data`, and build the extension that models them.

    Column j has the codes 0 to `sizes[j]` − 1, and −1 for a missing cell.
    """
    assert isinstance(data.rows, ArrayRows)
    marginals = []
    for column, size in zip(codes.T, sizes, strict=True):
        counts = np.bincount(column + 1, weights, size + 1)[1:]
        counts = np.where(counts > 0, counts, weights.min())  # a sample of rows may lack a level
        marginals.append(counts / counts.sum())
    levels = np.where(codes < 0, -1, codes + np.cumsum([0, *sizes[:-1]], dtype=codes.dtype))
    data = replace(
        data,
        rows=data.rows.add_extra(LEVELS, levels),
        extra_bytes=data.extra_bytes + 8 * len(sizes),
    )
    return data, CategoricalColumns(np.arange(len(sizes)).repeat(sizes), np.concatenate(marginals))
