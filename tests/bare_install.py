"""Run by `nox -s bare`, outside the checkout, where only the required packages are installed."""

import importlib.util
from pathlib import Path

from sklearn.datasets import load_iris

import gmm_xp

package_directory = Path(gmm_xp.__file__).parent
assert "site-packages" in package_directory.parts
assert (package_directory / "py.typed").exists()
assert not any(map(importlib.util.find_spec, ["torch", "cupy", "dask", "matplotlib", "pandas"]))

X = load_iris().data
gmm_xp.GaussianMixture(3, random_state=0).fit(X).save("iris.npz")
assert round(150 * gmm_xp.load("iris.npz").score(X)) == -180
print("The bare install fits, saves and loads.")
