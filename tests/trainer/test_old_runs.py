"""Run folders that users have stored must keep their meaning.

format_1.tar.xz holds tiny runs that accumax 0.1.0 stopped after step 4 of 6, and their data. Its
unbroken.json has the losses that 0.1.0 itself went on to. The runs' paths start with /project, so
each is also a run that was moved together with its data. format_2.tar.xz is the same for 0.2.0.
"""

import dataclasses
import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from rich.console import Console
from slm_support import metrics, write

from accumax.slm.train import plots, trainer
from accumax.slm.train.settings import Settings


@pytest.fixture
def unbroken(cli, monkeypatch, request):
    """Unpacks the runs into the working directory."""
    monkeypatch.setattr(plots, "plot_curves", lambda *_: None)
    name = f"format_{getattr(request, 'param', 1)}.tar.xz"
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(filter="data")
    return json.loads(Path("unbroken.json").read_text())


@pytest.mark.parametrize(
    "name",
    ["gated-adamw", "chat", "table", "adamw", "gated-sgd", "gated-muon", "mean-of-squares", "lazy"],
)
@pytest.mark.exhaustive
def test_a_stopped_run_of_format_1_goes_on_as_it_would_have(name, unbroken, monkeypatch):
    if name == "mean-of-squares":  # An estimator depends on the split, and it ran on one device.
        monkeypatch.setattr(jax, "device_count", lambda: 1)
    run = Path("runs", name)
    trainer.resume(run, Console(quiet=True))
    for metric, wanted in unbroken[name].items():
        np.testing.assert_allclose(metrics(run, metric), wanted, rtol=5e-5)
    assert json.loads((run / "run.json").read_text())["format"] == 3


@pytest.mark.parametrize("unbroken", [2], indirect=True)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("longer", {"steps": 6}),  # It had finished at step 2, and was made longer.
        # Its template leaves out its answers' reasoning, which a new run would refuse.
        pytest.param("chat", {"epochs": 1}, marks=pytest.mark.exhaustive),
        pytest.param("lora", {}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_stopped_run_of_format_2_goes_on_as_it_would_have(name, options, unbroken):
    run = Path("runs", name)
    assert metrics(run, "step") == [1, 2, 3, 4]
    trainer.resume(run, Console(quiet=True), **options)
    for metric, wanted in unbroken[name].items():
        np.testing.assert_allclose(metrics(run, metric), wanted, rtol=5e-5)


@pytest.mark.exhaustive
def test_data_that_now_tokenizes_differently_gets_one_line(cli, unbroken):
    """Format 1 learnt the answers of weight 0 too."""
    output = cli("train", "--resume", "runs/weighted")
    assert output.count("tokenizes differently") == 1
    assert metrics("runs/weighted", "step") == list(range(1, 7))
    assert metrics("runs/weighted")[:4] == unbroken["weighted"]["loss"][:4]


def test_damage_to_a_run_of_format_1_is_named(cli, unbroken):
    array = Path("runs/gated-adamw/checkpoints/4/0.embed_tokens.value/0.0")
    write(array, bytes(array.stat().st_size))
    assert "0.embed_tokens.value is not" in cli("train", "--resume", "runs/gated-adamw", status=1)
    assert json.loads(Path("runs/gated-adamw/run.json").read_text())["format"] == 1
    write("text.txt", Path("text.txt").read_text().replace("e", "a", 1))
    assert "data has changed" in cli("train", "--resume", "runs/gated-adamw", status=1)


def test_the_settings_of_format_2_keep_their_names():
    stored = """steps batch_size context checkpoint_every clip files source method micro_batch_size
    max_memory remat precision learning_rate weight_decay seed width layers epochs validation
    columns examples start_step start_example unseen plain"""
    assert set(stored.split()) <= dataclasses.asdict(Settings.of()).keys()
