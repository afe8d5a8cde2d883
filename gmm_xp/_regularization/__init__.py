"""Ridges, shrinkage and variance floors."""
