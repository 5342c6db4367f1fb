"""What the command line reports as one line."""

import errno
import os
import re

_NO_MEMORY = re.compile(
    "MemoryError|RESOURCE_EXHAUSTED|out of memory|bad_alloc|allocate memory|start new thread",
    re.IGNORECASE,
)
# Libraries that are not written in Python pass these on only as words.
_REFUSALS = [
    os.strerror(number)
    for number in (errno.EMFILE, errno.ENFILE, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE)
]


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


class Stopped(Exception):
    """A signal stopped the run, which was saved first."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def causes(error: BaseException | None) -> str:
    """The error and those that led to it, a line for each."""
    if error is None:
        return ""
    return f"{type(error).__name__}: {error}\n{causes(error.__cause__ or error.__context__)}"


def is_out_of_memory(error: BaseException) -> bool:
    return bool(_NO_MEMORY.search(causes(error)))


def raise_if_the_machines(error: BaseException, doing: str) -> None:
    """Call this before blaming a file for `error`, since the user may then delete the file."""
    for refusal in filter(causes(error).__contains__, _REFUSALS):
        raise UserError(
            f"{doing} failed, because the system said: {refusal}. Put that right and try again."
        ) from error
    if is_out_of_memory(error):
        raise UserError(
            f"{doing} ran out of memory. Free some, or use a larger machine, and try again."
        ) from error
