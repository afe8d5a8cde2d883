"""Fisher scoring for rows with measurement errors.

If the errors are 10 times a component's standard deviation, an EM step covers 1e-2 of the distance
to the optimal mean and 1e-4 of the distance to the optimal covariance. EM never reaches a variance
of 0. Scoring divides the gradient by the Fisher information of the noisy rows. The result is
expressed as *working statistics*, those of equivalent error-free rows, so that M-steps, shrinkage
and the other accelerators can treat them like EM statistics. Without errors, the step equals the EM
step.
"""

from functools import partial
from typing import NamedTuple, cast

from ..._backend import Array, Backend
from ..._em.acceleration import Iterate, Momentum, Proposal
from ..._em.m_step import MaximumLikelihoodMStep, MStep
from ..._em.quasi_newton import QuasiNewton
from ..._model.families import SKLEARN_TYPE_CODES, CovarianceFamily
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.pytree import tree_map, tree_where
from ..constraints.fixed import ParameterConstraints
from .boundary_penalty import compute_boundary_penalty, is_penalized
from .kernels import Derivatives, convert_scatter_structure

_MIN_INFORMATION_ROWS = 1e-3
"""Information added to each component, in rows. Keeps the step finite if its rows have none."""
_EMPTY_COMPONENT_ROWS = 0.1
"""A component with a count of fewer rows is treated as empty."""
_MIN_VARIANCE_RATIO = 0.1
"""A step keeps at least this fraction of a variance.

Near 0, the few most precise rows dominate, and the information used for the step is no longer
valid.
"""
_MIN_RELIABILITY = 1e-6
"""Lower bound on a true variance, as a fraction of the observed one. It represents 0."""
_MAX_HALVINGS = 6
"""Step halvings toward the EM step if scoring lowers the objective. The last one is the EM step."""
_MIN_STEP_SIZE = 2.0**-_MAX_HALVINGS
"""With shrinkage, this fraction of the scoring step replaces the EM step as the fallback."""
_PENALTY_TOLERANCE = 0.5
"""Relative uncertainty of the gain in the penalty, which itself depends on the model.

Near convergence it exceeds the remaining gain, so without this tolerance every step could be
rejected.
"""


def _compute_observed_model(
    backend: Backend,
    model: MixtureParameters,
    counts: Array,
    row_weight: Array,
    derivatives: Derivatives,
) -> tuple[MixtureParameters, Array]:
    """Compute the components including measurement errors, and the scoring step for the means.

    Each covariance is the T for which identical errors would give the same information about Σ.
    This is exact for the variances. The correlations are those of the mean T⁻¹.
    """
    xp, sum_structure = backend.xp, derivatives.structure
    structure, pseudo_counts = model.structure, _MIN_INFORMATION_ROWS * row_weight[..., None]
    prior_precision = 1 / (
        model.compute_variances(backend) + derivatives.data_variances[:, None, :]
    )
    precision = derivatives.precision + sum_structure.from_diagonal(
        backend, pseudo_counts * prior_precision
    )
    mean_shift = sum_structure.matvec(
        sum_structure.compute_precisions(
            sum_structure.compute_precision_cholesky(backend, precision)
        ),
        derivatives.mean_gradient,
    )

    counts, squared_precisions = (
        counts[..., None] + pseudo_counts,
        derivatives.squared_precisions + pseudo_counts * prior_precision * prior_precision,
    )
    precision = convert_scatter_structure(backend, precision, sum_structure, structure)
    if structure.is_tied:
        counts, squared_precisions = (
            xp.sum(a, axis=1, keepdims=True) for a in (counts, squared_precisions)
        )
    if structure.is_spherical:
        squared_precisions = _average_over_features(backend, squared_precisions)
    scales = xp.sqrt(xp.sqrt(squared_precisions / counts) / structure.diagonal(backend, precision))
    covariances = structure.compute_precisions(
        structure.compute_precision_cholesky(backend, precision * structure.outer(scales, scales))
    )
    return MixtureParameters.from_covariances(
        backend, structure, model.log_weights, model.means, covariances
    ), mean_shift


