"""Passes on what XLA writes to standard error, but puts one line for the loss of another process.

XLA answers that loss with pages of log, and may end the process before Python sees anything. So
this runs as a process of its own, and imports nothing of accumax's.
"""

import re
import signal
import sys

LOST = re.compile(
    r"JAX distributed service detected fatal|[Cc]oordination ?[Ss]ervice|coordination_service"
    r"|Gloo .* failed|gloo/transport|ncclRemoteError|remote process exited"
)


def _relay(message: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # It ends when the trainer has.
        signal.signal(number, signal.SIG_IGN)
    lines = (line.decode(errors="replace") for line in sys.stdin.buffer)
    for line in lines:
        if LOST.search(line):
            print(message, file=sys.stderr, flush=True)
            break
        print(line, end="", file=sys.stderr, flush=True)
    for _ in lines:
        pass


if __name__ == "__main__":
    _relay(sys.argv[1])
