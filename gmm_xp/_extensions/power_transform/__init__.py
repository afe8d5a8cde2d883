"""Box-Cox transforms of non-negative columns."""
