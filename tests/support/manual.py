"""Runs a page's Python examples in order, in one namespace."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def run_examples(page, needs="", dry=False):
    """Run the examples whose preceding comment is `needs`, such as "ranks: 2". Return how many there are."""
    found = re.findall(r"(?:<!-- ([^\n]*) -->\n)?```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    examples, namespace = [code for comment, code in found if comment == needs], {"__name__": "example"}
    for code in [] if dry else examples:
        exec(compile(code, page, "exec"), namespace)
    return len(examples)
