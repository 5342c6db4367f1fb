"""Adding a gradient in place equals `jax.grad`, on losses composed at random from many pieces."""

import functools
import os

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import accumax
from accumax._xla import carried

ROWS, WIDTH = 5, 4
LOSSES = int(os.environ.get("ACCUMAX_LOSSES", 12))


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


@jax.custom_vjp
def looped(x):
    return 3 * x


def _add_thrice(_, g):
    return (lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + g), (0, 0 * g))[1],)


looped.defvjp(lambda x: (3 * x, None), _add_thrice)


@jax.custom_jvp
def row_by_rule(w, i):
    return w[i]


row_by_rule.defjvp(lambda primals, tangents: (row_by_rule(*primals), tangents[0][primals[1]]))


def fill(w, ids):
    return w.at[ids].get(mode="fill", fill_value=0.5, wrap_negative_indices=False)


# Each reads WIDTH numbers from a weight, given three indices that may be far out of range.
READS = {
    "gather": lambda w, ids: w[ids].sum(0),
    "take": lambda w, ids: jnp.take(w, ids, 0, fill_value=0).sum(0),
    "padding": lambda w, ids: fill(w, ids).sum(0),
    "one padded index": lambda w, ids: fill(w, ids[0]),
    "clipped": lambda w, ids: jnp.take(w, ids, 0, mode="clip").sum(0),
    "two axes": lambda w, ids: w[ids, ids[::-1]].sum() * jnp.ones(WIDTH),
    "columns": lambda w, ids: w[:WIDTH, ids].sum(1),
    "along an axis": lambda w, ids: jnp.take_along_axis(w, ids[:, None], 0, fill_value=0).sum(0),
    "unsigned": lambda w, ids: w[ids.astype(jnp.uint8)].sum(0),
    "index": lambda w, ids: w[ids[0]],
    "dynamic slice": lambda w, ids: lax.dynamic_slice_in_dim(w, ids[1], 2).sum(0),
    "raw slice": lambda w, ids: lax.dynamic_slice_in_dim(
        w, ids[2], 2, allow_negative_indices=False
    ).sum(0),
    "slice under vmap": lambda w, ids: jax.vmap(lambda i: lax.dynamic_index_in_dim(w, i))(ids)[
        1, 0
    ],
    "slice": lambda w, ids: w[1:3].sum(0),
    "strided": lambda w, ids: lax.slice_in_dim(w, 0, ROWS, 2).sum(0),
    "product": lambda w, ids: jnp.cos(ids[0] * jnp.arange(ROWS)) @ w,
    "square": lambda w, ids: (w * w + w / 3 - w)[2] + (w - 1)[0] + (-w)[1] + (w + w)[3],
    "convolution": lambda w, ids: lax.conv(w[None, None], w[None, None], (1, 1), "SAME")[0, 0, 0],
    "reshaped": lambda w, ids: w.reshape(WIDTH, ROWS).sum(1) + w.T[:, 1] + w[None].sum((0, 1)),
    "joined": lambda w, ids: jnp.concatenate([w, jnp.flip(w, 0), jnp.pad(w, ((1, 0), (0, 0)))])[6],
    "split": lambda w, ids: lax.split(w, (1, ROWS - 1))[0][0] + w.sum(0),
    "chosen": lambda w, ids: lax.select(w > 0, w, 2 * w)[0] + checkpoint_name(w, "kept")[1],
    "converted": lambda w, ids: w.astype(jnp.complex64)[3].real,
    "barrier": lambda w, ids: lax.optimization_barrier(w)[0],
    "stopped": lambda w, ids: lax.stop_gradient(w)[0] * w[1],
    "updated": lambda w, ids: w.at[ids[0]].set(1.0).sum(0),
    "custom_vjp": lambda w, ids: doubled(w)[1],
    "custom_jvp": lambda w, ids: row_by_rule(w, ids).sum(0) + jax.nn.relu(w)[0],
    "sorted": lambda w, ids: jnp.sort(w, 0)[0] + jnp.cumsum(w, 0)[2] + w.max(0),
}


def scanned(f):
    def over_rows(h, a, b, ids):
        return lax.scan(lambda h, row: (f(h * row, a, b, ids), None), h, a)[0]

    return over_rows


