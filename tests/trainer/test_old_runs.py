"""Run folders that users have stored must keep their meaning."""

import dataclasses

from accumax.slm.config import Config
from accumax.slm.train.checkpoints import _named
from accumax.slm.train.engine import Engine
from accumax.slm.train.settings import Settings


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
