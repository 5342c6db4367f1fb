"""A run on several devices and in several processes, which meet on the loopback interface."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from slm_support import CHATS, TEXT, TINY, metrics, write

from accumax.slm.train import checkpoints

# Gloo would listen at the address of the machine's name.
ON_LOOPBACK = """
import functools
from jax._src.lib import _jax
make = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
from accumax.__main__ import main
main()
"""
# No option divides the weights: the trainer does so where they would not fit.
DIVIDED = """
import dataclasses
from accumax.slm.train.settings import Settings
of = Settings.of
Settings.of = lambda **options: dataclasses.replace(of(**options), shard_weights=True)
"""
SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}


@pytest.fixture
def start():
    """Starts `accumax train` in two processes. Whatever is left of them is killed afterwards."""
    started = []

    def start(*arguments, under_slurm=False, first=""):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        command = [sys.executable, "-c", first + ON_LOOPBACK, "train", *map(str, arguments)]
        command += ["--coordinator", f"127.0.0.1:{port}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        for i in "01":
            own = ["--distributed"] if under_slurm else ["--processes", "2", "--process-id", i]
            job = SLURM | {"SLURM_PROCID": i, "SLURM_LOCALID": i} if under_slurm else {}
            started.append(subprocess.Popen(command + own, env=env | job, **pipes))
        return started[-2:]

    yield start
    for process in started:
        with process:
            process.kill()


def signalled(pair, victim, number, step):
    """Sends one process a signal once `step` is logged. Returns each one's status and errors."""
    log, deadline = Path("run/metrics.jsonl"), time.monotonic() + 120
    while not (log.exists() and log.read_text().count("\n") >= step):
        assert all(p.poll() is None for p in pair), [p.communicate() for p in pair]
        assert time.monotonic() < deadline
        time.sleep(0.001)
    pair[victim].send_signal(number)
    errors = [process.communicate(timeout=120)[1] for process in pair]
    return [(process.returncode, error) for process, error in zip(pair, errors, strict=True)]


@pytest.mark.exhaustive
def test_two_processes_lose_nothing_and_equal_one(cli, start, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    options = write("a.txt", TEXT), *TINY, "--steps", 100, "--checkpoint-every", 20
    options += "--learning-rate", 3e-4  # At the default, rounding alone parts two runs in time.
    cli("train", *options, "--out", "alone")

    for victim, step, arguments in ((0, 25, (*options, "--out")), (1, 45, ("--resume",))):
        status, error = signalled(start(*arguments, "run"), victim, signal.SIGKILL, step)[
            1 - victim
        ]
        assert status and len(error.splitlines()) == 1 and "another process" in error, error
        assert checkpoints.latest_step(Path("run/checkpoints")) >= step - 5
    stops = signalled(start("--resume", "run"), 1, signal.SIGTERM, 65)
    assert stops[0] == stops[1] and stops[0][0] == 128 + signal.SIGTERM
    assert f"Saved step {len(metrics('run'))}." in stops[0][1]
    assert "Resuming" in cli("train", "--resume", "run")

    assert metrics("run", "step") == list(range(1, 101))
    assert metrics("run", "weight") == metrics("alone", "weight")
    for name in ("loss", "val_loss"):
        np.testing.assert_allclose(metrics("run", name), metrics("alone", name), rtol=1e-4)


@pytest.mark.exhaustive
def test_a_slurm_job_that_divides_the_weights_equals_one_process(cli, start, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    options = write("a.jsonl", CHATS), *TINY, "--context", 48, "--steps", 6
    cli("train", *options, "--out", "alone")
    pair = start(*options, "--out", "run", under_slurm=True, first=DIVIDED)
    printed = [process.communicate(timeout=180) for process in pair]
    assert [process.returncode for process in pair] == [0, 0], printed
    assert "divided over the devices" in " ".join(printed[0][0].split())
    for name in ("weight", "loss", "val_loss"):
        np.testing.assert_allclose(metrics("run", name), metrics("alone", name), rtol=1e-4)
    ours, theirs = (load_file(f"{run}/model/model.safetensors") for run in ("run", "alone"))
    for name, weight in theirs.items():
        assert np.linalg.norm(ours[name] - weight) < 1e-3 * np.linalg.norm(weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--processes 2", "go together"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "below 2"),
    ],
)
def test_a_mistake_in_joining_gets_one_line(cli, arguments, message):
    assert message in cli("train", *arguments.split(), status=1)