def in_carry(f):
    def carrying(h, a, b, ids):
        return lax.scan(lambda c, i: ((f(c[0], c[1], b, ids + i), c[1]), None), (h, a), ids)[0][0]

    return carrying


# Each transforms a block `f(h, a, b, ids)` of the state h and two weights, which may be the same.
WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan over a weight": lambda f: (
        lambda h, a, b, ids: lax.scan(lambda h, r: (f(h * r, b, b, ids), None), h, a, reverse=True)[
            0
        ]
    ),
    "scanned and closed over": scanned,
    "scan over both": lambda f: (
        lambda h, a, b, ids: f(
            lax.scan(lambda h, r: (jnp.sin(h * r[0] + r[1]), None), h, (a, b))[0], a, b, ids
        )
    ),
    "loop": lambda f: lambda h, a, b, ids: lax.fori_loop(0, 2, lambda i, h: f(h, a, b, ids - i), h),
    "carry": in_carry,
    "cond": lambda f: (
        lambda h, a, b, ids: lax.cond(
            ids[0] > 0, f, lambda h, a, b, i: f(-h, b, a, i), h, a, b, ids
        )
    ),
    "vmap": lambda f: (
        lambda h, a, b, ids: jax.vmap(f, (None, None, None, 0))(
            h, a, b, jnp.stack([ids, -ids])
        ).sum(0)
    ),
}


def block(first, second):
    return lambda h, a, b, ids: jnp.sin(h + READS[first](a, ids)) * jnp.cos(READS[second](b, ids))


def loss_of(blocks):
    def loss(params, batch):
        def example(h, ids):
            for f, a, b in blocks:
                h = h + f(h, params[a], params[b], ids)
            return jnp.sum(jnp.sin(h))

        # Not `vmap`, which would turn every slice into a gather.
        return sum(example(h, ids) for h, ids in zip(*batch, strict=True)) / len(batch[0])

    return loss


def assert_equals_grad(loss, leaves, rng, weighted):
    params = [jnp.asarray(0.5 * rng.normal(size=(ROWS, WIDTH)), jnp.float32) for _ in range(leaves)]
    batch = np.float32(rng.normal(size=(12, WIDTH))), np.int32(rng.integers(-12, 8, (12, 3)))
    weight_fn = (lambda micro: 1 + micro[1][0, 0] % 3) if weighted else None
    found = accumax.value_and_grad(loss, micro_batch_size=1, weight_fn=weight_fn)(params, batch)[1]
    micros = [(batch[0][i : i + 1], batch[1][i : i + 1]) for i in range(12)]
    weights = [weight_fn(micro) if weighted else 1 for micro in micros]
    grad = jax.jit(jax.grad(loss))
    grads = [grad(params, micro) for micro in micros]
    for leaf, *parts in zip(found, *grads, strict=True):
        wanted = np.average(parts, 0, weights)
        np.testing.assert_allclose(leaf, wanted, atol=1e-4 * abs(np.array(parts)).max())


@pytest.mark.parametrize("wrapper", [None, "remat", "loop"])
@pytest.mark.slow
def test_each_read_on_a_leaf_of_its_own(wrapper):
    wrap = WRAPPERS.get(wrapper, lambda f: f)

    def loss(params, batch):
        (h,), (ids,) = batch
        return sum(
            wrap(lambda h, a, _, ids, read=read: jnp.sin(h + read(a, ids)))(h, w, None, ids).sum()
            for w, read in zip(params, READS.values(), strict=True)
        )

    assert_equals_grad(loss, len(READS), np.random.default_rng(0), weighted=wrapper == "remat")


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_each_wrapper_with_separate_and_tied_weights(wrapper):
    f = WRAPPERS[wrapper](block("padding", "raw slice"))
    assert_equals_grad(loss_of([(f, 0, 1), (f, 2, 2)]), 3, np.random.default_rng(1), weighted=False)


@pytest.fixture
def in_place(monkeypatch):
    """The leaves whose gradient the last backward pass has added in parts, and never computed."""
    found, planned = set(), carried.planned

    def recording(graph, buffer):
        plan = planned(graph, buffer)
        found.clear()
        found.update(i for i, x in enumerate(jax.tree.leaves(graph.outputs[0])) if x in plan.gone)
        return plan

    monkeypatch.setattr(carried, "planned", recording)
    return found


