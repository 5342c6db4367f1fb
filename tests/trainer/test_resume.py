"""Nothing is lost: signals, crashes, full disks and changed data."""

import dataclasses
import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from slm_support import TEXT, TINY, metrics, write

from accumax.slm.commands.cli import run as run_command
from accumax.slm.errors import UserError
from accumax.slm.train import board, checkpoints, placement, resuming
from accumax.slm.train.folder import Record, RunFolder
from accumax.slm.train.settings import Settings

OPTIONS = [*map(str, TINY), "--steps", "120", "--checkpoint-every", "20"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "a.txt", TEXT)


def start(*arguments, **options):
    command = [sys.executable, "-m", "accumax", "train", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)


def stop(process, number, ready):
    with process:
        while not ready():
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(number)
        return process.wait(120)


@pytest.mark.exhaustive
def test_an_interrupted_run_equals_an_unbroken_one(text, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    saves = broken / "checkpoints"
    assert start(text, *OPTIONS, "--out", whole).wait(300) == 0

    def past(step):
        path = broken / "metrics.jsonl"
        return lambda: path.exists() and path.read_text().count("\n") > step

    def saving():
        return checkpoints.latest_step(saves) and any(saves.glob("*tmp*"))

    stop(start(text, *OPTIONS, "--out", broken), signal.SIGKILL, (broken / "run.json").exists)
    stop(start("--resume", broken), signal.SIGKILL, saving)
    for number, step in ((signal.SIGINT, 50), (signal.SIGTERM, 70)):
        assert stop(start("--resume", broken), number, past(step)) == 128 + number
        assert checkpoints.latest_step(saves) == len(metrics(broken)) < 120
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7')  # As a kill in the middle of a line leaves it.
    assert start("--resume", broken).wait(300) == 0

    for name in ("step", "loss", "val_loss"):
        assert metrics(broken, name) == metrics(whole, name)
    weights = [(run / "model/model.safetensors").read_bytes() for run in (whole, broken)]
    assert weights[0] == weights[1]
    assert [path.name for path in saves.iterdir()] == ["120"]


# Orbax abandons its other writes when one fails.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.exhaustive
def test_a_failed_write_leaves_the_last_checkpoint(cli, text, monkeypatch):
    save, limits = checkpoints.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def short_of_room(folder, step, tree):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096 if step == 4 else limits[0], limits[1]))
        try:
            save(folder, step, tree)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", short_of_room)
        options = "--steps", 4, "--checkpoint-every", 2, "--out", "run"
        assert "checkpoint is of step 2" in cli("train", text, *TINY, *options, status=1)
    first = metrics("run")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        assert "no room" in cli("train", "--resume", "run", status=1)
    assert "Resuming after step 2" in cli("train", "--resume", "run")
    assert metrics("run")[:4] == first


def test_a_non_finite_loss_stops_the_run(cli, text):
    options = "--learning-rate", 1e9, "--checkpoint-every", 1, "--out", "run"
    assert "non-finite" in cli("train", text, *TINY, *options, status=1)
    assert checkpoints.latest_step(Path("run/checkpoints")) == len(metrics("run")) > 0
    assert not Path("run/model").exists()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A project's folder, with its data and a finished run of 4 steps."""
    project = tmp_path_factory.mktemp("project")
    (project / "data").mkdir()
    text, run = write(project / "data/a.txt", TEXT), project / "runs/finished"
    assert run_command([*map(str, ("train", text, *TINY, "--steps", 4, "--out", run))]) == 0
    (project / "data").rename(project / "moved")
    return project


@pytest.fixture
def run(stored, cli):
    """That run, moved together with its data."""
    shutil.copytree(stored / "moved", "data")
    return shutil.copytree(stored / "runs/finished", Path("runs/run"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


@pytest.mark.exhaustive
def test_a_finished_run_is_left_as_it_is(cli, run):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "is finished" in cli("train", "--resume", run)
    assert f"--from {run}" in cli("train", "--resume", run, "--steps", 8, status=1)
    assert contents(run) == before
    cli("train", "data", "--from", run, "--steps", 1, "--batch-size", 4, "--out", "next")
    assert metrics("next", "initial_val_loss")[0] < metrics(run, "initial_val_loss")[0] - 0.2


@pytest.mark.slow
def test_a_run_is_made_longer_and_keeps_what_it_had(cli, run):
    shutil.copytree(run / "checkpoints/4", run / "checkpoints/best")
    write(run / "checkpoints/notes.txt", "Mine.")
    model, losses = (run / "model/model.safetensors").read_bytes(), metrics(run)
    assert "new total" in cli("train", "--resume", run, "--steps", 3, status=1)
    assert "is finished" in cli("train", "--resume", run, "--steps", 4)
    assert "Resuming after step 4" in cli("train", "--resume", run, "--steps", 8)
    assert metrics(run)[:4] == losses and metrics(run, "step") == list(range(1, 9))
    assert metrics(run, "learning_rate")[4:] == metrics(run, "learning_rate")[:4]
    assert metrics(run, "val_loss")[-1] < metrics(run, "val_loss")[3] - 0.1
    assert (run / "model-4/model.safetensors").read_bytes() == model
    assert (run / "model/model.safetensors").read_bytes() != model
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"8", "best", "notes.txt"}


def resumed(settings, done, **options):
    """The settings with which a run on 80 examples goes on after update `done`."""
    changes = resuming.differing(settings, resuming.check_changes(options))
    after = resuming.changed(RunFolder(Path()), Record(settings), done, changes)
    return after.with_epochs_counted(80, settings)


@pytest.mark.parametrize("length", [{"steps": 10}, {"epochs": 2.0}])
@pytest.mark.parametrize("again", [{"steps": 10}, {"epochs": 2.0}])
def test_a_repeated_command_keeps_the_schedule(length, again):
    def course(settings):
        return settings.start_step, settings.steps, [settings.position(i) for i in range(4, 11)]

    first = Settings.of(**length).with_epochs_counted(80)
    assert course(resumed(first, 6, **again, learning_rate=3e-3)) == course(first)
    longer = resumed(Settings.of(steps=4), 4, **length, learning_rate=0.1)
    assert course(resumed(longer, 6, **again, learning_rate=0.1)) == course(longer)
    assert resumed(longer, 6, steps=11).start_step == 6
    # With no checkpoint left, the added part's schedule would start before the run does.
    assert course(resumed(longer, 0)) == course(first)


def test_a_repeated_budget_keeps_the_step():
    planned = dataclasses.replace(Settings.of(max_memory="1GB"), micro_batch_size=2, remat=True)
    assert resumed(planned, 6, max_memory="1GB") == planned
    assert resumed(planned, 6, max_memory="2GB").micro_batch_size is None


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "ran out of memory"),
        (ValueError("RESOURCE_EXHAUSTED: Failed to allocate"), "ran out of memory"),
        (OSError(errno.EMFILE, os.strerror(errno.EMFILE)), "Too many open files"),
        (RuntimeError("Unheard of"), "look whole, so keep it"),
    ],
)
def test_a_whole_checkpoint_is_never_called_damaged(error, message, stored, monkeypatch):
    def fail(*_):
        raise Exception("Encountered error while reading array") from error  # As Orbax does.

    monkeypatch.setattr(checkpoints, "_read", fail)
    weight = jnp.zeros(1, device=placement.data_sharding(1))
    with pytest.raises(UserError, match=message) as caught:
        checkpoints.restore(stored / "runs/finished/checkpoints", 4, [weight], None)
    assert "remove" not in str(caught.value)


