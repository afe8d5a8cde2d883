"""Fixed parameters and known labels."""
