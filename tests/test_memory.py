"""Memory by XLA's own analysis, which is deterministic. Nothing here runs a step.

The tests for an H100 run where `jax[cuda12]` is installed, with `JAX_PLATFORMS=cpu` and no GPU.
"""

import jax
import jax.numpy as jnp
import optax
import pytest
from compilers import HAS_GPU_COMPILER
from steps import (
    LISTED,
    METHODS,
    STACKED,
    at_precision,
    bytes_per_parameter,
    compiled_step,
    coupled_bytes,
    eight_billion_bytes,
    sharded_step,
)

import accumax

H100 = pytest.param(
    "h100", marks=pytest.mark.skipif(not HAS_GPU_COMPILER, reason="needs jax[cuda12]")
)
compilers = pytest.mark.parametrize("compiler", ["cpu", H100])


@compilers
@pytest.mark.parametrize(
    ("precision", "on_cpu", "on_h100"),
    [("float32", 13.8, 13.0), ("cast at the top", 15.6, 15.0), ("bfloat16", 11.6, 11.0)],
)
def test_the_headline_step(compiler, precision, on_cpu, on_h100):
    used = bytes_per_parameter(*at_precision(compiler, precision, "gated_adamw"))
    assert used <= (on_cpu if compiler == "cpu" else on_h100)


@compilers
@pytest.mark.parametrize(
    ("method", "on_cpu", "on_h100"),
    [
        ("master_weights, packed", 13.8, 13.0),
        ("compact", 9.8, 8.8),
        ("all three at 16 bits", 7.8, 6.8),
    ],
)
@pytest.mark.exhaustive
def test_bfloat16_storage(compiler, method, on_cpu, on_h100):
    used = bytes_per_parameter(*at_precision(compiler, "bfloat16", method))
    assert used <= (on_cpu if compiler == "cpu" else on_h100)


@pytest.mark.parametrize("compiler", [H100])
def test_a_sharded_state_gets_a_reduce_scatter(compiler):
    step = sharded_step(compiler, 8, "state", "make_step", layers=2, stacked=True, axis_name="data")
    assert "reduce-scatter" in step.as_text()


@pytest.mark.parametrize("compiler", [H100])
def test_eight_billion_parameters_fit_in_80_gb(compiler):
    assert max(eight_billion_bytes()) < 80e9


@pytest.mark.parametrize("compiler", [H100])
def test_weights_make_no_host_wait_at_each_micro_batch(compiler):
    args = at_precision(compiler, "bfloat16", "compact", "weighted", layers=2)
    lines = compiled_step(*args).as_text().splitlines()
    assert not any(" conditional(" in line for line in lines)
    # The one loop of unknown length is the window's close.
    assert sum(" while(" in line and "known_trip_count" not in line for line in lines) == 1


@compilers
@pytest.mark.parametrize(
    ("interface", "method", "limit"),
    [
        ("weighted", "packed groups", 13.8),
        ("make_step", "gated groups in optax", 13.8),
        ("make_step", "packed lamb", 14.8),
        ("make_step", "packed apply_if_finite", 14.8),
        ("make_step", "accumulate(adamw)", 18),
        ("make_step", "gated_sgd", 9.8),
        ("make_micro_step", "gated_adamw", 14.8),
    ],
)
@pytest.mark.exhaustive
def test_a_step_on_smollm2s_shape(compiler, interface, method, limit):
    assert bytes_per_parameter(compiler, STACKED, interface, method) <= limit


@pytest.mark.parametrize("compiler", [H100])
def test_listed_layers(compiler):
    assert bytes_per_parameter(compiler, LISTED, "make_step", "gated_adamw") <= 13.8


@compilers
@pytest.mark.exhaustive
def test_streaming(compiler):
    def used(interface, method):
        return bytes_per_parameter(compiler, STACKED, interface, method)

    assert used("streaming", "gated_adamw") <= 18
    assert used("update", "gated_adamw") <= 18
    assert used("update", "gated_sgd") <= 12.1
    assert used("streaming", "accumulate(adamw)") <= used("MultiSteps", "accumulate(adamw)") + 0.5


@compilers
@pytest.mark.exhaustive
def test_gated_muon_is_smaller_than_accumulate(compiler):
    gated, exact = (
        bytes_per_parameter(compiler, STACKED, "make_step", name)
        for name in ("gated_muon", "accumulate(muon)")
    )
    assert gated < exact - 2.5


@pytest.mark.exhaustive
def test_a_coupled_loss_adds_in_place():
    assert coupled_bytes("cpu", "big batch") > 80
    assert coupled_bytes("cpu", "make_step") <= 14.5


@compilers
@pytest.mark.exhaustive
def test_sharded_listed_layers_are_no_larger_than_under_multisteps(compiler):
    count = 4 if compiler == "cpu" else 8
    ours, theirs = (
        accumax.step_memory(sharded_step(compiler, count, "fsdp", interface, layers=4))
        for interface in ("make_step", "MultiSteps")
    )
    assert ours <= theirs


def test_memory_does_not_grow_with_k():
    def used(k):
        tx, w = METHODS["gated_adamw"][0](k), jax.ShapeDtypeStruct((1000, 1000), jnp.float32)
        step = accumax.make_step(lambda w, ids: jnp.sin(w[ids]).mean(), tx, weight_fn=jnp.sum)
        return accumax.step_memory(step, w, jax.eval_shape(tx.init, w), jnp.ones(k, int))

    assert used(512) < used(2) + 64 * 512


@pytest.mark.parametrize(
    ("tx", "size"),
    [
        (METHODS["gated_adamw"][0](1), 8),
        (METHODS["packed lamb"][0](8), 8),
        (accumax.gated_adam(1.0, 8, second_moment="mean_of_squares"), 8),
        (accumax.gated_sgd(1.0, 8), 4),
        (accumax.gated_muon(1.0, 8), 4),
        (accumax.lazy(optax.adam(1.0), 8), 8),
        (METHODS["accumulate(adamw)"][0](8), 12),
    ],
)
def test_bytes_of_state(tx, size):
    state = jax.eval_shape(tx.init, jax.ShapeDtypeStruct((1000, 1000), jnp.float32))
    assert 0 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) - size * 10**6 < 200


def test_a_backend_that_counts_nothing_gives_the_arguments(monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda _: None)
    assert accumax.step_memory(lambda p, s: (p + 1, s), jnp.ones(10), jnp.ones(5, jnp.int8)) == 45


@pytest.mark.exhaustive
def test_fit_micro_batch():
    def losses(wrap):
        layer = wrap(lambda x, w: (jnp.tanh(jnp.tanh(x @ w) @ w.T), None))
        return lambda weights, x: jax.lax.scan(layer, x, weights)[0].mean()

    loss, remat_loss, tx = losses(lambda f: f), losses(jax.checkpoint), accumax.gated_sgd(0.1, 2)
    weights, batch = jnp.zeros((16, 8, 256)), jnp.zeros((12, 128, 8))

    def fit(max_bytes):
        return accumax.fit_micro_batch(
            loss, tx, weights, batch, max_bytes=max_bytes, remat_loss_fn=remat_loss
        )

    step = accumax.make_step(loss, tx, micro_batch_size=4)
    needed = accumax.step_memory(step, weights, tx.init(weights), batch)
    assert fit(needed) == (4, False, needed)
    assert fit(needed - 1).micro_batch_size == 3
    with pytest.raises(accumax.DoesNotFit) as refusal:
        fit(1000)
    assert fit(refusal.value.needed)[:2] == (1, True)
