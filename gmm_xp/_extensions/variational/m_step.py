"""The M-step of variational Bayes (Bishop 2006, section 10.2; Blei and Jordan 2006).

The E-step is that of EM with an offset added to each log-weight. The scaling of the priors for each
covariance type, and the constants omitted from the lower bound, follow scikit-learn.
"""

from typing import NamedTuple

from ..._backend import Array, Backend, NumPyArray
from ..._dataset.dataset import Dataset
from ..._em.m_step import Constraints
from ..._em.state import EMState
from ..._kernels.e_step import EStepResult
from ..._model.families import CovarianceFamily
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.pytree import broadcast_to_models, tree_take
from ..._regularization.terms import Regularization, Ridge, VarianceFloor


class VariationalPosterior(NamedTuple):
    """The parameters of the posterior other than the means and covariances, each (B, k)."""

    concentration: Array
    tail_concentration: Array | None
    """The second parameter of each stick's beta distribution; None for a Dirichlet prior."""
    mean_precision: Array
    degrees_of_freedom: Array
    """(B, 1) for a tied covariance."""

    def compute_expected_weights(self, backend: Backend) -> Array:
        """Compute the posterior mean of the mixing weights (B, k)."""
        xp = backend.xp
        weights = self.concentration
        if self.tail_concentration is not None:
            total_concentration = self.concentration + self.tail_concentration
            weights = (
                weights
                / total_concentration
                * xp.exp(
                    _compute_exclusive_cumsum(
                        backend, xp.log(self.tail_concentration / total_concentration)
                    )
                )
            )
        return weights / xp.sum(weights, axis=1, keepdims=True)

    def compute_expected_log_weights(self, backend: Backend) -> Array:
        digamma_concentration = backend.apply_special_function("digamma", self.concentration)
        if self.tail_concentration is None:
            return digamma_concentration - backend.apply_special_function(
                "digamma", backend.xp.sum(self.concentration, axis=1, keepdims=True)
            )
        digamma_total = backend.apply_special_function(
            "digamma", self.concentration + self.tail_concentration
        )
        return (
            digamma_concentration
            - digamma_total
            + _compute_exclusive_cumsum(
                backend,
                backend.apply_special_function("digamma", self.tail_concentration) - digamma_total,
            )
        )

    def compute_e_step_log_weights(self, backend: Backend, d: int) -> Array:
        """Compute E[log weight] plus the log-density offset due to parameter uncertainty."""
        log_det = self._sum_over_features(backend, "digamma", d) - d * backend.xp.log(
            self.degrees_of_freedom / 2
        )
        return self.compute_expected_log_weights(backend) + 0.5 * (
            log_det - d / self.mean_precision
        )

    def _sum_over_features(self, backend: Backend, function_name: str, d: int) -> Array:
        """Sum the special function `function_name` of (dof − j) / 2 over j = 0, …, d − 1."""
        half_dof = 0.5 * (
            self.degrees_of_freedom[..., None]
            - backend.cast(backend.arange(d), backend.accumulation_dtype)
        )
        return backend.xp.sum(backend.apply_special_function(function_name, half_dof), axis=-1)

    def compute_log_normalizer(
        self, backend: Backend, log_factor_diagonals: Array, d: int
    ) -> Array:
        """Compute the log-normalizer (B,) of the posterior over `d` features.

        `compute_log_cholesky_diagonals` holds the log-diagonals of the precision Cholesky factors.
        """
        xp, dof = backend.xp, self.degrees_of_freedom
        terms = dof * (xp.sum(log_factor_diagonals, axis=-1) - 0.5 * d * xp.log(dof / 2))
        terms = (
            terms
            + self._sum_over_features(backend, "gammaln", d)
            - 0.5 * d * xp.log(self.mean_precision)
        )
        terms = terms + backend.apply_special_function("gammaln", self.concentration)
        if self.tail_concentration is None:
            return xp.sum(terms, axis=1) - backend.apply_special_function(
                "gammaln", xp.sum(self.concentration, axis=1)
            )
        total_concentration = self.concentration + self.tail_concentration
        return xp.sum(
            terms
            + backend.apply_special_function("gammaln", self.tail_concentration)
            - backend.apply_special_function("gammaln", total_concentration),
            axis=1,
        )


def _compute_exclusive_cumsum(backend: Backend, values: Array) -> Array:
    return backend.xp.cumulative_sum(values, axis=1, include_initial=True)[:, :-1]


class NormalWishartPrior(NamedTuple):
    """The prior of each component, with one entry per data set."""

    mean: Array
    """(g, 1, d)."""
    mean_precision: Array
    """(g, 1)."""
    degrees_of_freedom: Array
    """(g, 1)."""
    covariance: Array
    """(g, 1, …), in the family's structure."""


def compute_observations_per_weight(data: Dataset) -> Array:
    return data.backend.from_host((data.sample_size / data.n_rows)[:, None])