@pytest.mark.parametrize("seed", range(LOSSES))
@pytest.mark.slow
def test_a_random_loss(seed, in_place):
    rng, blocks = np.random.default_rng(seed), []
    for _ in range(2):
        f = block(*rng.choice(list(READS), 2))
        for name in rng.choice(list(WRAPPERS), rng.integers(0, 4)):
            f = WRAPPERS[name](f)
        blocks.append((f, *rng.integers(0, 4, 2)))
    # Every leaf is also scanned and gathered, so that the random parts meet parts in place.
    blocks += [(WRAPPERS["scan over both"](block("gather", "product")), i, i + 1) for i in (0, 2)]
    assert_equals_grad(loss_of(blocks), 4, rng, weighted=seed % 2)
    assert len(in_place) == 4


def layer(h, w):
    return jnp.tanh(h @ w.astype(h.dtype)), None


def over(h, ws, body=layer, **options):
    return lax.scan(body, h, ws, **options)[0]


# Each applies four layers of 4 × 4, and none may ever hold the gradient of them all.
STACKS = {
    "scanned": over,
    "rematerialised": lambda h, ws: over(h, ws, jax.checkpoint(layer), reverse=True, unroll=2),
    "in calls": jax.checkpoint(jax.jit(over)),
    "nested": lambda h, ws: over(
        h, ws.reshape(2, 2, 4, 4), jax.checkpoint(lambda h, group: (over(h, group), None))
    ),
    "on another axis": lambda h, ws: over(h, jnp.moveaxis(ws, 1, 0)),
    "cast": lambda h, ws: over(h, ws.astype(jnp.bfloat16)),
    "in two scans": lambda h, ws: over(over(h, ws[:1]), ws[1:]),
    "twice": lambda h, ws: over(h, None, lambda h, _: (over(h, ws), None), length=2),
    "indexed in a loop": lambda h, ws: lax.fori_loop(-1, 6, lambda i, h: layer(h, ws[i])[0], h),
    "unstacked": lambda h, ws: functools.reduce(lambda h, w: layer(h, w)[0], jnp.unstack(ws), h),
    "gathered": lambda h, ws: over(h, ws[jnp.array([3, 0, 0])]),
    "in a branch": lambda h, ws: lax.cond(h[0, 0] > 0, over, lambda h, _: h, h, ws),
    "through map_batch": lambda h, ws: accumax.map_batch(
        lambda ws, h: over(h, ws), micro_batch_size=1
    )(ws, h),
    "under vmap": lambda h, ws: jax.vmap(over, (0, None))(h[:, None], ws),
}
STACK, INPUTS = (np.float32(np.random.default_rng(0).normal(size=s)) for s in [(4, 4, 4), (6, 4)])


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_no_stack_is_held_whole(name, dtype, monkeypatch):
    def loss(ws, x):
        return jnp.mean(STACKS[name](x, ws) ** 2)

    sizes, add = [], carried._Run._add
    monkeypatch.setattr(
        carried._Run, "_add", lambda run, x, place: (sizes.append(x.size), add(run, x, place))
    )
    ws = jnp.asarray(STACK, dtype)
    found = accumax.value_and_grad(loss, micro_batch_size=2)(ws, INPUTS)[1]
    wanted = sum(np.float32(jax.jit(jax.grad(loss))(ws, x)) for x in np.split(INPUTS, 3)) / 3
    precision = 2.0**-7 if "bfloat16" in (dtype, name.replace("cast", "bfloat16")) else 1e-6
    np.testing.assert_allclose(np.float32(found), wanted, atol=precision * abs(wanted).max())
    assert set(sizes) == (set() if name == "gathered" else {16})


def test_a_cast_that_rounds_a_gradient_on_purpose_stays():
    coarse = jax.custom_vjp(lambda w: w)
    coarse.defvjp(lambda w: (w, None), lambda _, g: (g.astype(jnp.float8_e5m2).astype(g.dtype),))

    def loss(ws, x):
        return over(x, coarse(ws)).mean()

    found = accumax.value_and_grad(loss, micro_batch_size=6)(STACK, INPUTS)[1]
    np.testing.assert_array_equal(found, found.astype(jnp.float8_e5m2).astype(found.dtype))


