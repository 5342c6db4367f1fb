"""Flax's own loops. Where Flax is not installed, these are skipped."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax

nnx = pytest.importorskip("flax.nnx")
DynamicScale = pytest.importorskip("flax.training.dynamic_scale").DynamicScale
linen = pytest.importorskip("flax.linen")
TrainState = pytest.importorskip("flax.training.train_state").TrainState
X = np.float32(np.random.default_rng(0).normal(size=(8, 4)))


@pytest.fixture(autouse=True)
def _flax_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def loss(model, x):
    return jnp.mean(model(x) ** 2)


def noisy_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_a_module_advances_as_in_a_loop_over_micro_batches(wrap):
    model, looped = noisy_model(), noisy_model()
    grads = [nnx.jit(nnx.grad(loss))(looped, x) for x in np.split(X, 2)]
    _, found = wrap(accumax.value_and_grad(loss, micro_batch_size=4))(model, X)
    chex.assert_trees_all_close(found, optax.tree.scale(0.5, optax.tree.add(*grads)), atol=1e-6)
    for kind in (nnx.BatchStat, nnx.RngCount):
        chex.assert_trees_all_close(nnx.state(model, kind), nnx.state(looped, kind), atol=1e-6)


def test_a_module_with_state_needs_its_optimizer():
    model, tx = noisy_model(), optax.sgd(1.0)
    with pytest.raises(ValueError, match="model_state"):
        accumax.make_step(loss, tx, micro_batch_size=4)(model, tx.init(None), X)


def test_packed_groups_in_an_nnx_optimizer():
    def train(tx, parts):
        model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, o, x: o.update(m, nnx.grad(loss)(m, x)))
        for x in np.split(X, parts) * 3:
            step(model, optimizer, x)
        return nnx.state(model)

    groups = {2: optax.adamw(0.1), 1: optax.set_to_zero()}
    plain = optax.partition(groups, lambda params: jax.tree.map(jnp.ndim, params))
    found = train(accumax.accumulate(accumax.pack_moments(plain), 2), 2)
    chex.assert_trees_all_close(found, train(plain, 1), atol=3e-4)


def test_replicas_draw_their_own_dropout_masks():
    graph, rest = nnx.split(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def masks(w, x, model_state):
        dropout = nnx.merge(graph, model_state, copy=True)
        return w * x.mean(), (dropout(x), nnx.state(dropout))

    fn = accumax.value_and_grad(
        masks, micro_batch_size=1, has_aux=True, has_state=True, axis_name="d"
    )
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P()}
    step = jax.jit(jax.shard_map(lambda x, s: fn(1.0, x, model_state=s)[0][1], mesh=mesh, **specs))
    first, rest = step(jnp.ones((8, 64)), rest)
    assert len(np.unique(np.concatenate([first, step(jnp.ones((8, 64)), rest)[0]]), axis=0)) == 16


def test_a_dynamic_scale_moves_as_it_does_on_the_big_batch():
    def half(w, x):
        return jnp.mean((w.astype(jnp.float16) * x).astype(jnp.float32))

    x, tx = jnp.array([1, 2, 3, 6], jnp.float16), accumax.gated_adam(0.0, 2)
    fn, step = (
        jax.jit(accumax.value_and_grad(half, micro_batch_size=2)),
        jax.jit(accumax.make_step(half, tx)),
    )
    for start, finite in ((2.0**20, False), (2.0**8, True)):
        scale = DynamicScale(growth_interval=0, scale=start)
        wanted = scale.value_and_grad(half)(jnp.float32(1), x)
        found = fn(1.0, x, loss_scale=scale)
        chex.assert_trees_all_close(found[: 3 + finite], tuple(wanted[: 3 + finite]))
        _, state, metrics = step(1.0, tx.init(1.0), x, loss_scale=scale)
        chex.assert_trees_all_close((metrics["loss_scale"], metrics["finite"]), tuple(wanted[:2]))
        assert accumax.progress(state).step == found[1] == finite


STEPS = {
    "make_step": lambda loss, tx: (accumax.make_step(loss, tx), [X]),
    "make_micro_step": lambda loss, tx: (accumax.make_micro_step(loss, tx), np.split(X, 2)),
}
ADAMW = optax.adamw(0.1, eps=1e-3, weight_decay=0.1)


def with_others(model, x, rngs, *, counter):
    return loss(model, counter(x) + jax.random.normal(rngs.noise(), x.shape))


def assert_same_objects(found, wanted):
    def plain(tree):
        return jax.tree.map(
            lambda x: jax.random.key_data(x) if x.dtype.name.startswith("key") else x,
            nnx.state(tree),
        )

    chex.assert_trees_all_close(plain(found), plain(wanted), atol=2e-5)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("wrt", "wrap"), [(nnx.Param, nnx.jit), (nnx.LoRAParam, lambda f: f)])
def test_a_module_and_its_optimizer_move_as_in_flaxs_own_loop(name, wrt, wrap):
    def objects():
        return noisy_model(), nnx.Rngs(noise=2), nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def model_of(body):
        return nnx.Sequential(body, nnx.LoRALinear(32, 2, lora_rank=2, rngs=nnx.Rngs(1)))

    (body, rngs, counter), tx = objects(), accumax.accumulate(ADAMW, 2)
    optimizer = nnx.Optimizer(model := model_of(body), tx, wrt=wrt)
    step, batches = STEPS[name](with_others, tx)
    step = wrap(lambda *args, step=step: step(*args[:-1], counter=args[-1])[2])
    for batch in batches * 2:
        step(model, optimizer, batch, rngs, counter)

    body, *others = objects()
    plain = nnx.Optimizer(looped := model_of(body), ADAMW, wrt=wrt)
    grad = nnx.jit(
        nnx.grad(lambda m, x, r, c: with_others(m, x, r, counter=c), argnums=nnx.DiffState(0, wrt))
    )
    for _ in range(2):
        grads = [grad(looped, x, *others) for x in np.split(X, 2)]
        plain.update(looped, optax.tree.scale(0.5, optax.tree.add(*grads)))
    assert_same_objects((model, rngs, counter), (looped, *others))
    assert accumax.progress(optimizer).step == 2


def test_a_parameter_that_the_forward_pass_writes_to():
    class Halving(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.float32(8))

        def __call__(self, x):
            self.w[...] = self.w[...] / 2
            return self.w[...] * x

    def mean(model, x):
        return model(x).mean()

    model, tx = (
        Halving(),
        accumax.accumulate(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0)), 2),
    )
    _, grads = accumax.value_and_grad(mean, micro_batch_size=1)(model, jnp.array([1.0, 3.0]))
    assert (model.w[...], grads.w[...]) == (2, 1)
    accumax.make_step(mean, tx)(
        model, nnx.Optimizer(model, tx, wrt=nnx.Param), jnp.array([1.0, 3.0])
    )
    assert model.w[...] == 0.5 - (1 + 0.25)


def test_wrt_picks_the_gradients():
    model = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))
    wanted = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, X)
    found = accumax.value_and_grad(loss, micro_batch_size=4, wrt=nnx.LoRAParam)(model, X)[1]
    chex.assert_trees_all_close(found, wanted, atol=1e-6)


def test_map_batch_advances_a_module():
    model, looped = noisy_model(), noisy_model()
    mapped = accumax.map_batch(lambda model, x: model(x), micro_batch_size=3)
    found = nnx.jit(nnx.grad(lambda m: mapped(m, X).var()))(model)
    wanted = nnx.jit(
        nnx.grad(lambda m: jnp.concatenate([m(x) for x in np.split(X, [3, 6])]).var())
    )(looped)
    chex.assert_trees_all_close(found, wanted, atol=1e-5)
    assert_same_objects(model, looped)


@pytest.mark.slow
def test_compact_in_an_nnx_optimizer():
    model = nnx.Linear(4, 64, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    start, plain = optax.tree.cast(nnx.clone(model), jnp.float32), optax.adam(1e-3)
    tx, other = accumax.compact(plain, 2), nnx.clone(model)
    optimizers = [nnx.Optimizer(m, tx, wrt=nnx.Param) for m in (model, other)]
    accumax.make_step(loss, tx)(model, optimizers[0], X)
    for x in np.split(X, 2):
        optimizers[1].update(other, nnx.grad(loss)(other, x))
    wanted = plain.update(jax.grad(loss)(start, X), plain.init(start))[0]
    for m, optimizer in zip((model, other), optimizers, strict=True):
        moved = optax.tree.sub(accumax.to_float32(m, optimizer), start)
        assert optax.tree.norm(optax.tree.sub(moved, wanted)) < 0.15 * optax.tree.norm(wanted)


STATISTICS = "_overwrite_with_gradient"


@pytest.mark.parametrize("how", ["TrainState", "all variables", "value_and_grad", "map_batch"])
@pytest.mark.slow
def test_fp8_statistics_are_written_over_with_their_maximum(how):
    dense = linen.Dense(16, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables, tx = dense.init(jax.random.key(0), X), accumax.accumulate(ADAMW, 2)

    def fp8_loss(variables, x):
        return jnp.mean(dense.apply(variables, x) ** 2)

    if how == "TrainState":
        train = TrainState.create(apply_fn=None, params=variables, tx=tx)
        train, _ = jax.jit(accumax.make_step(fp8_loss, tx))(train, X)
        found = train.params
        assert train.step == accumax.progress(train).step == 1
        assert (found["params"]["kernel"] != variables["params"]["kernel"]).all()
    elif how == "all variables":
        found = accumax.make_step(fp8_loss, tx)(variables, tx.init(variables), X)[0]
    elif how == "value_and_grad":
        found = accumax.value_and_grad(fp8_loss, micro_batch_size=3)(variables, X)[1]
    else:
        mapped = accumax.map_batch(dense.apply, micro_batch_size=3)
        found = jax.grad(lambda v: jnp.mean(mapped(v, X) ** 2))(variables)
    wanted = jax.grad(fp8_loss)(variables, X)[STATISTICS]
    for name in ("input_amax_history", "kernel_amax_history", "input_scale"):
        np.testing.assert_array_equal(
            *(optax.tree.get(x, name) for x in (found[STATISTICS], wanted))
        )


def test_check_equivalence_takes_a_module_with_dropout():
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    before = nnx.clone(model)
    assert accumax.check_equivalence(loss, model, X, micro_batch_size=3)
    assert_same_objects(model, before)
    report = accumax.check_equivalence(lambda m, x: jnp.mean(m(x) ** 4), noisy_model(), X, ks=[2])
    assert report.causes == ("coupled examples",)


def test_explain_memory_sees_what_nnx_jit_donates():
    model, tx = nnx.Linear(4, 512, rngs=nnx.Rngs(0)), accumax.gated_adam(0.1, 2)
    args, step = (model, nnx.Optimizer(model, tx, wrt=nnx.Param), X), accumax.make_step(loss, tx)
    assert len(accumax.explain_memory(nnx.jit(step), *args).not_donated) == 2
    found = accumax.explain_memory(nnx.jit(step, donate_argnums=(0, 1)), *args)
    assert (found.not_donated, found.parts["sum"]) == ((), 4)
