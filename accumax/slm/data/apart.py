"""Runs a generator in a process of its own, so that all of its memory is given back.

transformers, pyarrow and a tokenizer would otherwise stay in the training process, beside the
weights. This file is also the other process's program, so it imports nothing of accumax's.
"""

import contextlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any


def run_apart[Item](generator: Callable[..., Iterator[Item]], *arguments: Any) -> Iterator[Item]:
    """Yields what `generator(*arguments)` yields, and raises what it raises."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                pickle.dump((generator, arguments), process.stdin)
            while not isinstance(item := pickle.load(process.stdout), StopIteration):
                if isinstance(item, Exception):
                    raise item
                yield item
        except (EOFError, pickle.UnpicklingError, BrokenPipeError) as error:
            raise OSError(
                f"The process that reads the data ended with status {process.wait()}. If memory "
                "ran out, free some or split the longest records."
            ) from error
        finally:
            process.kill()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    # Neither JAX nor PyTorch is needed here, and each takes seconds to import. A package that is
    # made from its spec is not executed, and transformers takes None to mean "not installed".
    spec = importlib.util.find_spec("accumax")
    assert spec
    sys.modules["accumax"] = importlib.util.module_from_spec(spec)
    sys.modules["torch"] = None  # type: ignore[assignment]
    # The pipe breaks if the parent is killed, and then nobody waits for the rest.
    with contextlib.suppress(BrokenPipeError, EOFError), open(os.dup(1), "wb") as results:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # A library's print would corrupt the results.
        generator, arguments = pickle.load(sys.stdin.buffer)
        try:
            for item in generator(*arguments):
                pickle.dump(item, results)
                results.flush()
            pickle.dump(StopIteration(), results)
        except (ValueError, OSError, MemoryError) as error:
            pickle.dump(error, results)


if __name__ == "__main__":
    _serve()
