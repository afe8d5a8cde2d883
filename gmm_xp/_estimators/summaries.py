"""The contents of `summary()` for each estimator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backend import NUMPY, NumPyArray, move_array
from .._distribution.evaluator import LikelihoodTotals
from .._extensions.factor_analysis.family import FactorAnalysisFamily
from .._model.families import SKLEARN_TYPE_CODES, CovarianceFamily
from .tables import Summary, Table, format_to_scale

_MAX_DISPLAYED_COMPONENTS = 24
_MAX_DISPLAYED_FEATURES = 40
_MAX_DISPLAYED_CANDIDATES = 5
_FAMILY_NAMES_BY_CODE = {code: name for name, code in SKLEARN_TYPE_CODES.items()}
_CONSTRAINT_NAMES = {"E": "equal", "V": "varying"}

KeyValueRows = list[tuple[str, str]]


def _describe_family(family: CovarianceFamily, d: int) -> str:
    """Format the code of `family` with a description of its constraints."""
    if isinstance(family, FactorAnalysisFamily):
        noun = "factors" if family.n_factors > 1 else "factor"
        return f"factor: {family.n_factors} {noun} and specific variances"
    volume, shape, orientation = tuple(family.code)
    if d == 1:
        return f"{volume}: {_CONSTRAINT_NAMES[volume]} variance"
    descriptions = [
        f"{_CONSTRAINT_NAMES[volume]} volume",
        "spherical" if shape == "I" else f"{_CONSTRAINT_NAMES[shape]} shape",
    ]
    if shape != "I":
        descriptions.append(
            "along the axes"
            if orientation == "I"
            else f"{_CONSTRAINT_NAMES[orientation]} orientation"
        )
    name = (
        f" ({_FAMILY_NAMES_BY_CODE[family.code]})" if family.code in _FAMILY_NAMES_BY_CODE else ""
    )
    return f"{family.code}{name}: {', '.join(descriptions)}"


def _to_numpy(array: Any) -> NumPyArray:
    return move_array(array, NUMPY, np.float64)


def _build_parameter_tables(model: Any, headings: Sequence[str]) -> tuple[list[Table], list[str]]:
    """Build tables with one column per component, and notes on any truncation."""
    mixture, attributes = model.mixture_, vars(model)
    rows = {"weight": _to_numpy(model.weights_)}
    if "shrinkage_" in attributes and (shrinkage := _to_numpy(model.shrinkage_)).any():
        rows["shrinkage"] = shrinkage
    k, d, notes = mixture.n_components, mixture.n_features, []
    displayed_indices = np.sort(
        np.argsort(-rows["weight"], kind="stable")[:_MAX_DISPLAYED_COMPONENTS]
    )
    if k > _MAX_DISPLAYED_COMPONENTS:
        notes.append(
            f"Only the {_MAX_DISPLAYED_COMPONENTS} heaviest of the {k} components are shown."
        )
    if d > _MAX_DISPLAYED_FEATURES:
        notes.append(f"Only the first {_MAX_DISPLAYED_FEATURES} of the {d} features are shown.")
    with NUMPY.apply_settings():
        variances = mixture._predictor.to_parameters(NUMPY).compute_variances(NUMPY)[0]
    standard_deviations = np.broadcast_to(variances, (k, d)) ** 0.5
    scales = np.median(standard_deviations[displayed_indices], axis=0)
    feature_names = (
        attributes.get("_columns") or mixture.feature_names or [f"feature {j}" for j in range(d)]
    )
    header = ["", *(headings[j] for j in displayed_indices)]

    def build_feature_table(caption: str, values: NumPyArray) -> Table:
        cells = [
            [
                feature_names[j],
                *(format_to_scale(value, scales[j]) for value in values[displayed_indices, j]),
            ]
            for j in range(min(d, _MAX_DISPLAYED_FEATURES))
        ]
        return Table(caption, header, cells)

    fraction_rows = [
        [name, *map(_format_fraction, values[displayed_indices])] for name, values in rows.items()
    ]
    tables = [
        Table("Components", header, fraction_rows),
        build_feature_table("Means", _to_numpy(mixture.means)),
        build_feature_table("Standard deviations", standard_deviations),
    ]
    return tables, notes


def _format_fraction(value: float) -> str:
    return f"{value:.0e}" if 0 < value < 5e-4 else f"{value:.3f}"


def _format_criteria(log_likelihood: float, criteria: dict[str, float]) -> KeyValueRows:
    criterion_rows = [
        (name.upper(), f"{criteria[name]:.2f}") for name in ("bic", "icl") if name in criteria
    ]
    return [("log-likelihood", f"{log_likelihood:.2f}"), *criterion_rows]


def _build_fit_rows(model: Any) -> KeyValueRows:
    """Build the rows for the sample size, criteria and iterations that the fit recorded.

    After `partial_fit`, the last bound covers only one batch, so no total is reported.
    """
    attributes, overview_rows = vars(model), []
    is_bayesian = not hasattr(model, "bic")
    n = attributes.get("_sample_size") if attributes.get("converged_") else None
    if n is not None:
        overview_rows.append(("sample size", f"{n:,.1f}".removesuffix(".0")))
    if not is_bayesian:
        overview_rows.append(("free parameters", f"{model._n_parameters():,}"))
    if np.isfinite(bound := attributes.get("lower_bound_", np.nan)):
        if is_bayesian or n is None:
            overview_rows.append(
                ("lower bound" if is_bayesian else "log-likelihood per row", f"{bound:.4f}")
            )
        else:
            bound = attributes.get("_mean_log_likelihood", bound)
            bic = LikelihoodTotals(n * bound, 0.0, n).compute_criteria(model._n_parameters())["bic"]
            overview_rows += _format_criteria(n * bound, {"bic": bic})
    if attributes.get("n_iter_"):
        status = "converged" if model.converged_ else "not converged"
        overview_rows.append(("iterations", f"{model.n_iter_}, {status}"))
    return overview_rows


def _format_fixed(fixed: dict[str, Any], k: int) -> str:
    indices_by_parameter = {
        name: range(k * bool(indices)) if np.isscalar(indices) else sorted(set(map(int, indices)))
        for name, indices in fixed.items()
    }
    return ", ".join(
        name if len(indices) == k else f"{name} of {indices}"
        for name, indices in indices_by_parameter.items()
        if indices
    )


def summarize_mixture(model: Any) -> Summary:
    """Summarize a `GaussianMixture` or a `BayesianGaussianMixture`."""
    mixture, attributes = model.mixture_, vars(model)
    k, d = mixture.n_components, mixture.n_features
    overview_rows = [
        ("components", str(k)),
        ("covariances", _describe_family(model._get_fitted_family(), d)),
    ]
    if noise_weight := float(attributes.get("noise_weight_", 0.0)):
        overview_rows.append(("noise weight", _format_fraction(noise_weight)))
    if attributes.get("_n_fixed") and model.fixed:
        overview_rows.append(("fixed", _format_fixed(model.fixed, k)))
    tables, notes = _build_parameter_tables(model, list(map(str, range(k))))
    return Summary(
        [Table(type(model).__name__, (), overview_rows + _build_fit_rows(model)), *tables], notes
    )


def summarize_search(search: Any) -> Summary:
    """Tabulate the best candidates, followed by the summary of the best estimator."""
    best_summary, results = summarize_mixture(search._get_fitted_model()), search.results_
    adjusted_criterion, criterion_name = results["fair_criterion"], search.criterion
    top_indices = np.argsort(adjusted_criterion, kind="stable")[
        : min(_MAX_DISPLAYED_CANDIDATES, np.isfinite(adjusted_criterion).sum())
    ]
    is_adjusted = not np.allclose(
        adjusted_criterion[top_indices], results[criterion_name][top_indices], rtol=0, atol=5e-3
    )
    columns = {
        "log-likelihood": results["log_likelihood"],
        criterion_name.upper(): results[criterion_name],
    }
    if is_adjusted:
        columns[f"fair {criterion_name.upper()}"] = adjusted_criterion
    columns["behind"] = adjusted_criterion - adjusted_criterion[search.best_index_]
    rows = []
    for i in top_indices:
        label = f"{results['covariance_type'][i]}, k={results['n_components'][i]}"
        label += " (degenerate)" * bool(results["degenerate"][i])
        label += " (not converged)" * (not results["converged"][i])
        n_parameters = f"{results['n_parameters'][i]:,}"
        rows.append([label, n_parameters, *(f"{values[i]:.2f}" for values in columns.values())])
    caption = (
        f"{type(search).__name__}: the best of {len(adjusted_criterion)} candidates "
        "(lower is better)"
    )
    return Summary(
        [Table(caption, ["", "parameters", *columns], rows), *best_summary.tables],
        best_summary.notes,
    )


def summarize_classifier(classifier: Any) -> Summary:
    """Tabulate the classes, followed by their components."""
    joint_model, component_counts = classifier._get_joint_model(), classifier.n_components_
    class_names, priors = list(map(str, classifier.classes_)), _to_numpy(classifier.class_prior_)
    overview_rows = [
        (
            "covariances",
            _describe_family(joint_model._get_fitted_family(), joint_model.n_features_in_),
        )
    ]
    overview_rows.append(("smoothing", f"{classifier.smoothing_:.3g}"))
    overview_rows += [
        row for row in _build_fit_rows(joint_model) if row[0] in ("sample size", "iterations")
    ]
    class_rows = [
        [n, _format_fraction(p), str(k)]
        for n, p, k in zip(class_names, priors, component_counts, strict=True)
    ]
    headings = [
        name if k == 1 else f"{name} ({j})"
        for name, k in zip(class_names, component_counts, strict=True)
        for j in range(k)
    ]
    tables, notes = _build_parameter_tables(joint_model, headings)
    overview = Table(type(classifier).__name__, (), overview_rows)
    return Summary(
        [overview, Table("Classes", ["", "prior", "components"], class_rows), *tables], notes
    )
