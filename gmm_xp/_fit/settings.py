"""A fit's validated settings, and the interface through which optional features extend it."""

from typing import NamedTuple, TypeVar

from .._backend import Array, Backend, check_memory
from .._dataset.dataset import Dataset
from .._em.plan import FitPlan
from .._em.truncation import MIN_TRUNCATED_COMPONENTS
from .._model.families import CovarianceFamily


class InitialParameters(NamedTuple):
    """The user's `*_init` parameters, as a batch of one in any array library."""

    log_weights: Array | None = None
    means: Array | None = None
    covariances: Array | None = None
    precisions_cholesky: Array | None = None

    @property
    def is_complete(self) -> bool:
        return all(array is not None for array in self)


class Extension:
    """An optional feature of a fit. The core calls these methods, and knows no subclass."""

    priority = 0
    """Extensions modify a plan in ascending order of this."""
    supports_batches = False
    """Whether `fit` can take several data sets at once."""
    supports_column_reduction = True
    """Whether the search can run without the constant and collinear columns."""

    describes_observation = False
    """Whether it models how values were observed, and so does not apply to complete, exact rows."""

    def resolve_settings(self, data: Dataset, settings: "FitSettings") -> "FitSettings":
        """Fill in the settings that are chosen from the data."""
        return settings

    def extend_plan(self, plan: FitPlan, settings: "FitSettings") -> FitPlan:
        raise NotImplementedError

    def count_parameters(self, settings: "FitSettings", d: int) -> int:
        """Count the parameters that it adds; negative for those that it removes."""
        return 0


E = TypeVar("E", bound=Extension)


class FitSettings(NamedTuple):
    """The validated parameters of a fit. None means "auto"."""

    family: CovarianceFamily
    k: int
    tol: float | None = None
    reg_covar: float | None = None
    always_shrink: bool = False
    max_iter: int = 1000
    n_init: int | None = None
    init_params: str = "kmeans"
    seed: int = 0
    initial_parameters: InitialParameters = InitialParameters()
    has_labels_init: bool = False
    previous_bound: float | None = None
    """The reported bound of the fit that a warm start continues."""
    extensions: tuple[Extension, ...] = ()

    def get_extension(self, extension_type: type[E]) -> E | None:
        return next(
            (extension for extension in self.extensions if isinstance(extension, extension_type)),
            None,
        )

    def add_extension(self, extension: Extension | None) -> "FitSettings":
        return (
            self if extension is None else self._replace(extensions=(*self.extensions, extension))
        )

    @property
    def supports_batches(self) -> bool:
        """Whether `fit` takes several data sets at once, with the results of separate calls."""
        is_small = self.k < MIN_TRUNCATED_COMPONENTS
        return is_small and all(extension.supports_batches for extension in self.extensions)

    @property
    def uses_search(self) -> bool:
        has_start = self.initial_parameters.means is not None or self.has_labels_init
        return not has_start and self.n_init is None and self.k > 1 and self.max_iter > 0

    @property
    def is_standard_em(self) -> bool:
        """Whether the fit iterates as scikit-learn does, with no setting chosen from the data."""
        is_numeric = self.reg_covar is not None and self.tol is not None
        return is_numeric and not (self.uses_search or self.extensions)

    def count_parameters(self, d: int) -> int:
        """Count the parameters that a fit to d features estimates."""
        added = sum(extension.count_parameters(self, d) for extension in self.extensions)
        return self.family.count_parameters(self.k, d) + added

    def estimate_working_size(self, n: int, d: int, n_starts: int) -> int:
        """Estimate the number of array elements that fitting one n × d data set of a batch
        needs."""
        per_row = d + self.family.count_row_operations(d) + n_starts * (self.k + d + 2)
        return int(n * per_row) + 32 * n_starts * self.family.count_parameters(self.k, d)


_COVARIANCE_COPIES = 10
"""A fit holds up to about this many arrays of the covariances' size."""


def check_fit_memory(backend: Backend, family: CovarianceFamily, k: int, d: int) -> None:
    """Raise ValueError if fitting the model would exceed the available memory."""
    structure = family.structure
    element_count = family.count_stored_values(k, d)
    remedy = (
        "Use covariance_type='diag', or fewer features."
        if structure.is_dense
        else "Reduce n_components or the number of features."
    )
    description = (
        f"Fitting {k:,} component(s) with {structure.name!r} covariances to {d:,} features"
    )
    check_memory(backend, 8 * _COVARIANCE_COPIES * element_count, description, remedy)
