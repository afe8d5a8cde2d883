"""Resampling, adaptation and divergences of fitted models."""
