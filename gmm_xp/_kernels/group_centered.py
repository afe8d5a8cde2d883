"""The kernel for components that are too narrow, or too far apart, to share one center.

The components are partitioned into a few groups, and each group is expanded about its own center. A
narrow component then costs slightly more, without slowing down the others.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Backend, DType, NumPyArray
from .._model.parameters import MixtureParameters
from .._model.structure import CovarianceStructure
from .base import Kernel, Sums

_MAX_GROUPS = 16
"""Each group stores its features for a whole block, so more groups would make blocks too short."""
_GROUP_COST = 16
"""The cost of building a group's features, in units of one expanded component in float64."""
_CENTERED_COST = {True: 3, False: 8}
"""The cost of one component in the centered kernel, in the same units, by
`CovarianceStructure.dense`."""


class ComponentGroup(NamedTuple):
    kernel: type[Kernel]
    dtype: DType
    component_indices: NumPyArray
    center: NumPyArray
    """(d,)."""


@dataclass(frozen=True, eq=False)
class GroupingPlan:
    """A partition of the components into groups."""

    groups: tuple[ComponentGroup, ...]
    origins: Array
    """(1, k, d): the point about which each component's sums are accumulated."""
    cost: float
    """In units of one expanded component in float64."""

    def get_buffer_sizes(self, d: int) -> tuple[int, int]:
        """Return element counts: working memory per row, and sums per component."""
        sizes = [
            group.kernel.get_buffer_sizes(1, group.component_indices.size, d)
            for group in self.groups
        ]
        working_size = sum(feature_size + working_size for feature_size, working_size, _ in sizes)
        return working_size + self.origins.shape[1], max(sum_size for _, _, sum_size in sizes)


class ComponentMoments(NamedTuple):
    """The means and diagonals (B, k, d) that determine the rounding error of k components."""

    means: NumPyArray
    precisions: NumPyArray
    variances: NumPyArray

    @classmethod
    def from_parameters(cls, backend: Backend, model: MixtureParameters) -> "ComponentMoments":
        arrays = (
            model.means,
            model.compute_precision_diagonals(backend),
            model.compute_variances(backend),
        )
        return cls(*backend.to_host(backend.xp.stack(arrays)).astype(float))

    def compute_cancellations(self, center: NumPyArray) -> NumPyArray:
        """Compute `selection.cancellation` about `center` per component (k,), maximized over B."""
        return (self.precisions * ((self.means - center) ** 2 + self.variances)).sum(2).max(0)


def _find_best_center(
    moments: ComponentMoments, is_float32: bool, max_cancellation: float
) -> tuple[NumPyArray, NumPyArray]:
    """Return the center that covers the most components, and their mask.

    The candidates are the components' precision-weighted mean, their mean, and the mean of the most
    outlying one.
    """

    def evaluate_center(center: NumPyArray) -> tuple[NumPyArray, NumPyArray]:
        center = center.astype("f4" if is_float32 else "f8").astype(float)
        return center, moments.compute_cancellations(center)

    means, precisions = moments.means[-1], moments.precisions[-1]
    center, cancellations = evaluate_center((precisions * means).sum(0) / precisions.sum(0))
    if not cancellations.max() <= max_cancellation:
        center, cancellations = max(
            evaluate_center(means.mean(axis=0)),
            (center, cancellations),
            evaluate_center(means[cancellations.argmax()]),
            key=lambda candidate: (candidate[1] <= max_cancellation).sum(),
        )
    return center, cancellations <= max_cancellation


