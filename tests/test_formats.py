"""What users have stored must keep its meaning. If these fail, write a migration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import feed

import accumax


def _named(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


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
