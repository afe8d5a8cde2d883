"""The interface for terms that are applied to the log joint densities before the softmax."""

from typing import Protocol, TypeAlias

from .._backend import Array, Backend
from .._dataset.blocks import Task
from .._model.parameters import MixtureParameters
from .base import PerRowArrays


class RowTerm(Protocol):
    """A named tuple that modifies each row's log joint densities, such as by a known label."""

    @property
    def adds_component(self) -> bool:
        """Whether `apply` appends a background component, which has no sufficient statistics."""

    def bind_parameters(self, backend: Backend, parameters: MixtureParameters) -> "RowTerm":
        """Return the term for an E-step with these `parameters`."""

    def extend_task(self, task: Task) -> Task:
        """Add to a kernel's `task` the preparation of the extras that `apply` reads."""

    def apply(self, backend: Backend, log_joint: Array, per_row: PerRowArrays) -> Array:
        """Modify `compute_log_joint` (B, k, m), which is in base 2."""


RowTerms: TypeAlias = tuple[RowTerm, ...]
