"""The training loop: starting a run, resuming it, and stopping it without loss."""

import contextlib
import dataclasses
import math
import re
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from rich import progress
from rich.console import Console

from accumax.slm import adapters, lora, storage, weights
from accumax.slm.errors import Stopped, UserError
from accumax.slm.train import board, checkpoints, machine, methods, plots, resuming
from accumax.slm.train.engine import Engine
from accumax.slm.train.folder import Record, RunFolder, claim, digests
from accumax.slm.train.job import Job, describe
from accumax.slm.train.report import Result, report
from accumax.slm.train.settings import Settings


def train(settings: Settings, out: Path | None, console: Console) -> Result:
    """Starts a run in `out`, or else in a new folder under `runs/`."""
    record = Record(settings.with_absolute_paths())
    with claim(out, settings.method) as path, (folder := RunFolder(path)).lock():
        try:
            folder.write_record(record)
            return _run(folder, record, record.settings, console)
        except BaseException:
            if not folder.metrics.exists():  # Let the mended command use the folder.
                folder.discard()
            raise


def resume(
    path: Path, console: Console, changed_data: bool = False, **options: Any
) -> Result | None:
    """Goes on with a run, or makes it longer. Returns `None` if there is nothing left to do."""
    folder, changes = RunFolder(path), resuming.check_changes(options)
    folder.read_record()  # Before the lock leaves its file in what may be no run.
    with folder.lock():
        record, done = folder.read_record(), checkpoints.latest_step(folder.checkpoints)
        changes = resuming.differing(record.settings, changes)
        if folder.model.exists():
            anew = f"accumax train FILES --from {path}"
            if not changes.keys() & resuming.LENGTHS:
                longer = f"--resume {path} with a larger --steps or --epochs" if done else anew
                console.print(f"{path} is finished. To train it further: {longer}")
                return None
            if done != record.settings.steps:
                raise UserError(
                    f"The last checkpoint of {path} is gone, and the optimizer's state with it. "
                    f"Go on from its model in a new run: {anew}"
                )
        settings = resuming.changed(folder, record, done, changes)
        return _run(folder, record, settings, console, changed_data)


def _run(
    folder: RunFolder,
    record: Record,
    settings: Settings,
    console: Console,
    changed_data: bool = False,
) -> Result:
    done = checkpoints.latest_step(folder.checkpoints)
    history = folder.history(done)
    if settings.tensorboard:
        import tensorboardX  # noqa: F401  Now, so that a budget counts its memory.
    description = folder.read_base(record) if record.tokens else describe(settings)
    with Job.prepare(settings, description, folder.path, console, record.settings) as job:
        note = resuming.check_data(folder, record, job, changed_data) if record.tokens else None
        console.print("\n".join(filter(None, [job.summary(), f"Folder   {folder.path}", note])))
        try:
            params = _train(job, folder, done, history, console)
            plots.plot_curves({settings.method: history}, folder.path / "curves.png")
            description = description.stopping_at(job.corpus.stops)
            if settings.lora:  # First, since model/ is what marks the run as finished.
                adapters.save(job.model(params), str(settings.source), description, folder.adapter)
            weights.save_model(job.model(params), description, folder.model)
        except OSError as error:
            is_full = re.search("space|room|quota|too large", str(error))
            raise UserError(
                f"Writing to {folder.path} failed: {error.strerror or error}. "
                f"{_last_good(folder)} {'Free some space' if is_full else 'Put that right'}, then: "
                f"accumax train --resume {folder.path}"
            ) from error
        result = Result(folder.path, history, job.engine.state_bytes, job.engine.step_bytes)
        if not console.quiet:
            machine.release_memory()
            report(job, params, result, console)
        return result


