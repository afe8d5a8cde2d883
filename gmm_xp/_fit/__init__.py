"""Complete fits as pure functions from data and settings to a result. The entry point is
`fit.py`."""
