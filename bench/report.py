"""Fill in the tables of docs/performance.md from one run of the benchmark.

    python -m bench.report [RESULTS_JSON]

The text between `<!-- section -->` and `<!-- end -->` becomes the table of that section.
"""

import json
import re
import sys
from pathlib import Path

from .timing import format_table

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def format_section(results, name):
    if name != "machine":
        return format_table(results["cpu"][name])
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['cores']} cores of an {machine['cpu']}, with Python {machine['python']}, "
        f"{', '.join(machine['blas'])}, {versions}."
    )


def main(path="bench/results/results.json"):
    results = json.loads(Path(path).read_text())
    text = re.sub(
        r"(?s)<!-- (\w+) -->.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{format_section(results, match[1])}\n\n<!-- end -->",
        PAGE.read_text(encoding="utf-8"),
    )
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
