"""The kernel interface, and the two matrix products that the kernels share.

Rows lie along the last axis, so that the softmax reduces over a leading one. Log-densities are in
base 2, because exp2 is the fastest exponential.
"""

import math
from typing import Any, NamedTuple, Self

from .._backend import Array, Backend, DType
from .._dataset.blocks import Block, Call, Task
from .._dataset.dataset import Dataset
from .._model.parameters import MixtureParameters, SufficientStatistics
from .._model.pytree import broadcast_to_models, gather_entries, tree_map

LOG2_E = 1 / math.log(2)
Sums = tuple[Array, ...]


class PerRowArrays(NamedTuple):
    """Per-row arrays of a prepared block, with the rows along the last axis."""

    weights: Array | None
    """(g, 1, m)."""
    extras: dict[str, Array]
    """The arrays of `Block.extras` that have one scalar per row, each (g, 1, m)."""
    row_indices: Array | None = None
    """(m,): each row's index in its block, if a kernel has reordered the rows."""

    @classmethod
    def from_block(cls, backend: Backend, block: Block, dtype: DType) -> "PerRowArrays":
        extras = {name: array for name, array in block.extras.items() if array.ndim == 2}
        return tree_map(
            lambda array: backend.cast(array[:, None, :], dtype), cls(block.weights, extras)
        )


class PreparedBlock(NamedTuple):
    """A kernel's features for a block of rows, and the matching per-row arrays."""

    features: Any
    per_row: PerRowArrays


class Kernel:
    """The parameters of a batch of mixtures, in the layout of one E-step implementation.

    Each kernel is also a named tuple of its arrays, so that it can be compiled or sent to a worker.
    """

    is_centered = False
    """Whether the kernel subtracts an origin per component, instead of one center for all."""

    has_cancellation = True
    """Whether rounding error grows with the distance between the means and the sums' origins."""

    @staticmethod
    def compute_features(backend: Backend, x: Array, center: Array, dtype: DType) -> Any:
        """Compute the features of `x` (g, m, d), which do not depend on the mixture parameters."""
        raise NotImplementedError

    @classmethod
    def prepare_blocks(
        cls, backend: Backend, block: Block, center: Array, dtype: DType
    ) -> list[PreparedBlock]:
        return [
            PreparedBlock(
                cls.compute_features(backend, block.x, center, dtype),
                PerRowArrays.from_block(backend, block, dtype),
            )
        ]

    @staticmethod
    def get_buffer_sizes(n_models: int, k: int, d: int) -> tuple[int, int, int]:
        """Return element counts: features per row, working memory per row, sums per component."""
        raise NotImplementedError

    @classmethod
    def build_task(
        cls, backend: Backend, shape: tuple[int, int, int], center: Array, dtype: DType, run: Call
    ) -> Task:
        """Build the task that calls `run` on prepared blocks, for models of `shape` (B, k, d)."""
        n_models, k, d = shape
        itemsize = backend.get_itemsize(dtype)
        feature_size, working_size, sum_size = cls.get_buffer_sizes(
            n_models // center.shape[0], k, d
        )
        prepare = Call(cls.prepare_blocks, (center, dtype))
        row_bytes, fixed_bytes = (
            itemsize * (feature_size + working_size),
            16 * n_models * k * sum_size,
        )
        return Task(
            run, row_bytes, prepare, itemsize * feature_size, (cls, dtype), False, fixed_bytes
        )

    @staticmethod
    def reserve_memory(task: Task, parameters: MixtureParameters, n_datasets: int) -> Task:
        """Add to `task` the working memory that depends on more than (B, k, d)."""
        return task

    @classmethod
    def get_truncated_sizes(
        cls, parameters: MixtureParameters, n_candidates: int
    ) -> tuple[int, int, int, int]:
        """Return the buffer sizes for `n_candidates`, and a stack's minimum row count."""
        return *cls.get_buffer_sizes(1, n_candidates, parameters.means.shape[2]), 64

    def compute_auxiliary(self, backend: Backend, sums: Sums, totals: Array | None) -> Any:
        """Compute the quantities besides the statistics that EM acceleration needs from `sums`."""
        return None

    @classmethod
    def from_parameters(
        cls, backend: Backend, model: MixtureParameters, center: Array, origins: Array, dtype: DType
    ) -> Self:
        """Build a kernel that sums about `origins` (B, k, d) if centered, else about `center`."""
        raise NotImplementedError

    def select_candidates(self, backend: Backend, candidates: Array) -> Self:
        """Build a batch of B sub-mixtures of one model, from the indices `candidates` (B, c)."""
        raise NotImplementedError

    def translate_means(self, backend: Backend, offsets: Array) -> Self:
        """Move the means from the center to `offsets` (B, k, d). May overwrite this kernel."""
        raise NotImplementedError

    def translate_sums(self, backend: Backend, sums: Array, offsets: Array) -> Array:
        """Convert each component's `sums` over rows x to the sums over x + `offsets` (B, k, d)."""
        raise NotImplementedError

    def compute_log_joint(self, backend: Backend, features: Any) -> tuple[Array, Any]:
        """Compute log₂(weight · density) as (B, k, m), and the features to accumulate."""
        raise NotImplementedError

    def complete_features(self, backend: Backend, features: Any) -> Any:
        """Compute only the features to accumulate, without the log joint densities."""
        return features

    def add_common_term(self, backend: Backend, features: Any, log_densities: Array) -> Array:
        """Add to `score_samples` (B, m) the term that all components share, if it was omitted."""
        return log_densities

    def accumulate_sums(
        self, backend: Backend, features: Any, joint: Array, scale: Array | None
    ) -> Sums:
        """Sum the features over the rows, weighted by `joint` (B, k, m) times `scale` (B, 1, m)."""
        raise NotImplementedError

    def unpack_sums(self, backend: Backend, sums: Sums, d: int) -> tuple[Array, Array, Array]:
        """Unpack each component's sums of 1, of x − origin and of its square."""
        raise NotImplementedError

    @staticmethod
    def get_data_totals(data: Dataset) -> Array | None:
        """Return the sums that are independent of the responsibilities, and so computed once."""
        return None

    def compute_statistics(
        self,
        backend: Backend,
        sums: Sums,
        model: MixtureParameters,
        origins: Array,
        totals: Array | None,
    ) -> tuple[SufficientStatistics, Array | float]:
        """Compute the sufficient statistics, and the total of the omitted common terms."""
        unpacked_sums = self.unpack_sums(backend, sums, model.means.shape[-1])
        return SufficientStatistics.from_sums(
            backend, model.structure, origins, *unpacked_sums
        ), 0.0


