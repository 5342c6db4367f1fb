"""What the command line reports as one line."""


class UserError(ValueError):
    """Something that the user can put right. The message names the cause and the remedy."""


class Stopped(Exception):
    """A signal stopped the run, which was saved first."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
