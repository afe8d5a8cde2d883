"""The minimum versions of the array libraries that pip does not check, since they are optional."""

from types import ModuleType

MIN_VERSIONS = {"torch": (2, 9), "jax": (0, 7, 1)}
"""Torch 2.9 adds `fp32_precision`, and JAX 0.7.1 adds `set_mesh`."""


class UnsupportedVersionError(ImportError):
    """An array library is installed, but is older than the minimum version."""


def check_library_version(library: ModuleType) -> None:
    name, version = library.__name__, str(library.__version__)
    min_version = MIN_VERSIONS[name]
    # Ignore suffixes such as "+cpu" and "rc1", without `re`, which `torch.compile` cannot trace.
    release = version[: len(version) - len(version.lstrip("0123456789."))]
    if tuple(int(number) for number in release.split(".") if number) < min_version:
        required = ".".join(map(str, min_version))
        raise UnsupportedVersionError(
            f"gmm_xp requires {name} {required} or later, but {version} is installed. Run "
            f"pip install --upgrade {name}, or use NumPy arrays with device='cpu'."
        )
