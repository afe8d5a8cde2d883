"""Run a page's examples in order. As a script, regenerate the figures that they save."""

import contextlib
import io
import re
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_EXAMPLE_PATTERN = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def run_examples(page):
    """Return the (actual, expected) standard output of each example in `page`."""
    namespace, results = {"__name__": "example"}, []
    for code, expected in _EXAMPLE_PATTERN.findall(page.read_text(encoding="utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(compile(code, page.name, "exec"), namespace)
        results.append((stdout.getvalue(), expected))
    return results


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.chdir(ROOT / "docs" / "images"):
        for page in PAGES:
            if "savefig" in page.read_text(encoding="utf-8"):
                run_examples(page)
