"""Runs the Python snippets of a documentation page."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run_snippets(page, directory):
    """Run all snippets of `page` as one script, and return its globals.

    The script is written to `directory`, because Triton reads a kernel's source from its file.
    """
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    script = directory / "snippets.py"
    script.write_text("\n".join(snippets), encoding="utf-8")
    namespace = {"__name__": "snippets"}
    exec(compile(script.read_text(encoding="utf-8"), script, "exec"), namespace)
    return namespace
