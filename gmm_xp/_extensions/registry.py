"""Kernel selection by covariance structure, missing values and measurement errors."""

from .._kernels.selection import DEFAULT_KERNELS, KernelSelector
from .._model.structure import CovarianceStructure
from .deconvolution.kernels import DeconvolutionKernelSelector
from .deconvolution.validation import MeasurementCovInfo
from .factor_analysis.selection import FactorKernelSelector
from .missing.extension import MissingKernelSelector


def create_kernel_selector(
    structure: CovarianceStructure,
    has_missing: bool = False,
    measurement_cov_info: MeasurementCovInfo | None = None,
) -> KernelSelector:
    """Return the kernel selector that a fitted model uses to evaluate rows."""
    if measurement_cov_info is not None:
        return DeconvolutionKernelSelector(measurement_cov_info.correlated)
    if structure.is_low_rank:
        return FactorKernelSelector(has_missing)
    return MissingKernelSelector() if has_missing else DEFAULT_KERNELS
