"""The fit plan: every strategy that a fit uses, selected once by `build_fit_plan`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .._backend import Array, Backend, DType, NumPyArray
from .._dataset.dataset import Dataset
from .._dataset.sampling import MIN_SAMPLE_ROWS
from .._kernels.candidate_sets import CandidateSets
from .._kernels.e_step import Partition
from .._kernels.row_terms import RowTerms
from .._kernels.selection import KernelSelector
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._regularization.ridge import SingularityLimits, compute_singularity_limits
from .._regularization.shrinkage import ShrinkageMode
from .._regularization.terms import Shrinkage, VarianceFloor
from .acceleration import Accelerator
from .m_step import MaximumLikelihoodMStep, MStep
from .state import EMResult


@dataclass(frozen=True)
class Regularizer:
    """How covariances are regularized."""

    reg_covar: float | None
    """None adds a ridge only where a covariance is singular."""
    shrinkage_mode: ShrinkageMode
    estimate_shrinkage: Callable[
        [Dataset, CovarianceFamily, SufficientStatistics, NumPyArray, bool], Shrinkage
    ]
    compute_optimism: Callable[..., Array]
    build_floor: Callable[[Dataset, bool, bool], VarianceFloor | None]
    count_rows: Callable[["FitPlan", EMResult], Array] | None = None
    """Computes each covariance's row weight (B, k), if that is not the component's count."""
    ridge_collinear_columns: bool = False
    """Whether collinear columns get the ridge from the start, as constant columns do."""


@dataclass(frozen=True)
class Initializer:
    """How starts are created. Every function that returns statistics returns a batch of them."""

    create_starts: Callable[["FitPlan", Dataset, Any], SufficientStatistics]
    """Creates starts for the plan's data from a sample, with `InitializationOptions`."""
    create_from_means: Callable[["FitPlan", Array, int], SufficientStatistics]
    """Creates a start from given means and a seed."""
    create_from_labels: Callable[["FitPlan"], SufficientStatistics]
    complete_rows: Callable[[Dataset], Dataset] = lambda sample: sample
    """Converts a sample to complete, exact rows in the same order, for k-means and splits."""
    complete_statistics: (
        Callable[["FitPlan", Dataset, SufficientStatistics, Partition | None], SufficientStatistics]
        | None
    ) = None
    """Converts the additive statistics of a partition to the family's structure."""
    adjust_starts: Callable[["FitPlan", SufficientStatistics], SufficientStatistics] = (
        lambda plan, starts: starts
    )
    """Adapts starts or moves to the plan's row terms and constraints."""
    adjust_parameters: Callable[[Dataset, MixtureParameters], MixtureParameters] = (
        lambda data, parameters: parameters
    )
    """Adapts the user's initial parameters in the same way."""
    adjust_split_weights: Callable[[Dataset, MixtureParameters, Array, Array], Array] = (
        lambda sample, parameters, indices, weights: weights
    )
    """Adapts the weights (g·k, m) of the rows at `indices` on which each component is split."""
    split_gain_offset: float = 0.0
    """Per row: the gain of a split that its local estimate misses. It favors large parents."""
    select_search_rows: Callable[["FitPlan", int], Dataset] = lambda plan, seed: plan.data
    """Selects the rows that the search samples, given a seed."""
    allows_empty_components: bool = False
    """Whether the search may empty a component whose gain is below its parameter penalty."""
    searches_from_means: bool = False
    """Whether the search also runs when initial means are given."""


@dataclass(frozen=True)
class FitPlan:
    """A data set, and the strategies that fit k components to it. Extensions replace fields."""

    data: Dataset
    k: int
    m_step: MStep
    kernels: KernelSelector
    regularizer: Regularizer
    initializer: Initializer
    create_accelerator: Callable[["FitPlan", SufficientStatistics], Accelerator | None]
    row_terms: RowTerms = ()
    prepare_final_run: (
        Callable[["FitPlan", SufficientStatistics], tuple["FitPlan", SufficientStatistics]] | None
    ) = None
    """Completes the plan from the starts of the final run, and may reorder those."""
    diagnose_fit: Callable[["FitPlan", EMResult], Any] | None = None
    parameter_offset: int = 0
    """Added to the family's parameter count."""
    sorts_components: bool = True
    reports_total_bound: bool = False
    """Whether `lower_bound_` and a numeric `tol` are totals, as opposed to means."""
    progress_callback: Callable[[float], None] | None = None
    """Called with the best bound after each iteration."""
    candidate_sets: CandidateSets | None = None
    """If set, the E-step is truncated to these candidate sets."""
    forces_accumulation_dtype: bool = False
    """Whether float32 rows are processed in the accumulation dtype."""

    @property
    def backend(self) -> Backend:
        return self.data.backend

    @property
    def family(self) -> CovarianceFamily:
        return self.m_step.family

    @property
    def is_searching(self) -> bool:
        """Whether the fits are only ranked, which needs fewer digits than a result does."""
        return self.regularizer.shrinkage_mode == "search"

    @property
    def pass_dtype(self) -> DType:
        """The lowest-precision dtype of a pass over the data. On few rows, float32 saves no
        time."""
        data = self.data
        if self.forces_accumulation_dtype or data.max_n_rows <= MIN_SAMPLE_ROWS:
            return data.backend.accumulation_dtype
        return data.backend.xp.float32 if self.is_searching else data.dtype

    @cached_property
    def limits(self) -> SingularityLimits:
        return compute_singularity_limits(
            self.data, self.family.structure, self.regularizer.reg_covar is None
        )

    @property
    def n_parameters(self) -> int:
        return self.family.count_parameters(self.k, self.data.n_features) + self.parameter_offset

    def build_floor(self, dequantize: bool) -> VarianceFloor | None:
        """Build the variance floor. A search has already dropped any collinear columns."""
        correlated = self.family.structure.is_dense and not self.is_searching
        return self.regularizer.build_floor(self.data, dequantize, correlated)

    def bind_dataset(self, data: Dataset) -> "FitPlan":
        """Return this plan for a sample of its rows."""
        return replace(self, data=data, m_step=self.m_step.bind_dataset(data))

    def select_datasets(self, set_indices: NumPyArray) -> "FitPlan":
        if set_indices.size == self.data.n_datasets:
            return self
        data = self.data.take(set_indices)
        return replace(self, data=data, m_step=self.m_step.bind_dataset(data, set_indices))

    def replace_regularizer(self, **changes: Any) -> "FitPlan":
        return replace(self, regularizer=replace(self.regularizer, **changes))

    def replace_initializer(self, **changes: Any) -> "FitPlan":
        return replace(self, initializer=replace(self.initializer, **changes))

    def replace_m_step(self, **changes: Any) -> "FitPlan":
        """Replace fields of the M-step, which must be maximum likelihood."""
        assert isinstance(self.m_step, MaximumLikelihoodMStep)
        return replace(self, m_step=self.m_step._replace(**changes))
