"""A loop in each framework equals its big batch, in the documented memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_path

import accumax

pytest.importorskip("flax")
import frameworks


@pytest.fixture(autouse=True)
def _frameworks_promote_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def compare(make, batch, tolerance):
    """Returns accumax's loop, after three windows beside the plain one."""
    loops = make("accumax"), make("plain")
    start = jax.tree.map(np.array, loops[1].weights(*loops[1].carry))
    for _ in range(3):
        loops = [loop.window(batch) for loop in loops]
    assert_same_path(*(loop.weights(*loop.carry) for loop in loops), start, tolerance)
    return loops[0]


def held(found):
    return sum(found.parts[name] for name in ("parameters", "state", "sum"))


@pytest.mark.slow
def test_linen():
    batch = frameworks.texts(8)
    loop = compare(lambda how: frameworks.linen_loop(how, 64, 8), batch, 1e-3)
    found = accumax.explain_memory(loop.step, *loop.carry, batch)
    assert held(found) == pytest.approx(12, abs=0.01)
    assert not found.not_donated
    assert not [name for name in found.whole if "Block" in name]


@pytest.mark.slow
def test_nnx():
    def floats(loop):
        return loop._replace(
            weights=lambda m, _: [x for x in jax.tree.leaves(m) if x.dtype == jnp.float32]
        )

    with jax.set_mesh(
        jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    ):
        batch = jax.device_put(jax.random.normal(jax.random.key(1), (16, 32)), jax.P("data"))
        compare(lambda how: floats(frameworks.nnx_loop(how, 32, 2, rate=0.0)), batch, 1e-3)
        loop = frameworks.nnx_loop("accumax", 32, 2).window(batch)
        found = accumax.explain_memory(loop.step, *loop.carry, batch)
    assert loop.carry[0].layers[0].dropout.rngs.count[...] == frameworks.K
    # Only the adapters have a state and a sum, and each device holds half of the frozen weights.
    adapters, frozen = 2 * 2 * 32 * 8, 2 * 2 * 32 * 64
    assert held(found) * found.parameters == pytest.approx(12 * adapters + 2 * frozen, abs=300)
    assert not found.not_donated


@pytest.mark.slow
def test_equinox():
    batch = jax.random.normal(jax.random.key(1), (64, 17))
    # Adam's first steps go by each gradient's sign, which bfloat16 products change where it is
    # small.
    loop = compare(lambda how: frameworks.equinox_loop(how, 64, 2), batch, 0.1)
    model, state, _ = loop.carry
    tx = accumax.compact(frameworks.ADAMW, frameworks.K)
    step = accumax.make_step(lambda m, x: jax.vmap(m)(x[:, :9]).mean(), tx)
    assert held(accumax.explain_memory(step, model, state, batch)) == pytest.approx(8, abs=0.05)
