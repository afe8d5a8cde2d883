"""The fit plan extension for factor covariances."""

from dataclasses import replace

from ..._backend import Array, Backend
from ..._em.m_step import MaximumLikelihoodMStep
from ..._em.plan import FitPlan
from ..._em.solver import create_momentum
from ..._em.state import EMResult, EMState
from ..._fit.diagnostics import FitDiagnosis, diagnose_fit
from ..._fit.settings import Extension, FitSettings
from ..._model.families import CovarianceFamily
from ..._model.parameters import SufficientStatistics
from ..._regularization.terms import Regularization
from .algebra import get_specific_statistics
from .initialization import initialize_loadings
from .selection import FactorKernelSelector
from .shrinkage import compute_factor_optimism, estimate_factor_shrinkage
from .structure import LOW_RANK


class FactorMStep(MaximumLikelihoodMStep):
    """Regularizes ψ only. The E-step statistics already have the form of factor covariances."""

    def regularize_covariances(
        self, backend: Backend, statistics: SufficientStatistics, regularization: Regularization
    ) -> tuple[Array, Array]:
        residual_statistics, covariances = (
            get_specific_statistics(statistics),
            statistics.estimate_covariances(backend),
        )
        diagonal_step = MaximumLikelihoodMStep(self.family)
        specific_variances, counts = diagonal_step.regularize_covariances(
            backend, residual_statistics, regularization
        )
        variances = LOW_RANK.diagonal(backend, covariances)
        if regularization.ridge is not None:
            specific_variances = backend.xp.maximum(
                specific_variances, regularization.ridge.compute_amounts(backend, variances)
            )
        if self.floor is not None:
            specific_variances = self.floor.raise_covariances(
                backend, residual_statistics, specific_variances, variances
            )
        return LOW_RANK.pack_covariances(
            backend, specific_variances, LOW_RANK.unpack_covariances(covariances)[1]
        ), counts


def _diagnose_factor_fit(plan: FitPlan, run: EMResult) -> FitDiagnosis:
    """Diagnose the marginal variances, since the factors may fully explain a feature.

    Constant features are common in high-dimensional data, so a component is a point mass only if it
    is constant in all features.
    """
    backend, (parameters, statistics, regularization) = plan.backend, run.state
    state = EMState(
        parameters.to_additive(backend), statistics.to_additive(backend), regularization
    )
    diagnosis = diagnose_fit(
        plan.replace_m_step(family=CovarianceFamily.from_name("diag")), run._replace(state=state)
    )
    if plan.m_step.floor is None:
        return diagnosis
    is_constant = backend.to_host(plan.data.variances == 0)[:, None, :]
    is_point_mass = (diagnosis.point_mass | is_constant).all(axis=2, keepdims=True)
    return diagnosis._replace(point_mass=diagnosis.point_mass & is_point_mass)


class FactorCovariances(Extension):
    """Fits the family `FactorAnalysisFamily` with a known number of factors."""

    priority = 1
    supports_batches = True

    def extend_plan(self, plan: FitPlan, settings: FitSettings) -> FitPlan:
        plan = plan.replace_initializer(
            complete_statistics=initialize_loadings,
            split_gain_offset=1.0,  # a split frees the factor that joined two clusters
        ).replace_regularizer(
            estimate_shrinkage=estimate_factor_shrinkage, compute_optimism=compute_factor_optimism
        )
        return replace(
            plan,
            m_step=FactorMStep(plan.family),
            kernels=FactorKernelSelector(plan.data.has_missing),
            # L-BFGS is slower, and reaches no higher likelihood.
            create_accelerator=create_momentum,
            diagnose_fit=_diagnose_factor_fit,
        )