def _compute_geometric_mean(
    backend: Backend, model: MixtureParameters, observed: MixtureParameters
) -> MixtureParameters:
    """Return `model` with the geometric mean of its covariances and those of `observed`."""
    xp, structure = backend.xp, model.structure
    if structure.is_dense:
        eigenvalues, axes = backend.eigh(
            structure.transform_covariances(model.covariances, observed.precisions_cholesky)
        )
        axes = observed.covariances @ observed.precisions_cholesky @ axes
        covariances = (axes * xp.sqrt(xp.abs(eigenvalues))[..., None, :]) @ axes.mT
    else:
        covariances = xp.sqrt(model.covariances) * xp.sqrt(observed.covariances)
    return MixtureParameters.from_covariances(
        backend, structure, model.log_weights, model.means, covariances
    )


def _average_over_features(backend: Backend, values: Array) -> Array:
    return backend.xp.broadcast_to(backend.xp.mean(values, axis=-1, keepdims=True), values.shape)


def _compute_covariance_gradients(
    backend: Backend,
    model: MixtureParameters,
    new_statistics: SufficientStatistics,
    derivatives: Derivatives,
    m_step: MStep,
    penalty_gradient: Array,
) -> tuple[Array, Array]:
    """Compute twice the per-row gradient in each covariance within the family, and the EM step."""
    xp, structure, family, constraints = (
        backend.xp,
        model.structure,
        m_step.family,
        m_step.constraints,
    )
    counts = new_statistics.compute_scatter_counts(backend)
    if family.code in SKLEARN_TYPE_CODES.values():
        gradient = convert_scatter_structure(
            backend, derivatives.covariance_gradient, derivatives.structure, structure
        )
        gradient = (
            gradient / structure.expand_scalars(xp.where(counts > 0, counts, 1.0))
            + penalty_gradient
        )
        gradient = _average_over_features(backend, gradient) if structure.is_spherical else gradient
        return gradient, structure.transform_covariances(gradient, model.covariances)
    constrained = constraints.constrain_covariances(
        backend, family, new_statistics.estimate_covariances(backend), counts, model.covariances
    )
    step = xp.where(xp.isfinite(constrained), constrained - model.covariances, 0.0)
    return structure.transform_covariances(
        step, structure.compute_precisions(model.precisions_cholesky)
    ), step


def _project_covariances(
    backend: Backend,
    statistics: SufficientStatistics,
    min_covariances: Array,
    observed: MixtureParameters,
) -> SufficientStatistics:
    """Project onto the covariances ⪰ `min_covariances`, with distances in standard errors."""
    xp, structure = backend.xp, statistics.structure
    deficit = min_covariances - statistics.estimate_covariances(backend)
    if structure.is_dense:
        eigenvalues, axes = backend.eigh(
            structure.transform_covariances(deficit, observed.precisions_cholesky)
        )
        axes = observed.covariances @ observed.precisions_cholesky @ axes
        deficit = (axes * xp.where(eigenvalues > 0, eigenvalues, 0.0)[..., None, :]) @ axes.mT
    else:
        deficit = xp.where(deficit > 0, deficit, 0.0)
    scatter = (
        statistics.scatter
        + structure.expand_scalars(statistics.compute_scatter_counts(backend)) * deficit
    )
    return statistics._replace(scatter=structure.symmetrize(scatter))


def _compute_min_covariances(
    backend: Backend,
    statistics: SufficientStatistics,
    observed: MixtureParameters,
    iterate: Iterate,
) -> Array:
    """Compute the lower bound on the covariances after one step from `statistics`."""
    structure, covariances = statistics.structure, statistics.estimate_covariances(backend)
    variances = structure.diagonal(backend, covariances)
    scale = variances + iterate.expectation.auxiliary.data_variances[:, None, :]
    error_variances = backend.xp.minimum(observed.compute_variances(backend) - variances, scale)
    floor = backend.xp.where(error_variances > 0, _MIN_RELIABILITY * error_variances, 0.0)
    if structure.is_dense:
        # A direction of zero variance must remain positive after rounding.
        floor = floor + backend.xp.minimum(
            4 * iterate.limits.resolution * variances, floor / _MIN_RELIABILITY
        )
    return _MIN_VARIANCE_RATIO * covariances + structure.from_diagonal(backend, floor)


