"""Run by `nox -s downstream`, which installs the packages that these tests use."""
