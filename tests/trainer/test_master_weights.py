"""Runs whose weights are held in bfloat16, with the other bits in the optimizer's state."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from rich.console import Console
from safetensors.numpy import load_file
from slm_support import TEXT, metrics, saved_model, write

from accumax.slm.errors import UserError
from accumax.slm.train import plots, trainer
from accumax.slm.train.settings import Settings

QUIET = Console(quiet=True)


@pytest.fixture(autouse=True)
def _one_device(cli, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(plots, "plot_curves", lambda *_: None)
    saved_model(Path("base"))
    write("a.txt", TEXT[:2000])


def train(out, **options):
    options = {"steps": 4, "batch_size": 2, "micro_batch_size": 1, "context": 16} | options
    trainer.train(Settings.of(files=("a.txt",), source="base", **options), Path(out), QUIET)
    return flat(f"{out}/model")


def flat(model):
    tensors = load_file(f"{model}/model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def distance(found, wanted, start):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted - start)


@pytest.mark.slow
def test_the_export_holds_every_bit_of_the_master_weights():
    np.testing.assert_array_equal(train("run", precision="bfloat16", learning_rate=0), flat("base"))
    embeddings = Path("run/checkpoints/4/0.embed_tokens.value/.zarray")
    assert json.loads(embeddings.read_text())["dtype"] == "bfloat16"


@pytest.mark.exhaustive
def test_a_bfloat16_run_of_format_2_goes_on_with_its_weights_and_moments():
    """That format stored what a float32 run stores. The updates are far below bfloat16's bits."""
    start = train("wide", precision="float32", learning_rate=1e-5)
    record = Path(shutil.copytree("wide", "narrow"), "run.json")
    text = record.read_text().replace('"format": 3', '"format": 2')
    write(record, text.replace('"float32"', '"bfloat16"'))
    for run in ("wide", "narrow"):
        trainer.resume(Path(run), QUIET, steps=6)
    assert 0 < distance(flat("narrow/model"), flat("wide/model"), start) < 0.05


@pytest.mark.exhaustive
def test_compact_adamw_follows_adamw_and_its_checkpoint_holds_every_bit():
    options = {"precision": "float32", "learning_rate": 1e-3}
    wanted, found = (train(name, method=name, **options) for name in ("adamw", "compact-adamw"))
    assert distance(found, wanted, flat("base")) < 0.1
    losses = metrics("compact-adamw")
    shutil.rmtree("compact-adamw/model")
    trainer.resume(Path("compact-adamw"), QUIET)
    np.testing.assert_array_equal(flat("compact-adamw/model"), found)
    np.testing.assert_allclose(losses, metrics("adamw"), rtol=2e-3)


def test_a_budget_that_nothing_fits_names_compact_adamw(monkeypatch):
    step = {16: type("Step", (), {"memory_analysis": lambda _: "known"})()}
    monkeypatch.setattr(trainer.Engine, "compiled", step)
    monkeypatch.setattr(trainer.Engine, "step_bytes", 10**9)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    with pytest.raises(UserError, match="or --method compact-adamw needs less"):
        train("run", micro_batch_size=None, max_memory="1MB")