def _add_penalty_step(
    backend: Backend,
    statistics: SufficientStatistics,
    model: MixtureParameters,
    penalty_gradient: Array,
) -> SufficientStatistics:
    """Add to `statistics` the EM step for a penalty with the per-row `penalty_gradient`."""
    structure = model.structure
    step = structure.symmetrize(
        structure.transform_covariances(penalty_gradient, model.covariances)
    )
    penalty_scatter = structure.expand_scalars(statistics.compute_scatter_counts(backend)) * step
    return statistics._replace(scatter=statistics.scatter + penalty_scatter)


def _compute_working_statistics(
    backend: Backend, iterate: Iterate
) -> tuple[SufficientStatistics, MixtureParameters, Array]:
    """Compute the working statistics of one scoring step.

    Also return the components whose standard errors scale the step, and the penalty gradient.
    """
    xp, (model, old_statistics, _), new_statistics = (
        backend.xp,
        iterate.state,
        iterate.expectation.statistics,
    )
    constraints = iterate.m_step.constraints
    structure, derivatives = model.structure, iterate.expectation.auxiliary
    if isinstance(constraints, ParameterConstraints) and constraints.means:
        # Compute the gradient in each covariance about its fixed mean.
        fixed_gradient = xp.where(constraints.means.mask[..., None], derivatives.mean_gradient, 0.0)
        correction = derivatives.structure.outer(
            fixed_gradient, fixed_gradient / (new_statistics.counts[..., None] + 1e-30)
        )
        derivatives = derivatives._replace(
            mean_gradient=derivatives.mean_gradient - fixed_gradient,
            covariance_gradient=derivatives.covariance_gradient + correction,
        )
        new_statistics = constraints.adjust_statistics(backend, new_statistics)
    observed, mean_shift = _compute_observed_model(
        backend, model, new_statistics.counts, iterate.get_row_weight(backend), derivatives
    )
    counts, penalty_gradient = (
        new_statistics.compute_scatter_counts(backend),
        xp.zeros_like(new_statistics.scatter),
    )
    if is_penalized(model, iterate.limits.is_auto_reg_covar):
        row_counts, data_variances = (
            counts / iterate.get_row_weight(backend),
            derivatives.data_variances,
        )
        penalty_gradient, observed, _ = compute_boundary_penalty(
            backend, iterate.m_step, model, observed, row_counts, data_variances
        )
        new_statistics = _add_penalty_step(backend, new_statistics, model, penalty_gradient)
    if iterate.m_step.family.code not in SKLEARN_TYPE_CODES.values():
        # These families weight a change by Σ only, and would distort a relatively large one.
        observed = _compute_geometric_mean(backend, model, observed)
    gradient, em_step = _compute_covariance_gradients(
        backend, model, new_statistics, derivatives, iterate.m_step, penalty_gradient
    )
    step = structure.transform_covariances(gradient, observed.covariances)
    means, extra_step = model.means + mean_shift, step - em_step
    extra_step = constraints.mask_covariances(backend, extra_step)
    # The acceptance test cannot detect a bad step of a nearly empty component, so damp its step.
    step_size = counts / (counts + _EMPTY_COMPONENT_ROWS * iterate.get_row_weight(backend))
    step_size, counts = structure.expand_scalars(step_size), structure.expand_scalars(counts)
    old_scatter = counts * old_statistics.estimate_covariances(backend)
    scatter = old_scatter + step_size * (new_statistics.scatter + counts * extra_step - old_scatter)
    working_statistics = SufficientStatistics(structure, new_statistics.counts, means, scatter)
    return (
        _project_covariances(
            backend,
            working_statistics,
            _compute_min_covariances(backend, old_statistics, observed, iterate),
            observed,
        ),
        observed,
        penalty_gradient,
    )