@pytest.mark.exhaustive
def test_changed_data_is_taken_on_request(cli, run):
    shutil.rmtree(run / "model")
    replace("data/a.txt", "e", "a")
    assert "--changed-data" in cli("train", "--resume", run, "--steps", 4, status=1)
    assert "as it is now" in cli("train", "--resume", run, "--steps", 4, "--changed-data")
    assert (run / "model").exists()


def test_tensorboard_has_each_update_once(cli, run):
    """The run had none at first. Then it is resumed with events of updates that were lost."""
    from tensorboardX.proto.event_pb2 import Event

    with board.scalars(run / "tensorboard", [{"step": 9, "loss": 1.0}]):
        pass
    cli("train", "--resume", run, "--steps", 8, "--tensorboard")
    (file,) = (run / "tensorboard").iterdir()
    data, found = file.read_bytes(), {}
    while data:  # A record is its length, a checksum, the event and another checksum.
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        for value in event.summary.value:
            found.setdefault(value.tag, []).append((event.step, value.simple_value))
    validated = metrics(run, "initial_val_loss") + metrics(run, "val_loss")
    np.testing.assert_allclose(found["loss"], list(enumerate(metrics(run), 1)), rtol=1e-6)
    np.testing.assert_allclose(found["val_loss"], list(enumerate(validated)), rtol=1e-6)


def zero_an_array(run):
    array = next((run / "checkpoints/4/0.embed_tokens.value").glob("[0-9]*"))
    write(array, bytes(array.stat().st_size))


def replace(path, old, new):
    write(path, Path(path).read_text().replace(old, new, 1))


DAMAGE = {
    "0.embed_tokens.value is not what was saved": zero_an_array,
    "checkpoints/4 is damaged": lambda run: shutil.rmtree(run / "checkpoints/4/0.norm.value"),
    "metrics.jsonl is damaged: it is missing": lambda run: (run / "metrics.jsonl").unlink(),
    "metrics.jsonl is damaged: line 1": lambda run: os.truncate(run / "metrics.jsonl", 30),
    "metrics.jsonl is damaged: line 2": lambda run: replace(run / "metrics.jsonl", ": 2,", ": 3,"),
    "base is damaged: it is missing": lambda run: shutil.rmtree(run / "base"),
    "base is damaged: config.json": lambda run: replace(run / "base/config.json", "10000", "100"),
    "no readable run.json": lambda run: os.truncate(run / "run.json", 30),
    "format 99": lambda run: replace(run / "run.json", '"format": 3', '"format": 99'),
    "'colour', which is new": lambda run: replace(run / "run.json", '"seed"', '"colour"'),
    "data has changed": lambda run: replace("data/a.txt", "e", "a"),
    "a.txt does not exist": lambda run: shutil.rmtree("data"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_nothing_is_changed(cli, run, message):
    shutil.rmtree(run / "model")  # As if it had been killed just before the end.
    DAMAGE[message](run)
    before = contents(run)
    assert message in cli("train", "--resume", run, status=1)
    assert contents(run) == before


def test_the_remedies_for_damage_work(cli, run):
    wanted = metrics(run)
    shutil.rmtree(run / "model")
    Path("data/a.txt").rename("b.txt")
    os.truncate(run / "metrics.jsonl", 0)
    output = cli("train", "b.txt", "--resume", run)
    assert "no earlier losses" in output and "at step 0" not in output

    for name in ("model", "checkpoints"):
        shutil.rmtree(run / name)
    write(run / "metrics.jsonl", "a line\n" * 200)
    assert "metrics-earlier.jsonl" in cli("train", "--resume", run)
    assert metrics(run) == wanted and (run / "metrics-earlier.jsonl").stat().st_size == 1400


def test_a_run_has_one_process_at_a_time(cli, run):
    assert f"--resume {run}" in cli("train", "--out", run, status=1)
    with RunFolder(run).lock():
        assert "Another process" in cli("train", "--resume", run, status=1)
