"""E-step kernels. `reference.py` is the direct implementation; the others are optimized."""
