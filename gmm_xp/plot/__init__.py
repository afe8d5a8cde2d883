"""Plots of mixtures and of their fitting. Requires Matplotlib: the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes that it drew on.
"""

try:
    import matplotlib.pyplot  # noqa: F401
except ImportError as error:
    raise ImportError("gmm_xp.plot needs Matplotlib. Run pip install matplotlib.") from error

from ._fitting import convergence, criterion, progress
from ._models import mixture, pairs, qq, uncertainty

__all__ = ["convergence", "criterion", "mixture", "pairs", "progress", "qq", "uncertainty"]
