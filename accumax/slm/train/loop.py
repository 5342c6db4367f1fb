"""The training loop: updates, their metrics, checkpoints, and stopping without loss."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from rich import progress
from rich.console import Console

from accumax.slm import processes
from accumax.slm.errors import Stopped, UserError
from accumax.slm.train import board, checkpoints, machine, methods, plots
from accumax.slm.train.folder import RunFolder
from accumax.slm.train.job import Job


class _Sent(NamedTuple):
    """An update that the devices may still be at."""

    step: int
    metrics: dict[str, jax.Array]
    signal: Callable[[], int]  # That some process had received by then, or 0.


def run_updates(
    job: Job, folder: RunFolder, done: int, arrays: Any, history: plots.History, console: Console
) -> tuple[Any, Any]:
    """Runs the updates after `done`, and adds their lines to `history`.

    `arrays` are the parameters and the optimizer's state, and so is the result.
    """
    engine, settings = job.engine, job.settings
    rate, validate_every = jax.jit(methods.schedule(settings)), math.ceil(settings.steps / 10)
    first = {} if done else {"initial_val_loss": job.validate(arrays[0])}
    started = time.perf_counter()

    def record(sent: _Sent, validates: bool = False) -> None:
        nonlocal started
        line: dict[str, Any] = {"step": sent.step} | {k: float(x) for k, x in sent.metrics.items()}
        tokens, now = engine.tokens(line["weight"]), time.perf_counter()
        with jax.default_device(machine.host()):  # Not behind the update that is running.
            line |= {"weight": tokens, "learning_rate": float(rate(sent.step - 1))}
        line |= {"tokens_per_second": tokens / (now - started)} | (first if sent.step == 1 else {})
        started = now
        if validates:
            line["val_loss"] = job.validate(arrays[0])
        if not all(map(math.isfinite, line.values())):
            raise _diverged(folder, sent.step)
        if processes.leads():
            folder.log(line)
        history.append(line)
        show(line)
        bar.update(task, completed=sent.step, description=_status(line))

    has_board = settings.tensorboard and processes.leads()
    scalars = board.scalars(folder.tensorboard if has_board else None, history)
    with _stop_requests() as requests, _progress_bar(console) as bar, scalars as show:
        task = bar.add_task("", total=settings.steps, completed=done)
        batch, unread, stop = job.batch(done), None, 0
        for step in range(done + 1, settings.steps + 1):
            started = started if unread else time.perf_counter()
            *arrays, metrics = engine.update(arrays[0], arrays[1], batch, job.frozen)
            asked = processes.highest_later(lambda: requests[0] if requests else 0, engine.sharding)
            batch = job.batch(step)  # While the step runs.
            if unread:
                record(unread)
                stop, unread = unread.signal(), None
            last = step == settings.steps
            validates = last or step % validate_every == 0
            saves = last or step % settings.checkpoint_every == 0
            # An accelerator gets its next update first, so that it never waits for the host. A CPU
            # would gain nothing, and hold the scratch memory of both.
            if machine.is_accelerated() and not (stop or validates or saves):
                unread = _Sent(step, metrics, asked)
                continue
            record(_Sent(step, metrics, asked), validates)
            stop = stop or asked()
            if saves or stop:  # Before printing, which fails once the terminal is closed.
                _save(folder, step, arrays)
            if validates:
                line = history[-1]
                console.print(
                    f"Step {step}: {_status(line)}, validation loss {line['val_loss']:.4f}"
                )
            if stop and not last:
                plot(job, folder, history)
                message = f"Saved step {step}. Continue with: accumax train --resume {folder.path}"
                raise Stopped(message, stop)
    return arrays[0], arrays[1]


def _status(line: dict[str, Any]) -> str:
    return f"loss {line['loss']:.3f}, {line['tokens_per_second']:,.0f} tokens/s"


def plot(job: Job, folder: RunFolder, history: plots.History) -> None:
    if processes.leads():
        plots.plot_curves({job.settings.method: history}, folder.path / "curves.png")


def _save(folder: RunFolder, step: int, arrays: Any) -> None:
    if processes.leads():
        folder.sync()
    try:
        checkpoints.save(folder.checkpoints, step, arrays)
    except checkpoints.NotFinite:
        raise _diverged(folder, step) from None
    machine.release_memory()


def _diverged(folder: RunFolder, step: int) -> UserError:
    return UserError(
        f"The loss or the weights became non-finite at step {step}. "
        f"{last_good(folder)} Start again with a lower --learning-rate."
    )


def last_good(folder: RunFolder) -> str:
    step = checkpoints.latest_step(folder.checkpoints)
    return f"The last good checkpoint is of step {step}." if step else "There is no checkpoint yet."


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects Ctrl-C, SIGTERM and a closed terminal, so that the step in flight can be saved."""
    requests: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup's.
        numbers.append(signal.SIGHUP)
    previous = {
        number: signal.signal(number, lambda number, _: requests.append(number))
        for number in numbers
        if is_main
    }
    try:
        yield requests
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _progress_bar(console: Console) -> progress.Progress:
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description},"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=console,
        refresh_per_second=2,
        speed_estimate_period=600,
        disable=console.is_jupyter or console.quiet,
    )
