"""A uniform component for outliers."""
