"""Starts, and rows for the search, that gross errors cannot influence."""

import math

from ..._backend import Array, Backend
from ..._dataset.blocks import Block
from ..._dataset.dataset import Dataset
from ..._dataset.sampling import subsample
from ..._em.plan import FitPlan
from ..._initialization.budget import compute_budget
from ..._initialization.starts import InitializationOptions, create_default_starts
from ..._kernels.e_step import Partition
from ..._model.extras import ExtendedStatistics
from ..._model.parameters import SufficientStatistics
from ..._model.pytree import tree_concat
from ..noise.initialization import trim_sample
from .gross_errors import find_gross_errors, omit_rows

INITIAL_DEGREES_OF_FREEDOM = 4.0
"""Low, so that the first E-step gives outliers little weight."""

_TRIM_FRACTIONS = (0.1, 0.01)
"""Fractions of the rows that the starts omit. The smaller keeps small or sparse clusters."""


def ignore_offsets(backend: Backend, block: Block, scales: Array) -> Array:
    """Make subsamples uniform. Sampling by distance would fill them with copies of gross errors."""
    return backend.full((1, 1), math.inf)


def add_initial_extras(
    plan: FitPlan, data: Dataset, statistics: SufficientStatistics, partition: Partition | None
) -> SufficientStatistics:
    extras = plan.backend.full((*statistics.counts.shape, 1), math.log(INITIAL_DEGREES_OF_FREEDOM))
    return ExtendedStatistics.from_gaussian(statistics, extras)


def create_trimmed_starts(
    plan: FitPlan, sample: Dataset, options: InitializationOptions
) -> SufficientStatistics:
    """Cluster `sample` without its most isolated rows, to which k-means would give a center."""
    count = -(-options.n_starts // len(_TRIM_FRACTIONS))
    starts = [
        create_default_starts(
            plan,
            trim_sample(plan, sample, fraction),
            options._replace(n_starts=min(count, options.n_starts - i), seed=options.seed + i),
        )
        for fraction, i in zip(_TRIM_FRACTIONS, range(0, options.n_starts, count), strict=False)
    ]
    return tree_concat(plan.backend, starts)


def select_rows_without_gross_errors(
    plan: FitPlan, seed: int, kept_groups_dof: float | None
) -> Dataset:
    """Select the rows of the search. The final run has all rows of `plan`.

    A component on one distant row can gain more likelihood than merging two clusters loses, so a
    search that saw such rows would sometimes give them a component. Unless `kept_groups_dof`
    is None, the groups that are influential at those degrees of freedom are kept.
    """
    data = plan.data
    budget = compute_budget(
        plan.family, plan.kernels, int(data.max_n_rows), plan.k, data.n_features
    )
    sample = subsample(data, budget.sample_size, seed)
    errors = find_gross_errors(sample)
    indices = errors.indices
    if kept_groups_dof is not None:
        indices = indices[~errors.find_influential(sample, kept_groups_dof)]
    if not 0 < indices.size <= sample.arrays.x.shape[1] - plan.k:
        return data
    return omit_rows(sample, indices)
