"""What the trainer does on several devices and on an accelerator, here on the tests' four CPUs."""

import dataclasses
import signal

import jax
import numpy as np
import pytest
from slm_support import CHATS, TINY, metrics, write

from accumax.slm.train import machine, plots
from accumax.slm.train.engine import Engine, Workload
from accumax.slm.train.folder import RunFolder
from accumax.slm.train.job import describe
from accumax.slm.train.placement import bytes_on_a_device
from accumax.slm.train.planning import plan
from accumax.slm.train.settings import Settings


def test_the_state_is_divided_and_the_weights_only_if_they_must_be(monkeypatch):
    """Here a step takes what its arrays take."""
    monkeypatch.setattr(Engine, "step_bytes", property(lambda e: bytes_on_a_device(e.shapes)))
    settings = Settings.of(precision="float32")
    description = describe(settings)

    def bytes_per_parameter(available):
        monkeypatch.setattr(machine, "device_bytes", lambda _: available)
        engine = plan(description, Workload(description.config), settings)
        return round(engine.step_bytes / engine.parameters, 1)

    assert [bytes_per_parameter(size) for size in (10**7, 4 * 10**6)] == [4 + 8 / 4, 12 / 4]


@pytest.mark.exhaustive
def test_an_accelerators_run_with_divided_weights_equals_a_plain_one(cli, monkeypatch):
    """It is stopped while the next update is under way, and goes on with one device."""
    monkeypatch.setattr(plots, "plot_curves", lambda *_: None)
    options = write("a.jsonl", CHATS), *TINY, "--context", 48, "--steps", 40
    with monkeypatch.context() as patch:
        events, of, update, log = [], Settings.of, Engine.update, RunFolder.log

        def sending(engine, params, state, batch, frozen):
            events.append("sent")
            assert len(batch.inputs) == 4 and not params["embed_tokens"][...].is_fully_replicated
            return update(engine, params, state, batch, frozen)

        def logging(folder, line):
            events.append(line["step"])
            log(folder, line)
            if line["step"] == 5:
                signal.raise_signal(signal.SIGINT)

        patch.setattr(machine, "is_accelerated", lambda: True)
        patch.setattr(Settings, "of", lambda **o: dataclasses.replace(of(**o), shard_weights=True))
        patch.setattr(Engine, "update", sending)
        patch.setattr(RunFolder, "log", logging)
        assert "Saved step 6" in cli("train", *options, "--out", "run", status=130)
    assert events == ["sent", "sent", 1, "sent", 2, "sent", 3, 4, "sent", "sent", 5, 6]

    monkeypatch.setattr(jax, "device_count", lambda: 1)
    cli("train", "--resume", "run")
    cli("train", *options, "--micro-batch-size", 2, "--out", "plain")
    for name in ("step", "weight", "loss", "val_loss"):
        np.testing.assert_allclose(metrics("run", name), metrics("plain", name), rtol=1e-4)