def gather_candidates(backend: Backend, values: Array, candidates: Array) -> Array:
    """Gather one model's `values` (1, k, …) at `candidates` (B, c), as (B, c, …)."""
    return gather_entries(backend, values[0, ...], candidates)


def multiply_by_features(backend: Backend, theta: Array, features: Array) -> Array:
    """Multiply `theta` (B, k, p) by `features` (g, p, m), with one matrix product per data set."""
    n_datasets, p, m = features.shape
    product = backend.matmul(backend.xp.reshape(theta, (n_datasets, -1, p)), features)
    return backend.xp.reshape(product, (*theta.shape[:2], m))


def compute_weighted_sums(
    backend: Backend, features: Array, joint: Array, scale: Array | None
) -> Array:
    """Multiply `joint` (B, k, m) times `scale` by `features`ᵀ (g, m, p). May overwrite `joint`."""
    n_datasets, p, m = features.shape
    n_models, k, _ = joint.shape
    if scale is not None and n_models == n_datasets and 2 * p < k:
        features = features * scale
    elif scale is not None:
        joint *= scale
    product = backend.matmul_transposed(backend.xp.reshape(joint, (n_datasets, -1, m)), features)
    return backend.cast(backend.xp.reshape(product, (n_models, k, p)), backend.accumulation_dtype)


def unpack_gram(gram: Array) -> tuple[Array, Array, Array]:
    """Split the sum of z zᵀ, with z = (1, x), into the sums of 1, x and x xᵀ."""
    return gram[..., 0, 0], gram[..., 0, 1:], gram[..., 1:, 1:]


def compute_gram_translation(backend: Backend, first_column: Array, offsets: Array) -> Array:
    """Compute the change in the sum of z zᵀ, with z = (1, x), if `offsets` are added to x."""
    xp = backend.xp
    shift = xp.concat([xp.zeros_like(offsets[..., :1]), offsets], axis=-1)
    midpoint_sums = first_column + (0.5 * first_column[..., :1]) * shift
    return xp.stack([shift, midpoint_sums], axis=-1) @ xp.stack([midpoint_sums, shift], axis=-2)


def unpack_diagonal_sums(sums: Array, d: int) -> tuple[Array, Array, Array]:
    """Split the last axis of `sums` into the sums of 1, x and x²."""
    return sums[..., 0], sums[..., 1 : 1 + d], sums[..., 1 + d :]


def compute_mean_offsets(backend: Backend, model: MixtureParameters, center: Array) -> Array:
    return model.means - broadcast_to_models(backend, center, model.means.shape[0])[:, None, :]
