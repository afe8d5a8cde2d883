"""Rows with measurement errors: extreme deconvolution."""