def plan_component_groups(
    backend: Backend,
    kernels: tuple[type[Kernel], type[Kernel]],
    dtype: DType,
    moments: ComponentMoments,
    structure: CovarianceStructure,
    max_cancellation: float,
) -> GroupingPlan | None:
    """Group the components so that none exceeds `max_cancellation`; None if `dtype` allows none.

    Each group greedily takes the remaining components that one center covers.
    """
    kernel, stable_kernel = kernels
    k, is_float32 = moments.means.shape[1], dtype == backend.xp.float32
    expanded_cost = 0.6 if is_float32 else 1.0  # per component
    centered_cost = _CENTERED_COST[structure.is_dense]
    origins, remaining, groups = moments.means[-1].copy(), np.arange(k), list[ComponentGroup]()
    if (
        dtype != backend.accumulation_dtype
        and moments.compute_cancellations(origins).max() > max_cancellation
    ):
        return None
    while remaining.size and len(groups) < _MAX_GROUPS:
        remaining_moments = ComponentMoments(*(values[:, remaining] for values in moments))
        center, is_covered = _find_best_center(remaining_moments, is_float32, max_cancellation)
        if is_covered.sum() * (centered_cost - expanded_cost) < _GROUP_COST:
            break
        groups.append(ComponentGroup(kernel, dtype, remaining[is_covered], center))
        origins[remaining[is_covered]] = center
        remaining = remaining[~is_covered]
    if not groups:
        return None
    cost = expanded_cost * (k - remaining.size) + _GROUP_COST * len(groups)
    if remaining.size:
        groups.append(
            ComponentGroup(stable_kernel, backend.accumulation_dtype, remaining, 0 * origins[0])
        )
    return GroupingPlan(
        tuple(groups), backend.from_host(origins[None]), cost + centered_cost * remaining.size
    )


def estimate_single_group_cost(k: int) -> float:
    return k + _GROUP_COST


class _GroupKernel(NamedTuple):
    kernel: Kernel
    dtype: DType
    component_indices: Array
    center: Array


class _GroupKernels(NamedTuple):
    groups: tuple[_GroupKernel, ...]
    inverse_order: Array
    """(k,): the index of each component in the concatenation of the groups."""
    dtype: DType


class GroupCenteredKernel(_GroupKernels, Kernel):
    """Runs one kernel per group of components. Supports only a batch of one model."""

    is_centered = True

    @classmethod
    def from_plan(
        cls, backend: Backend, model: MixtureParameters, plan: GroupingPlan, dtype: DType
    ) -> "GroupCenteredKernel":
        groups = []
        for kernel_class, group_dtype, component_indices, center in plan.groups:
            indices, group_center = (
                backend.from_host(component_indices),
                backend.from_host(center[None]),
            )
            group_model = MixtureParameters(
                model.structure, *(backend.take(array, indices, axis=1) for array in model[1:])
            )
            kernel = kernel_class.from_parameters(
                backend,
                group_model,
                group_center,
                backend.take(plan.origins, indices, axis=1),
                group_dtype,
            )
            groups.append(_GroupKernel(kernel, group_dtype, indices, group_center))
        inverse_order = np.concatenate([group.component_indices for group in plan.groups]).argsort()
        return cls(tuple(groups), backend.from_host(inverse_order), dtype)

    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Array:
        return x

    def _concat_in_component_order(self, backend: Backend, values: list[Array]) -> Array:
        if len(values) == 1:
            return values[0]
        return backend.take(backend.xp.concat(values, axis=1), self.inverse_order, axis=1)

    def compute_log_joint(self, backend: Backend, features: Array) -> tuple[Array, Any]:
        group_results = [
            kernel.compute_log_joint(
                backend, kernel.compute_features(backend, features, center, dtype)
            )
            for kernel, dtype, _, center in self.groups
        ]
        log_joint = self._concat_in_component_order(
            backend, [backend.cast(result, self.dtype) for result, _ in group_results]
        )
        return log_joint, [result for _, result in group_results]

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        sums: Sums = ()
        for (kernel, dtype, component_indices, _), group_features in zip(
            self.groups, features, strict=True
        ):
            group_joint = (
                joint if len(self.groups) == 1 else backend.take(joint, component_indices, axis=1)
            )
            group_scale = None if scale is None else backend.cast(scale, dtype)
            sums += kernel.accumulate_sums(
                backend, group_features, backend.cast(group_joint, dtype), group_scale
            )
        return sums

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        group_sums = [
            group.kernel.unpack_sums(backend, (sums[i],), d) for i, group in enumerate(self.groups)
        ]
        counts, first_moments, second_moments = (
            self._concat_in_component_order(backend, list(arrays))
            for arrays in zip(*group_sums, strict=True)
        )
        return counts, first_moments, second_moments
