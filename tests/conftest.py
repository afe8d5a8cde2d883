"""The `lib` fixture, which runs a test once for each array library."""

import os
import sys

import numpy as np
import pytest

from . import fake_cupy
from .libraries import FAKE_CUPY, LIBRARIES, Library, is_available

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compilation dominates small tests


def pytest_addoption(parser):
    parser.addoption(
        "--backends",
        help=f"some of {','.join(LIBRARIES)}; an absent one is an error (default: all present). "
        f"{FAKE_CUPY} runs CuPy's tests without CuPy",
    )
    parser.addoption("--slow", action="store_true", help="also run the tests marked as slow")


def pytest_configure(config):
    requested = config.getoption("--backends")
    config.backends = (
        requested.split(",") if requested else [name for name in LIBRARIES if is_available(name)]
    )
    config.fake_cupy = FAKE_CUPY in config.backends
    if config.fake_cupy:
        if "cupy" in config.backends:
            raise pytest.UsageError(f"Ask for cupy or for {FAKE_CUPY}, not for both.")
        fake_cupy.install()
        config.backends[config.backends.index(FAKE_CUPY)] = "cupy"
    for name in config.backends:
        if name not in LIBRARIES or not is_available(name):
            raise pytest.UsageError(f"The backend {name!r} was requested, but is absent.")
    config.addinivalue_line("markers", "slow: run only with --slow")
    config.addinivalue_line("markers", "slow_on_jax: run on JAX only with --slow")
    config.addinivalue_line("markers", "only(*names): run `lib` on these libraries alone")
    config.addinivalue_line("markers", "all_backends: run on JAX too, which compiles each shape")


def pytest_report_header(config):
    return f"backends: {', '.join(config.backends)}" + " (CuPy is faked)" * config.fake_cupy


def pytest_generate_tests(metafunc):
    if "lib" in metafunc.fixturenames:
        metafunc.parametrize("lib", LIBRARIES, indirect=True)


def is_selected(config, item):
    """Test whether `item` runs with these options. A test without `lib` counts as NumPy's."""
    name = getattr(getattr(item, "callspec", None), "params", {}).get("lib", "numpy")
    is_slow = item.get_closest_marker("slow") or (
        name == "jax" and item.get_closest_marker("slow_on_jax")
    )
    if is_slow and not config.getoption("--slow"):
        return False
    only = item.get_closest_marker("only")
    if only and FAKE_CUPY in only.args:
        return config.fake_cupy and name == "cupy"
    if only:
        return name in config.backends and name in only.args
    return name in config.backends and (name != "jax" or item.get_closest_marker("all_backends"))


def pytest_collection_modifyitems(config, items):
    deselected = [item for item in items if not is_selected(config, item)]
    items[:] = [item for item in items if is_selected(config, item)]
    config.hook.pytest_deselected(items=deselected)
    if hasattr(config, "workeroutput"):
        config.workeroutput["deselected"] = len(deselected)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Report a worker's count of deselected tests, which pytest-xdist does not forward."""
    count = getattr(node, "workeroutput", {}).get("deselected", 0)
    node.config.pluginmanager.get_plugin("terminalreporter").stats["deselected"] = [node] * count


@pytest.fixture
def lib(request):
    library = Library(request.param)
    with library.active():
        yield library


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
