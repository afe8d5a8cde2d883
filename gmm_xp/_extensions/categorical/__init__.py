"""Categorical columns, which are independent within a component."""
