"""The interface of backends for arrays that are traced by autodiff or a compiler."""

from typing import Any

from .base import Array, Backend


class TracingBackend(Backend):
    """A backend that caches nothing between calls, because its arrays belong to one trace."""

    def is_native_array(self, values: Any) -> bool:
        """Return whether `values` is an array of this library."""
        raise NotImplementedError

    def convert_input(self, values: Any, name: str) -> Array:
        """Convert any array or nested list to this backend. A traced array remains traced."""
        raise NotImplementedError

    def convert_constant(self, array: Array) -> Array:
        """Convert an internal untraced array, from any device, for use with traced arrays."""
        return self.convert_input(array, "A parameter")

    def move_to_device(self, array: Array, device: Any) -> Array:
        """Transfer `array` to another device of this library, keeping it traced."""
        raise NotImplementedError

    def is_concrete(self, *values: Any) -> bool:
        """Return whether all of `values` are concrete, so that they can be read."""
        raise NotImplementedError

    def compute_cholesky(self, matrices: Array) -> tuple[Array, Array]:
        """Compute the symmetric parts' lower factors, and their diagonals (NaN on failure)."""
        raise NotImplementedError

    def solve_lower_triangular(self, lower: Array, columns: Array) -> Array:
        """Solve `lower` @ x = `columns`, whose leading axes broadcast."""
        raise NotImplementedError

    def eye(self, d: int) -> Array:
        return self.xp.eye(d, dtype=self.accumulation_dtype, device=self.device)
