"""The training loop: starting a run, resuming it, and stopping it without loss."""

import contextlib
import dataclasses
import math
import shutil
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from rich import progress
from rich.console import Console

import accumax
from accumax._trees import all_finite
from accumax.slm import sampling, weights
from accumax.slm.description import Description
from accumax.slm.errors import Stopped, UserError
from accumax.slm.train import checkpoints, machine, methods, plots
from accumax.slm.train.folder import RunFolder, claim
from accumax.slm.train.job import Job, describe
from accumax.slm.train.settings import Settings

_NOISE = ("micro_grad_norm", "micro_weight", "grad_norm", "weight")


@dataclasses.dataclass(frozen=True)
class Result:
    folder: Path
    history: plots.History  # The lines of metrics.jsonl.
    state_bytes: int
    step_bytes: int

    @property
    def tokens_per_second(self) -> float:
        return statistics.median(m["tokens_per_second"] for m in self.history)

    @property
    def noise_scale(self) -> float | None:
        """In counted tokens, over the second half of the run."""
        late = self.history[len(self.history) // 2 :]
        late = [m for m in late if m.get("micro_weight", math.inf) < m["weight"]]
        if len(late) < 5:
            return None
        return float(accumax.noise_scale(*(np.array([m[name] for m in late]) for name in _NOISE)))


def train(settings: Settings, out: Path | None, console: Console) -> Result:
    """Starts a run in `out`, or else in a new folder under `runs/`."""
    files = tuple(str(Path(name).absolute()) for name in settings.files)
    local = settings.source and Path(settings.source).is_dir()
    source = str(Path(str(settings.source)).absolute()) if local else settings.source
    settings = dataclasses.replace(settings, files=files, source=source)
    existed = out is not None and out.exists()
    folder = RunFolder(claim(out, settings.method))
    with folder.lock():
        try:
            folder.write_settings(settings, None)
            return _run(folder, settings, None, console)
        except (UserError, OSError):
            if not (folder.path / "metrics.jsonl").exists():  # Let the mended command use it.
                shutil.rmtree(folder.path / "base", ignore_errors=True)
                for name in ("run.json", "run.partial", ".lock"):
                    (folder.path / name).unlink(missing_ok=True)
                if not existed:
                    folder.path.rmdir()
            raise


def resume(path: Path, console: Console) -> Result:
    folder = RunFolder(path)
    folder.read_settings()  # Before the lock leaves its file in what may be no run.
    with folder.lock():
        return _run(folder, *folder.read_settings(), console)


def _run(
    folder: RunFolder, settings: Settings, fingerprint: str | None, console: Console
) -> Result:
    base = folder.path / "base"
    description = Description.read(base) if fingerprint else describe(settings)
    with Job.prepare(settings, description, folder.path, console) as job:
        if fingerprint not in (None, job.corpus.fingerprint):
            raise UserError(
                f"The data has changed since {folder.path} started: "
                f"{', '.join(settings.files) or 'the text of this Python'}. "
                "Restore it, or start a new run."
            )
        if fingerprint is None:
            description.write(base)
            folder.write_settings(job.settings, job.corpus.fingerprint)
        console.print(f"{job.summary()}\nFolder   {folder.path}")
        try:
            params, history = _train(job, folder, console)
            if not (folder.path / "model").exists():
                weights.save_model(
                    nnx.merge(job.engine.graph, params), description, folder.path / "model"
                )
            plots.plot_curves({settings.method: history}, folder.path / "curves.png")
        except OSError as error:
            raise UserError(
                f"Writing to {folder.path} failed: {error.strerror or error}. "
                f"{_last_good(folder)} Free some space, then: accumax train --resume {folder.path}"
            ) from error
        result = Result(folder.path, history, job.engine.state_bytes, job.engine.step_bytes)
        if not console.quiet:
            _report(job, params, result, console)
        return result


def _train(job: Job, folder: RunFolder, console: Console) -> tuple[Any, plots.History]:
    engine, settings = job.engine, job.settings
    machine.release_memory()
    done = checkpoints.latest_step(folder.checkpoints)
    if done:
        console.print(f"Resuming after step {done}.")
        params, state = checkpoints.restore(folder.checkpoints, done, engine.shapes)
    else:
        params, state = engine.start(job.first_model())
    machine.release_memory()
    history = folder.rewind(done)
    first = {} if done else {"initial_val_loss": job.validate(params)}
    rate, validate_every = jax.jit(methods.schedule(settings)), math.ceil(settings.steps / 10)

    with _stop_requests() as requests, _progress_bar(console) as bar:
        task = bar.add_task("", total=settings.steps, completed=done)
        batch = job.batch(done)
        for step in range(done + 1, settings.steps + 1):
            started, tokens = time.perf_counter(), int(batch.counted.sum())
            params, state, metrics = engine.compiled(params, state, batch)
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
            finite = all(map(math.isfinite, line.values()))
            if not finite or (saving and not jax.jit(all_finite)((params, state))):
                raise UserError(
                    f"The loss or the weights became non-finite at step {step}. "
                    f"{_last_good(folder)} Start again with a lower --learning-rate."
                )

            folder.log(line)
            history.append(line)
            status = f"loss {line['loss']:.3f}, {speed:,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if "val_loss" in line:
                console.print(f"Step {step}: {status}, validation loss {line['val_loss']:.4f}")
            if saving:
                folder.sync()
                checkpoints.save(folder.checkpoints, step, (params, state))
                machine.release_memory()
            if stopping and not last:
                plots.plot_curves({settings.method: history}, folder.path / "curves.png")
                message = f"Saved step {step}. Continue with: accumax train --resume {folder.path}"
                raise Stopped(message, requests[0])
    return params, history


def _last_good(folder: RunFolder) -> str:
    step = checkpoints.latest_step(folder.checkpoints)
    return f"The last good checkpoint is of step {step}." if step else "There is no checkpoint yet."


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM, so that the step in flight can be finished and saved."""
    requests: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, _: requests.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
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


def _report(job: Job, params: Any, result: Result, console: Console) -> None:
    losses = plots.validation_points(result.history)[1]
    console.print(
        f"Validation loss {losses[0]:.4f} at step 0, {losses[-1]:.4f} now; "
        f"{result.tokens_per_second:,.0f} tokens/s. The model is in {result.folder / 'model'}."
    )
    if (noise := result.noise_scale) is not None:
        micro = statistics.mean(m["micro_weight"] for m in result.history if "micro_weight" in m)
        found = (
            f"{noise:,.0f} tokens, so K up to about {max(noise / micro, 1):,.0f} is worth having"
        )
        hidden = "too large to measure at this batch, so a larger one is worth having"
        console.print(f"Gradient noise scale: {found if math.isfinite(noise) else hidden}.")

    chat = job.corpus.conversations > 0 and job.settings.context >= 64
    opening = job.corpus.batch(job.split.held_out, 1).inputs[0, : min(8, job.settings.context // 4)]
    prompt = "Who are you?" if chat else job.tokenizer.decode(opening)
    llama, count = nnx.merge(job.engine.graph, params), 60 if job.settings.source else 300
    text = sampling.complete(llama, job.tokenizer, prompt, chat=chat, max_tokens=count)
    console.print(f"\nSample:\n{prompt}{chr(10) * chat}{text}")
