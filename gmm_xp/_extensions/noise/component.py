"""The uniform component that models outliers.

It has no entry in `MixtureParameters` or `SufficientStatistics`. Its weight is 1 minus the sum of
the Gaussian weights, and its count is the total sample weight minus the sum of their counts.
"""

from typing import NamedTuple

from ..._backend import Array, Backend
from ..._dataset.blocks import Block, Call, Task
from ..._em.m_step import compute_remainder
from ..._em.plan import FitPlan
from ..._kernels.base import LOG2_E, PerRowArrays, PreparedBlock
from ..._model.parameters import MixtureParameters, SufficientStatistics
from ..._model.pytree import broadcast_to_models

N_NOISE_PARAMETERS = 2
"""The weight and the density, as in mclust."""


class NoiseBox(NamedTuple):
    """The support of the noise component in each of g data sets. Both fields are (g, d)."""

    center: Array
    log_widths: Array

    def compute_log_densities(self, backend: Backend, x: Array) -> Array:
        """Compute the log-densities (g, m) of the observed entries of `x` (g, m, d).

        A row with an infinite entry gets NaN. The density is the same outside the box, so that new
        rows beyond the training range are also classified as noise.
        """
        x = backend.cast(x, backend.accumulation_dtype)
        return backend.xp.sum(
            backend.xp.where(~backend.xp.isnan(x), 0 * x - self.log_widths[:, None, :], 0.0), axis=2
        )


def compute_noise_weights(backend: Backend, model: MixtureParameters) -> Array:
    """Compute the mixing weight (B,) of the noise component."""
    return compute_remainder(backend, 1.0, backend.xp.exp(model.log_weights))


def compute_noise_counts(
    backend: Backend, statistics: SufficientStatistics, total_weight: Array
) -> Array:
    """Compute the count (B,) of the noise component, given the rows' `total_weight` (B,)."""
    return compute_remainder(backend, total_weight, statistics.counts)


def reserve_noise_count(
    backend: Backend, statistics: SufficientStatistics, total_weight: Array, min_count: Array
) -> SufficientStatistics:
    """Scale down `statistics` if they leave a noise count below `min_count` (B,)."""
    factor = (total_weight - min_count) / backend.xp.sum(statistics.counts, axis=1)
    return statistics.scale_weights(backend.xp.where(factor < 1, factor, 1.0))


class NoiseTerm(NamedTuple):
    """The row term that appends the uniform component to the Gaussians."""

    box: NoiseBox
    log_weights: Array | None = None
    """(B,), set by `bind_parameters`."""

    @property
    def adds_component(self) -> bool:
        return True

    def bind_parameters(self, backend: Backend, parameters: MixtureParameters) -> "NoiseTerm":
        return self._replace(
            log_weights=backend.xp.log(
                backend.jit_compile(compute_noise_weights)(backend, parameters)
            )
        )

    def extend_task(self, task: Task) -> Task:
        return task._replace(
            prepare=Call(_prepare_with_densities, (self.box, task.prepare)),
            cache_key=task.cache_key and (task.cache_key, "noise"),
            row_bytes=2 * task.row_bytes,
        )

    def apply(self, backend: Backend, log_joint: Array, per_row: PerRowArrays) -> Array:
        log_weights: Array = self.log_weights
        log_densities = broadcast_to_models(backend, per_row.extras["noise"], log_joint.shape[0])
        log_noise = LOG2_E * (
            backend.cast(log_weights[:, None, None], log_joint.dtype) + log_densities
        )
        return backend.xp.concat([log_joint, log_noise], axis=1)


def _prepare_with_densities(
    backend: Backend, block: Block, box: NoiseBox, prepare: Call
) -> list[PreparedBlock]:
    return prepare.function(
        backend, block.add_extras(noise=box.compute_log_densities(backend, block.x)), *prepare.args
    )


def get_noise_box(plan: FitPlan) -> NoiseBox | None:
    return next((term.box for term in plan.row_terms if isinstance(term, NoiseTerm)), None)
