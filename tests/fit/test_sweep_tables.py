"""The first cases of the sweep for Student-t and tabular mixtures."""

import pytest

from ..sweep_tables import check_case, draw_case


@pytest.mark.only("numpy", "torch", "cupy", "torch-cuda")
@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 45))]
)
def test_fit_on_student_t_or_tabular_sweep_case(lib, seed):
    check_case(draw_case(seed), lib)