class _AcceptedIterate(NamedTuple):
    """The state of the last accepted model."""

    statistics: SufficientStatistics
    """The statistics from which it was estimated."""
    fallback_statistics: SufficientStatistics
    """The result of the EM step from it."""
    covariances: Array
    penalty_gradient: Array
    """The per-row gradient of the boundary penalty."""
    log_likelihood: Array


class FisherScoring(NamedTuple):
    """Wraps another accelerator, and passes it scoring steps instead of EM steps.

    Unlike an EM step, a scoring step can overshoot. It is then halved toward the EM step until the
    objective increases.
    """

    inner: Momentum | QuasiNewton
    last_accepted: _AcceptedIterate
    halvings: Array
    """(B,): the number of step halvings since the last accepted model."""

    @classmethod
    def from_accelerator(cls, backend: Backend, inner: Momentum | QuasiNewton) -> "FisherScoring":
        statistics = inner.em_statistics
        zeros, initial_objective = backend.xp.zeros_like(statistics.scatter), inner.objective
        return cls(
            inner,
            _AcceptedIterate(statistics, statistics, zeros, zeros, initial_objective),
            backend.xp.zeros_like(initial_objective),
        )

    @property
    def em_statistics(self) -> SufficientStatistics:
        return self.inner.em_statistics

    @property
    def extrapolated(self) -> Array:
        return self.inner.extrapolated

    def _is_accepted(
        self,
        backend: Backend,
        iterate: Iterate,
        observed: MixtureParameters,
        penalty_gradient: Array,
    ) -> Array:
        """Test whether the objective, the log-likelihood plus the penalties, has increased.

        The boundary penalty is integrated by the trapezoidal rule. The penalty implied by a ridge
        or by shrinkage is concave, so its gradient at the new point never overestimates its gain.
        """
        old_statistics, structure = iterate.state.statistics, observed.structure
        trace, previous = partial(structure.compute_product_trace, backend), self.last_accepted
        covariances = iterate.state.parameters.covariances
        change = covariances - previous.covariances
        # The penalty is logarithmic, so the rule overestimates a large increase of Σ without bound.
        # The limit is the rule's gain for an increase of log Σ by 2.
        change_per_row = backend.xp.minimum(
            trace(penalty_gradient + previous.penalty_gradient, change) / 2,
            trace(penalty_gradient, covariances)
            + trace(previous.penalty_gradient, previous.covariances),
        )
        if any(iterate.state.regularization) or iterate.m_step.floor:
            unconstrained_m_step = MaximumLikelihoodMStep(
                CovarianceFamily.from_name(structure.name), floor=iterate.m_step.floor
            )
            regularized = unconstrained_m_step.estimate_parameters(
                backend, old_statistics, iterate.state.regularization, None
            )
            regularization_term = regularized.covariances - old_statistics.estimate_covariances(
                backend
            )
            gradient = structure.transform_covariances(
                regularization_term, structure.compute_precisions(observed.precisions_cholesky)
            )
            change_per_row = change_per_row + trace(gradient, change)
        penalty_gains = old_statistics.compute_scatter_counts(backend) * change_per_row / 2
        gain = iterate.expectation.log_likelihood - self.last_accepted.log_likelihood
        gain = gain + backend.xp.sum(
            penalty_gains + _PENALTY_TOLERANCE * backend.xp.abs(penalty_gains), axis=1
        )
        return (gain >= -iterate.objective_tolerance) | (self.halvings >= _MAX_HALVINGS)

    def propose_step(self, backend: Backend, iterate: Iterate) -> Proposal:
        xp = backend.xp
        working_statistics, observed, penalty_gradient = _compute_working_statistics(
            backend, iterate
        )
        is_accepted = self._is_accepted(backend, iterate, observed, penalty_gradient)
        has_overshot = ~is_accepted & ~self.extrapolated
        halvings = xp.where(
            is_accepted, 0.0, self.halvings + backend.cast(has_overshot, backend.accumulation_dtype)
        )
        midpoint = tree_map(
            lambda fallback, proposed: (fallback + proposed) / 2,
            self.last_accepted.fallback_statistics,
            self.em_statistics,
        )
        backtracked = tree_where(
            backend, halvings < _MAX_HALVINGS, midpoint, self.last_accepted.fallback_statistics
        )
        # Make the inner accelerator reject the iterate: it rejects one that is extrapolated and
        # below its objective.
        inner = self.inner._replace(
            em_statistics=tree_where(backend, has_overshot, backtracked, self.em_statistics),
            extrapolated=~is_accepted,
            objective=xp.full_like(halvings, xp.inf),
        )
        if isinstance(inner, QuasiNewton):
            # The step may have been shortened since it was proposed.
            inner = inner.record_step(
                backend,
                observed,
                self.last_accepted.statistics,
                iterate.state.statistics,
                iterate.get_row_weight(backend),
            )
        state = iterate.state._replace(parameters=observed)
        expectation = iterate.expectation._replace(statistics=working_statistics)
        proposal = inner.propose_step(
            backend, iterate._replace(state=state, expectation=expectation)
        )
        is_extrapolated = proposal.accelerator.extrapolated & is_accepted
        inner = cast(Momentum | QuasiNewton, proposal.accelerator)._replace(
            extrapolated=is_extrapolated
        )
        projected_statistics = _project_covariances(
            backend,
            proposal.statistics,
            _compute_min_covariances(backend, working_statistics, observed, iterate),
            observed,
        )
        fallback = _add_penalty_step(
            backend, iterate.expectation.statistics, iterate.state.parameters, penalty_gradient
        )
        if iterate.state.regularization.shrinkage is not None:
            # EM treats pseudo-observations as error-free and converges to a different maximum, so
            # it is not a valid fallback.
            short_step = tree_map(
                lambda start, end: start + _MIN_STEP_SIZE * (end - start),
                iterate.state.statistics,
                working_statistics,
            )
            fallback = tree_where(
                backend,
                xp.any(iterate.state.regularization.shrinkage.counts > 0, axis=1),
                short_step,
                fallback,
            )
        current_iterate = _AcceptedIterate(
            iterate.state.statistics,
            fallback,
            iterate.state.parameters.covariances,
            penalty_gradient,
            iterate.expectation.log_likelihood,
        )
        accelerator = FisherScoring(
            inner, tree_where(backend, is_accepted, current_iterate, self.last_accepted), halvings
        )
        return proposal._replace(
            statistics=tree_where(
                backend, is_extrapolated, projected_statistics, inner.em_statistics
            ),
            accelerator=accelerator,
        )

    def suspend_extrapolation(self, backend: Backend, model_mask: Array) -> "FisherScoring":
        return self._replace(inner=self.inner.suspend_extrapolation(backend, model_mask))

    def reset_history(self, backend: Backend, model_mask: Array) -> "FisherScoring":
        """Keep the last accepted model, so that a divergent step is not accepted as a new start."""
        return self._replace(inner=self.inner.reset_history(backend, model_mask))


def compute_penalty_intensities(
    backend: Backend,
    m_step: MStep,
    model: MixtureParameters,
    new_statistics: SufficientStatistics,
    derivatives: Derivatives,
    row_weight: Array,
) -> Array:
    """Compute the penalty's intensities after an E-step with `model`. `row_weight` is (1, 1)."""
    observed, _ = _compute_observed_model(
        backend, model, new_statistics.counts, row_weight, derivatives
    )
    row_counts = new_statistics.compute_scatter_counts(backend) / row_weight
    return compute_boundary_penalty(
        backend, m_step, model, observed, row_counts, derivatives.data_variances
    ).intensities
