"""MAP adaptation of a background model to a few rows (Reynolds, Quatieri and Dunn 2000).

Each component's parameters move toward the estimates from its rows by the fraction count / (count +
relevance). This equals a prior of `relevance` pseudo-counts from the background component.
"""

from .._backend import Array, Backend
from .._model.families import CovarianceFamily
from .._model.parameters import MixtureParameters, SufficientStatistics

ADAPTABLE_PARAMETERS = ("weights", "means", "covariances")


def adapt_parameters(
    backend: Backend,
    family: CovarianceFamily,
    model: MixtureParameters,
    statistics: SufficientStatistics,
    relevance: float,
    parameter_names: frozenset[str],
) -> tuple[MixtureParameters, Array | None]:
    """Adapt the parameters in `parameter_names`. The sum of the weights is preserved.

    Also returns the prior's share (1, k) of each covariance, or None if the covariances are not
    adapted.
    """
    xp, structure = backend.xp, model.structure
    adaptation_rates = statistics.counts / xp.where(
        statistics.counts > 0, statistics.counts + relevance, 1.0
    )
    _, log_weights, means, _, _ = model
    if "weights" in parameter_names:
        prior_weights, total_count = xp.exp(log_weights), xp.sum(statistics.counts)
        estimate = statistics.counts * (
            xp.sum(prior_weights) / xp.where(total_count > 0, total_count, 1.0)
        )
        weights = adaptation_rates * estimate + (1 - adaptation_rates) * prior_weights
        log_weights = xp.log(weights * (xp.sum(prior_weights) / xp.sum(weights)))
    if "means" in parameter_names:
        means = means + adaptation_rates[..., None] * (statistics.means - means)
    if "covariances" not in parameter_names:
        return model._replace(log_weights=log_weights, means=means), None
    # Sum the scatter of the observed rows and of the pseudo-counts, about the adapted means.
    pseudo_counts = backend.full(statistics.counts.shape, relevance)
    scatter = structure.expand_scalars(pseudo_counts) * model.covariances
    for counts, offsets in (
        (statistics.counts, statistics.means - means),
        (pseudo_counts, model.means - means),
    ):
        scatter = scatter + structure.outer(counts[..., None] * offsets, offsets)
    counts = statistics.counts + pseudo_counts
    if structure.is_tied:
        scatter, counts = (xp.sum(a, axis=1, keepdims=True) for a in (scatter, counts))
    estimate = (scatter + statistics.scatter) / structure.expand_scalars(counts)
    covariances = structure.symmetrize(
        family.constrain_covariances(backend, estimate, counts, model.covariances)
    )
    shrinkage_intensity = xp.broadcast_to(
        1 - statistics.compute_scatter_counts(backend) / counts, statistics.counts.shape
    )
    return MixtureParameters.from_covariances(
        backend, structure, log_weights, means, covariances
    ), shrinkage_intensity
