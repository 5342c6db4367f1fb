"""A run from end to end: starting or resuming it, and writing what it has learnt."""

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any

import jax
from rich.console import Console

from accumax.slm import adapters, lora, processes, storage, weights
from accumax.slm.errors import UserError
from accumax.slm.model import Llama
from accumax.slm.train import checkpoints, loop, machine, plots, resuming
from accumax.slm.train.engine import Engine
from accumax.slm.train.folder import Record, RunFolder, claim, digests
from accumax.slm.train.job import Job, describe
from accumax.slm.train.report import Result, report
from accumax.slm.train.settings import Settings


def train(settings: Settings, out: Path | None, console: Console) -> Result:
    """Starts a run in `out`, or else in a new folder under `runs/`."""
    record = Record(settings.with_absolute_paths())
    if not processes.leads():
        folder = _shared(RunFolder(Path(processes.of_the_leader(""))))
        return _run(folder, record, record.settings, console)
    with claim(out, settings.method) as path, (folder := RunFolder(path)).lock():
        try:
            folder.write_record(record)
            processes.of_the_leader(str(path.absolute()))
            return _run(folder, record, record.settings, console)
        except BaseException:
            if not folder.metrics.exists():  # Let the mended command use the folder.
                folder.discard()
            raise


def _shared(folder: RunFolder) -> RunFolder:
    if not folder.path.is_dir():
        raise UserError(
            f"Process {jax.process_index()} cannot see {folder.path}. Each process writes its part "
            "of a checkpoint, so choose an --out on a file system that all of them share."
        )
    return folder


def resume(
    path: Path, console: Console, changed_data: bool = False, **options: Any
) -> Result | None:
    """Goes on with a run, or makes it longer. Returns `None` if there is nothing left to do."""
    folder, changes = RunFolder(path), resuming.check_changes(options)
    folder.read_record()  # Before the lock leaves its file in what may be no run.
    with folder.lock() if processes.leads() else contextlib.nullcontext():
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
            arrays = _start(job, folder, done, history, console)
            arrays = loop.run_updates(job, folder, done, arrays, history, console)
            llama = processes.with_the_leader(job.model(storage.whole_weights(*arrays)))
            del arrays
            loop.plot(job, folder, history)
            if processes.leads():
                _export(job, llama, folder)
        except OSError as error:
            is_full = re.search("space|room|quota|too large", str(error))
            remedy = "Free some space" if is_full else "Put that right"
            raise UserError(
                f"Writing to {folder.path} failed: {error.strerror or error}. "
                f"{loop.last_good(folder)} {remedy}, then: "
                f"accumax train --resume {folder.path}"
            ) from error
        result = Result(folder.path, history, job.engine.state_bytes, job.engine.step_bytes)
        if not console.quiet:
            machine.release_memory()
            report(job, llama, result, console)
        processes.meet("exported")  # On its way out, a process waits only minutes for the others.
        return result


def _export(job: Job, llama: Llama, folder: RunFolder) -> None:
    description = job.description.stopping_at(job.corpus.stops)
    if job.settings.lora:  # First, since model/ is what marks the run as finished.
        adapters.save(llama, str(job.settings.source), description, folder.adapter)
    weights.save_model(llama, description, folder.model)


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

    processes.meet("loaded")  # All have read the folder before the leader changes it.
    if not processes.leads():
        return arrays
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
