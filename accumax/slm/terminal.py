"""Printing what comes from data, file names and models, so that it stays text."""

import os
import re
from typing import Any

import rich.console
import rich.text

# What a terminal would act on: control characters but for tabs and line ends, and the marks that
# reorder text. Surrogates are the bytes of a file's name that are not UTF-8.
_ACTIVE = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)


def visible(text: str) -> str:
    r"""Spells out what a terminal would act on.

    >>> print(visible("\x1b[2J"))
    \x1b[2J
    """
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class Console(rich.console.Console):
    """Prints strings as they are written, with no markup and no escape sequences."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr)

    def render_str(self, text: str, **options: Any) -> rich.text.Text:  # type: ignore[override]
        return super().render_str(visible(text), **options)

    def on_broken_pipe(self) -> None:
        """Rich would exit here. A run goes on when its reader has left, as `head` does."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
