"""Convert a mixture to `torch.distributions`."""

from typing import Any

import torch
from torch import distributions

from .base import Array


def build_torch_mixture(
    weights: Array,
    means: Array,
    scales: Array,
    specific_variances: Array | None = None,
    *,
    is_dense: bool,
) -> Any:
    """Build a `MixtureSameFamily` of normal components.

    `scales` are standard deviations (..., k, d), or if `is_dense`, lower Cholesky factors
    (..., k or 1, d, d). If `specific_variances` (..., k, d) is given, they are loadings.
    """
    if specific_variances is not None:
        components = distributions.LowRankMultivariateNormal(means, scales, specific_variances)
    elif not is_dense:
        components = distributions.Independent(distributions.Normal(means, scales), 1)
    else:
        components = distributions.MultivariateNormal(means, scale_tril=scales)
    # The inner `where` keeps the gradient of a weight of 0 from being 0 / 0.
    logits = torch.where(weights == 0, -torch.inf, torch.where(weights == 0, 1.0, weights).log())
    logits = logits.expand(torch.broadcast_shapes(logits.shape, components.batch_shape))
    return distributions.MixtureSameFamily(
        distributions.Categorical(logits=logits), components.expand(logits.shape)
    )