def test_the_switch_adds_plainly(in_place):
    def loss(ws, x):
        return over(x, ws).mean()

    fn = jax.jit(accumax.value_and_grad(loss, micro_batch_size=2))
    wanted = jax.value_and_grad(loss)(STACK, INPUTS)
    with accumax.plain_path():
        chex.assert_trees_all_close(fn(STACK, INPUTS), wanted, atol=1e-6)
    assert not in_place
    chex.assert_trees_all_close(fn(STACK, INPUTS), wanted, atol=1e-6)
    assert in_place == {0}


def test_an_ensemble_of_scanned_models(in_place):
    def loss(ws, x):
        return over(x, ws, jax.checkpoint(layer)).mean()

    models = jnp.stack([STACK, -STACK.mT])
    found = jax.vmap(accumax.value_and_grad(loss, micro_batch_size=2), (0, None))(models, INPUTS)
    wanted = jax.vmap(jax.value_and_grad(loss), (0, None))(models, INPUTS)
    chex.assert_trees_all_close(found, wanted, atol=1e-6)
    assert in_place == {0}


def test_parameters_in_the_hosts_memory():
    def loss(ws, x):
        return over(x, jax.device_put(ws, jax.memory.Space.Device)).mean()

    fn, ws = accumax.value_and_grad(loss, micro_batch_size=2), jnp.asarray(STACK)
    on_host = jax.device_put(ws, ws.sharding.with_memory_kind("pinned_host"))
    found = jax.jit(lambda ws: jax.device_put(fn(ws, INPUTS), jax.memory.Space.Device))(on_host)
    chex.assert_trees_all_close(found, jax.value_and_grad(loss)(ws, INPUTS), atol=1e-6)
    tx = accumax.accumulate(optax.sgd(1.0), 3)
    moved = jax.jit(accumax.make_step(loss, tx))(on_host, tx.init(ws), INPUTS)[0]
    np.testing.assert_allclose(STACK - np.asarray(moved), found[1], atol=1e-6)


BACKWARD_RULES = {
    "an attached loss": lambda g: (g, jnp.ones(())),
    "a clipped cotangent": lambda g: (jnp.clip(g, -0.05, 0.05), jnp.zeros(())),
    "a normalised cotangent": lambda g: (g / jnp.linalg.norm(g), g.sum()),
}


@pytest.mark.parametrize("rule", BACKWARD_RULES)
@pytest.mark.parametrize("sizes", [(2, 2, 2), (3, 3, 1)], ids=["equal", "unequal"])
@pytest.mark.slow
def test_a_backward_rule_that_is_not_linear_is_the_same_through_every_interface(rule, sizes):
    attach = jax.custom_vjp(lambda h, extra: h)
    attach.defvjp(lambda h, extra: (h, None), lambda _, g: BACKWARD_RULES[rule](g))

    def loss(w, x):
        def layer(h, row):
            return jnp.tanh(attach(h * row[None], jnp.mean((h @ row) ** 2))), None

        return jnp.mean(lax.scan(layer, x, w)[0] ** 2)

    rng = np.random.default_rng(0)
    w, x = (jnp.asarray(rng.normal(size=(n, WIDTH)), jnp.float32) for n in (2, sum(sizes)))
    micros = jnp.split(x, np.cumsum(sizes)[:-1])
    wanted = np.average([jax.jit(jax.grad(loss))(w, micro) for micro in micros], 0, sizes)

    found = [accumax.value_and_grad(loss, micro_batch_size=sizes[0])(w, x)[1]]
    for tx in (accumax.accumulate(optax.sgd(1.0), 3), accumax.gated_sgd(1.0, 3)):
        found.append(
            w - accumax.make_step(loss, tx, micro_batch_size=sizes[0])(w, tx.init(w), x)[0]
        )
    step, point = jax.jit(accumax.make_micro_step(loss, tx)), (w, tx.init(w))
    for micro in micros:
        point = step(*point, micro, total_weight=sum(sizes))[:2]
    for grads in (*found, w - point[0]):
        np.testing.assert_allclose(grads, wanted, atol=1e-6)