class VariationalMStep(NamedTuple):
    family: CovarianceFamily
    is_dirichlet_process: bool
    """True for a Dirichlet process prior on the weights, False for a Dirichlet distribution."""
    concentration: float
    reg_covar: float
    prior: NormalWishartPrior
    observations_per_weight: Array
    """(g, 1): the number of observations that a sample weight of 1 represents."""
    n_independent_features: int
    """The number of linearly independent features. The others add no uncertainty penalty."""
    floor: VarianceFloor | None = None
    constraints: Constraints = Constraints()

    def bind_dataset(
        self, data: Dataset, set_indices: NumPyArray | None = None
    ) -> "VariationalMStep":
        prior = (
            self.prior if set_indices is None else tree_take(data.backend, self.prior, set_indices)
        )
        floor = (
            self.floor if set_indices is None else tree_take(data.backend, self.floor, set_indices)
        )
        return self._replace(
            prior=prior, observations_per_weight=compute_observations_per_weight(data), floor=floor
        )

    def compute_weights(self, backend: Backend, state: EMState) -> Array:
        return self.compute_posterior(backend, state.statistics).compute_expected_weights(backend)

    def compute_intensities(self, backend: Backend, state: EMState) -> Array:
        posterior_dof = self.compute_posterior(backend, state.statistics).degrees_of_freedom
        return (
            backend.full(state.statistics.counts.shape, 0.0)
            + self.prior.degrees_of_freedom / posterior_dof
        )

    def _compute_observation_counts(
        self, backend: Backend, statistics: SufficientStatistics
    ) -> Array:
        return statistics.counts * broadcast_to_models(
            backend, self.observations_per_weight, statistics.counts.shape[0]
        )

    def _broadcast_prior(
        self, backend: Backend, statistics: SufficientStatistics
    ) -> NormalWishartPrior:
        return NormalWishartPrior(
            *(
                broadcast_to_models(backend, field, statistics.counts.shape[0])
                for field in self.prior
            )
        )

    def compute_posterior(
        self, backend: Backend, statistics: SufficientStatistics
    ) -> VariationalPosterior:
        xp = backend.xp
        counts, prior = (
            self._compute_observation_counts(backend, statistics),
            self._broadcast_prior(backend, statistics),
        )
        covariance_counts = (
            xp.mean(counts, axis=1, keepdims=True) if statistics.structure.is_tied else counts
        )
        normal_wishart_fields = (
            prior.mean_precision + counts,
            prior.degrees_of_freedom + covariance_counts,
        )
        if not self.is_dirichlet_process:
            return VariationalPosterior(self.concentration + counts, None, *normal_wishart_fields)
        tail_counts = xp.flip(_compute_exclusive_cumsum(backend, xp.flip(counts, axis=1)), axis=1)
        return VariationalPosterior(
            1 + counts, self.concentration + tail_counts, *normal_wishart_fields
        )

    def _estimate_gaussians(
        self,
        backend: Backend,
        statistics: SufficientStatistics,
        ridge: Ridge | None,
        posterior: VariationalPosterior,
    ) -> MixtureParameters:
        xp, structure = backend.xp, statistics.structure
        n_models, k = statistics.counts.shape
        counts, prior = (
            self._compute_observation_counts(backend, statistics),
            self._broadcast_prior(backend, statistics),
        )
        offsets = statistics.means - prior.mean
        mean_shifts = (prior.mean_precision / posterior.mean_precision)[..., None] * offsets
        offset_scatter = structure.outer(counts[..., None] * mean_shifts, offsets)
        scatter = (
            structure.expand_scalars(
                broadcast_to_models(backend, self.observations_per_weight, n_models)
            )
            * statistics.scatter
        )
        if structure.is_tied:
            scatter = (scatter + xp.sum(offset_scatter, axis=1, keepdims=True)) / k
        else:
            scatter = scatter + offset_scatter
        dof = posterior.degrees_of_freedom
        if ridge is not None:
            # If the ridge exceeds `reg_covar`, the prior is singular too, so the excess is also
            # added to the prior.
            variances = structure.diagonal(backend, prior.covariance + scatter) / dof[..., None]
            ridge_amounts = ridge.compute_amounts(backend, variances)
            prior_dof = prior.degrees_of_freedom[..., None]
            ridge_scatter = dof[..., None] * ridge_amounts - prior_dof * self.reg_covar
            scatter = scatter + structure.from_diagonal(backend, ridge_scatter)
        covariances = structure.symmetrize(prior.covariance + scatter) / structure.expand_scalars(
            dof
        )
        if structure.is_spherical:
            covariances = xp.mean(covariances, axis=-1, keepdims=True) + 0 * covariances
        if self.floor is not None:
            covariances = self.floor.raise_covariances(backend, statistics, covariances)
        return MixtureParameters.from_covariances(
            backend, structure, None, statistics.means - mean_shifts, covariances
        )

    def estimate_parameters(
        self,
        backend: Backend,
        statistics: SufficientStatistics,
        regularization: Regularization,
        previous: MixtureParameters | None,
    ) -> MixtureParameters:
        posterior = self.compute_posterior(backend, statistics)
        gaussians = self._estimate_gaussians(backend, statistics, regularization.ridge, posterior)
        return gaussians._replace(
            log_weights=posterior.compute_e_step_log_weights(backend, self.n_independent_features)
        )

    def compute_bound(
        self,
        backend: Backend,
        expectation: EStepResult,
        regularization: Regularization,
        model: MixtureParameters,
    ) -> Array:
        """Compute the entropy of the responsibilities plus the log-normalizer of the posterior."""
        statistics = expectation.statistics
        entropy = expectation.log_likelihood - model.compute_expected_log_joint(backend, statistics)
        posterior = self.compute_posterior(backend, statistics)
        gaussians = self._estimate_gaussians(backend, statistics, regularization.ridge, posterior)
        log_diagonals = gaussians.compute_log_cholesky_diagonals(backend)
        log_normalizer = posterior.compute_log_normalizer(
            backend, log_diagonals, self.n_independent_features
        )
        return (
            entropy
            + log_normalizer
            / broadcast_to_models(backend, self.observations_per_weight, entropy.shape[0])[:, 0]
        )
