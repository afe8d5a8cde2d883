"""Evaluation of a fitted mixture on data, and sampling from it."""
