"""Initialization of fits, and the search for the best start with `n_init="auto"`."""
