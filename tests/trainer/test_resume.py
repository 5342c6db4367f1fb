"""Nothing is lost: signals, crashes, full disks and changed data."""

import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from slm_support import TEXT, TINY, metrics, write

from accumax.slm.train import checkpoints
from accumax.slm.train.folder import RunFolder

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
        options = "--steps", 6, "--checkpoint-every", 2, "--out", "run"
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


def test_what_resume_refuses(cli):
    cli("train", write("a.txt", TEXT), *TINY, "--steps", 2, "--out", "run")
    assert "--resume run" in cli("train", "--out", "run", status=1)
    with RunFolder(Path("run")).lock():
        assert "Another process" in cli("train", "--resume", "run", status=1)
    write("a.txt", TEXT.replace("e", "a", 1))
    assert "data has changed" in cli("train", "--resume", "run", status=1)
    write("a.txt", TEXT)
    shutil.rmtree(next(path for path in Path("run/checkpoints/2").iterdir() if path.is_dir()))
    assert "damaged" in cli("train", "--resume", "run", status=1)
    write("run/run.json", Path("run/run.json").read_text().replace('"format": 1', '"format": 99'))
    assert "format 99" in cli("train", "--resume", "run", status=1)
    assert metrics("run", "step") == [1, 2]
