"""What users have stored must keep its meaning. If these fail, write a migration."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import feed

import accumax
from accumax.slm.config import Config
from accumax.slm.train.checkpoints import _named
from accumax.slm.train.engine import Engine
from accumax.slm.train.settings import Settings


def test_a_stored_state_of_gated_adam():
    # One of two gradients into window 10. The word is v = 4 and c = 1000, so with R = 7.27 the
    # anchor is 1000² · 7.27 · 2 / 2047².
    stored = {
        "counters": np.int32([1, 9, 0, 0, 2]),
        "weights": np.float32([1, 2] + [0] * 24),
        "buffer": np.float32(0.5),
        "stages.optimizer.0.count": np.int32(9),
        "stages.optimizer.0.bound": np.float32(7.27),
        "stages.optimizer.0.word": np.uint32(0x81000 << 12 | 1000),
    }
    tx = accumax.gated_adam(1.0, 2)
    assert list(_named(tx.init(0.0))) == list(stored)
    state = jax.tree.unflatten(jax.tree.structure(tx.init(0.0)), map(jnp.asarray, stored.values()))
    m, v = 0.9 * 1000**2 * 7.27 * 2 / 2047**2 + 0.1 * 2, 0.999 * 4 + 0.001 * 2**2
    wanted = -m / (1 - 0.9**10) / np.sqrt(v / (1 - 0.999**10))
    assert feed(tx, [3.0], state=state)[0] == pytest.approx(wanted, rel=1e-4)


def test_the_names_in_a_run_folder():
    settings = Settings.of()
    stored = """steps batch_size context checkpoint_every clip files source method micro_batch_size
    max_memory remat precision learning_rate weight_decay seed width layers"""
    assert set(stored.split()) <= dataclasses.asdict(settings).keys()
    names = _named(Engine(Config(259, 32, 32, 1, 1, 1, 32), settings, masked=False).shapes)
    assert {
        "0.layers.q_proj.value",
        "1.buffer.embed_tokens.value",
        "1.stages.optimizer.0.word.norm.value",
        "1.stages.optimizer.2.count",
    } <= names.keys()
