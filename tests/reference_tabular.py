"""Random mixed tables, and the density of a `TabularMixture` from SciPy and plain loops."""

import numpy as np
import pandas as pd
from scipy.special import boxcox1p, logsumexp

from .support import compute_log_joint, to_dense


def draw_categories(rng, probabilities, labels):
    """Draw one code for each of `labels`, from that row of `probabilities` (k, n_categories)."""
    return (rng.random((len(labels), 1)) > probabilities.cumsum(axis=1)[labels]).sum(axis=1)


def draw_latent_classes(rng, n, k, column_count):
    """Return codes (n, column_count), and the log-density of each row under the true model."""
    labels, tables = rng.integers(k, size=n), rng.dirichlet([0.7] * 3, (column_count, k))
    codes = np.column_stack([draw_categories(rng, table, labels) for table in tables])
    log_joint = sum(np.log(table[:, column]) for table, column in zip(tables, codes.T, strict=True))
    return codes, logsumexp(log_joint, axis=0) - np.log(k)


def make_mixed_frame(n=600, k=2, seed=0, missing_fraction=0.0):
    """Return a frame with every kind of column, and its true labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(k, size=n)
    colors = draw_categories(rng, rng.dirichlet([1] * 3, k), labels)
    sizes = draw_categories(rng, rng.dirichlet([2] * 3, k), labels)
    frame = pd.DataFrame(
        {
            "real": rng.normal(6.0 * labels - 3),
            "color": np.array(["red", "green", "blue"])[colors],
            "income": rng.lognormal(2.0 * labels, 0.8),
            "visits": pd.array(rng.poisson(6 + 9 * labels), "Int32"),
            "size": pd.Categorical.from_codes(sizes, ["S", "M", "L"], ordered=True),
            "claim": rng.gamma(3, size=n) * (rng.random(n) < 0.3 + 0.4 * (labels % 2)),
            "member": pd.array(rng.random(n) < 0.2 + 0.6 * (labels % 2), "boolean"),
        }
    )
    return frame.mask(rng.random(frame.shape) < missing_fraction), labels


def compute_reference_log_joint(model, frame):
    """Compute log(weight · density) (n, k) from the public attributes of `model`."""
    x = frame.loc[:, ~model.is_categorical_].to_numpy(float, na_value=np.nan)
    log_joint, (k, d) = np.zeros((len(x), len(model.weights_))), model.means_.shape
    y, zero_probabilities = x.copy(), model.zero_probabilities_
    for j, (power, shift) in enumerate(zip(model.lambdas_, model.shifts_, strict=True)):
        is_positive = x[:, j] > 0
        y[is_positive, j] = shift * boxcox1p(x[is_positive, j] / shift, power)
        slopes = (1 + abs(x[:, j]) / shift) ** (power - 1)
        if not np.nansum(x[:, j] % 1):
            ends = x[:, j] + np.array([[-0.5], [0.5]])
            slopes = np.diff(np.sign(ends) * shift * boxcox1p(abs(ends) / shift, power), axis=0)[0]
        is_gaussian = is_positive if zero_probabilities[:, j].any() else ~np.isnan(x[:, j])
        log_joint[is_gaussian] += np.log(slopes[is_gaussian, None])
        if zero_probabilities[:, j].any():
            y[x[:, j] == 0, j] = np.nan
            log_joint[x[:, j] == 0] += np.log(zero_probabilities[:, j])
            log_joint[~np.isnan(y[:, j])] += np.log1p(-zero_probabilities[:, j])
    columns = frame.loc[:, model.is_categorical_].items()
    tables = zip(columns, model.categories_, model.category_probabilities_, strict=True)
    for (_, column), categories, probabilities in tables:
        for category, p in zip(categories, probabilities.T, strict=True):
            log_joint[column.isin([category]).to_numpy(bool)] += np.log(p)
    if not d:
        return log_joint + np.log(model.weights_)
    covariances = to_dense(model.covariances_, model.covariance_type, k, d)
    return log_joint + compute_log_joint(y, model.weights_, model.means_, covariances)
