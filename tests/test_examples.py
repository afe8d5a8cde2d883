"""The examples in the README, the manual and the docstrings."""

import doctest
import re
import shlex
import subprocess
import sys

import pytest

import gmm_xp

from .manual import PAGES, ROOT, run_examples

PAGE_TEXT = {page: page.read_text(encoding="utf-8") for page in PAGES}


def check_page_examples(page, working_directory, monkeypatch):
    for package in ("matplotlib", "pandas", "dask", "PIL"):
        pytest.importorskip(package)
    monkeypatch.chdir(working_directory)
    for actual, expected in run_examples(page):
        assert actual.split() == expected.split()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "import torch" not in PAGE_TEXT[p]], ids=lambda p: p.name
)
def test_run_examples_matches_documented_output(page, tmp_path, monkeypatch):
    check_page_examples(page, tmp_path, monkeypatch)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "import torch" in PAGE_TEXT[p]], ids=lambda p: p.name
)
def test_run_examples_matches_documented_output_with_torch(lib, page, tmp_path, monkeypatch):
    check_page_examples(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_page_link_targets_exist(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", PAGE_TEXT[page]):
        assert (page.parent / target).exists(), target


def test_walkthrough_source_paths_exist():
    paths = re.findall(r"`([\w/]+\.py)`", PAGE_TEXT[ROOT / "docs" / "one-fit.md"])
    assert paths
    assert [path for path in paths if not (ROOT / "gmm_xp" / path).exists()] == []


def test_api_page_lists_all_public_names():
    documented_names = re.findall(
        r"^::: gmm_xp\.(\w+)", PAGE_TEXT[ROOT / "docs" / "api.md"], re.MULTILINE
    )
    assert sorted(documented_names) == sorted([*gmm_xp.__all__, "plot"])


def test_readme_quick_start_prints_cluster_sizes():
    command = re.search(r'python -c ".*?"', PAGE_TEXT[ROOT / "README.md"], re.DOTALL)[0]
    process = subprocess.run(
        [sys.executable, *shlex.split(command)[1:]], capture_output=True, text=True, check=True
    )
    assert sorted(process.stdout.strip("[]\n").split()) == ["45", "50", "55"]


@pytest.mark.parametrize(
    "name",
    [
        "GaussianMixture",
        "BayesianGaussianMixture",
        "GaussianMixtureSearch",
        "GaussianMixtureClassifier",
        "Mixture",
        "MixtureImputer",
        "StudentTDistribution",
        "StudentTMixture",
        "StudentTMixtureSearch",
        "TabularMixture",
        "fit_many",
        "kl_divergence",
        "merge_components",
        "wasserstein_distance",
    ],
)
def test_docstring_examples_pass(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(gmm_xp, name), globs={}):
        runner.run(test)
    assert (runner.failures, runner.tries > 0) == (0, True)
