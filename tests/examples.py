"""Runs the Python examples of a Markdown page, in order: `python tests/examples.py PAGE`."""

import re
import sys
from pathlib import Path


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", Path(page).read_text("utf-8"))


def run(page):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": "example"})


if __name__ == "__main__":
    run(sys.argv[1])
