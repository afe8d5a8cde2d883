"""Incremental EM for streams."""
