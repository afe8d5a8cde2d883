"""Build the fit plan: the core's strategies, and then each extension's changes to them."""

from .._dataset.dataset import Dataset
from .._em.m_step import MaximumLikelihoodMStep
from .._em.plan import FitPlan, Initializer, Regularizer
from .._em.solver import create_accelerator
from .._initialization.starts import (
    create_default_starts,
    create_start_from_labels,
    create_start_from_means,
)
from .._kernels.selection import DEFAULT_KERNELS
from .._model.structure import CovarianceStructure
from .._preprocessing.column_profile import get_column_profile
from .._preprocessing.column_reduction import ReducedDataset, reduce_columns_for_structure
from .._regularization.optimism import compute_optimism
from .._regularization.shrinkage import ShrinkageMode, estimate_shrinkage
from .._regularization.terms import build_variance_floor
from .diagnostics import diagnose_fit
from .settings import FitSettings


def build_fit_plan(data: Dataset, settings: FitSettings, profile_columns: bool = True) -> FitPlan:
    """Select every strategy of a fit to `data`. A variance floor requires `profile_columns`."""
    mode: ShrinkageMode = "full" if settings.always_shrink else "tapered"
    if settings.reg_covar is not None:
        mode = "none"
    plan = FitPlan(
        data,
        settings.k,
        MaximumLikelihoodMStep(settings.family),
        DEFAULT_KERNELS,
        Regularizer(
            settings.reg_covar, mode, estimate_shrinkage, compute_optimism, build_variance_floor
        ),
        Initializer(create_default_starts, create_start_from_means, create_start_from_labels),
        create_accelerator,
        diagnose_fit=diagnose_fit,
        parameter_offset=sum(
            e.count_parameters(settings, data.n_features) for e in settings.extensions
        ),
        sorts_components=not settings.has_labels_init
        and all(part is None for part in settings.initial_parameters),
    )
    if profile_columns and (settings.reg_covar is None or settings.uses_search):
        get_column_profile(data)  # before any sample is drawn, so that all samples inherit it
    for extension in sorted((*data.extensions, *settings.extensions), key=lambda e: e.priority):
        plan = extension.extend_plan(plan, settings)
    if settings.reg_covar is not None or not profile_columns:
        return plan
    return plan.replace_m_step(floor=plan.build_floor(dequantize=False))


def reduce_columns(
    data: Dataset, settings: FitSettings, structure: CovarianceStructure
) -> ReducedDataset | None:
    """Drop the constant and collinear columns, if there are any and every extension allows it."""
    if all(extension.supports_column_reduction for extension in settings.extensions):
        return reduce_columns_for_structure(data, structure)
    return None