def _start(
    job: Job, folder: RunFolder, done: int, history: plots.History, console: Console
) -> tuple[Any, Any]:
    """Loads the arrays. Only when all has been found whole does it change the folder."""
    machine.release_memory()
    before, frozen = folder.read_record(), lora.digest(job.frozen)
    if done and frozen != before.frozen:
        raise UserError(
            f"The weights of {job.settings.source} have changed since {folder.path} started, and "
            "its adapters fit only those. Restore them, or start a new run."
        )
    if done:
        arrays = _restore(job.engine, folder, done)
        lost = "" if history else f" {folder.metrics} has no earlier losses."
        console.print(f"Resuming after step {done}.{lost}")
    else:
        arrays = job.engine.start(job.first_params())
    machine.release_memory()

    if not before.tokens:
        job.description.write(folder.path / "base")
    for result in filter(Path.exists, (folder.model, folder.adapter)):
        kept = result.rename(folder.unused(f"{result.name}-{done}"))
        console.print(f"The {result.name} of step {done} is kept in {kept}.")
    if copy := folder.rewind(len(history), before.settings.checkpoint_every):
        console.print(
            f"A checkpoint is gone, so updates are run again. Their losses are in {copy}."
        )
    data = job.corpus.token_digest, job.content_digests
    folder.write_record(Record(job.settings, *data, digests(job.description), frozen))
    return arrays


def _restore(engine: Engine, folder: RunFolder, step: int) -> tuple[Any, Any]:
    settings, place = engine.settings, (folder.checkpoints, step)
    if not (settings.has_master_weights and checkpoints.has_float32_weights(*place)):
        return checkpoints.restore(*place, engine.shapes, engine.tx)
    earlier = Engine(engine.workload, dataclasses.replace(settings, precision="float32"))
    return engine.start(*checkpoints.restore(*place, earlier.shapes, earlier.tx))


def _train(job: Job, folder: RunFolder, done: int, history: plots.History, console: Console) -> Any:
    """Runs the updates after `done`, adds their lines to `history`, and returns the weights."""
    engine, settings = job.engine, job.settings
    rate, validate_every = jax.jit(methods.schedule(settings)), math.ceil(settings.steps / 10)
    params, state = _start(job, folder, done, history, console)
    first = {} if done else {"initial_val_loss": job.validate(params)}

    scalars = board.scalars(folder.tensorboard if settings.tensorboard else None, history)
    with _stop_requests() as requests, _progress_bar(console) as bar, scalars as show:
        task = bar.add_task("", total=settings.steps, completed=done)
        batch = job.batch(done)
        for step in range(done + 1, settings.steps + 1):
            started, tokens = time.perf_counter(), int(batch.counted.sum())
            params, state, metrics = engine.update(params, state, batch, job.frozen)
            batch = job.batch(step)  # While the step runs.
            line: dict[str, Any] = {"step": step} | {k: float(x) for k, x in metrics.items()}
            speed = tokens / (time.perf_counter() - started)
            line |= {"weight": tokens, "learning_rate": float(rate(step - 1))}
            line |= {"tokens_per_second": speed} | (first if step == 1 else {})
            last = step == settings.steps
            if last or step % validate_every == 0:
                line["val_loss"] = job.validate(params)
            stopping = bool(requests)
            saving = last or stopping or step % settings.checkpoint_every == 0
            if not all(map(math.isfinite, line.values())):
                raise _diverged(folder, step)

            folder.log(line)
            history.append(line)
            show(line)
            if saving:  # Before printing, which fails once the terminal is closed.
                _save(folder, step, (params, state))
            status = f"loss {line['loss']:.3f}, {speed:,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if "val_loss" in line:
                console.print(f"Step {step}: {status}, validation loss {line['val_loss']:.4f}")
            if stopping and not last:
                plots.plot_curves({settings.method: history}, folder.path / "curves.png")
                message = f"Saved step {step}. Continue with: accumax train --resume {folder.path}"
                raise Stopped(message, requests[0])
    return storage.whole_weights(params, state)


def _save(folder: RunFolder, step: int, arrays: Any) -> None:
    folder.sync()
    try:
        checkpoints.save(folder.checkpoints, step, arrays)
    except checkpoints.NotFinite:
        raise _diverged(folder, step) from None
    machine.release_memory()


def _diverged(folder: RunFolder, step: int) -> UserError:
    return UserError(
        f"The loss or the weights became non-finite at step {step}. "
        f"{_last_good(folder)} Start again with a lower --learning-rate."
    )


def _last_good(folder: RunFolder) -> str:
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
