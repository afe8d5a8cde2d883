"""Variational Bayes."""
