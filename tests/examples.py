"""Runs the Python examples of a Markdown page, in order: `python tests/examples.py PAGE`."""

import re
import sys
from pathlib import Path


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", Path(page).read_text("utf-8"))


def run(page):
    """Returns the names that the examples define."""
    names = {"__name__": "example"}
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), names)
    return names


if __name__ == "__main__":
    run(sys.argv[1])
