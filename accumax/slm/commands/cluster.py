"""Joining the other processes of a run, and ending when one of them fails."""

import os
import re
import subprocess
import sys
import traceback
from typing import Any, NoReturn

import jax

from accumax.slm.commands import relay
from accumax.slm.errors import UserError, causes

# How long a process may be silent before the others take it for lost.
_SILENT_SECONDS = 30
_LOST = (
    "error: another process of this run has ended or cannot be reached. Put right whatever it "
    "reported, and start all of them again, with --resume if the run had begun."
)
_relays: list[subprocess.Popen[bytes]] = []


def join(coordinator: str | None, count: int | None, index: int | None, detect: bool) -> None:
    """Waits for the other processes, if the options ask for any. It must precede all use of JAX."""
    given = [value is not None for value in (coordinator, count, index)]
    if not (detect or any(given)):
        return
    if not (detect or all(given)):
        raise UserError(
            "--coordinator, --processes and --process-id go together. Give all three, or let "
            "--distributed find the others."
        )
    if coordinator is not None and not re.fullmatch(r".+:\d{1,5}", coordinator):
        raise UserError(f"--coordinator must be HOST:PORT, as in node0:7000, not {coordinator!r}.")
    if count is not None and index is not None and index >= count:
        raise UserError(f"--process-id counts from 0, so it must be below {count}, not {index}.")
    options: dict[str, Any] = {} if detect else {"cluster_detection_method": "deactivate"}
    if re.match(r"(localhost|127\.[\d.]+|\[::1\]):", coordinator or ""):
        options["coordinator_bind_address"] = coordinator  # JAX would listen on every interface.
    # JAX would take SIGTERM for itself, and the run could then not stop on it.
    jax.config.update("jax_enable_preemption_service", False)
    _start_relay()
    try:
        jax.distributed.initialize(
            coordinator, count, index, heartbeat_timeout_seconds=_SILENT_SECONDS, **options
        )
    except ValueError as error:
        raise UserError(
            "--distributed found no Slurm job, TPU pod or other cluster that JAX knows. Give "
            "--coordinator, --processes and --process-id."
        ) from error
    if jax.default_backend() == "cpu":
        # Its collectives wait forever unless all processes run the very same executable. That holds
        # the lines that called it, and the leader has other lines, and is alone in writing a cache.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        jax.config.update("jax_enable_compilation_cache", False)


def _start_relay() -> None:
    """Python's own messages still go straight to standard error."""
    process = subprocess.Popen([sys.executable, "-I", relay.__file__, _LOST], stdin=subprocess.PIPE)
    assert process.stdin
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    with process.stdin:
        os.dup2(process.stdin.fileno(), 2)
    _relays.append(process)


def has_joined() -> bool:
    return jax.distributed.is_initialized()


def leave(error: BaseException, message: str | None) -> NoReturn:
    """Ends at once. On an orderly exit JAX would wait for the others, while they wait for us."""
    if relay.LOST.search(reasons := causes(error)):
        os.write(2, reasons.replace("\n", " ").encode(errors="replace") + b"\n")
    elif message:
        print(message, file=sys.stderr)
    else:
        traceback.print_exception(error)
    sys.stdout.flush()
    os._exit(1)
