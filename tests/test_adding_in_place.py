"""Adding a gradient in place equals `jax.grad`, on losses composed at random from many pieces.

A kind of use may be listed as checked in `accumax/_xla/refs.py` only if a piece here has it.
"""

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
from accumax._xla import refs
from accumax._xla.jaxprs import equations, name_of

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
def test_each_read_on_a_leaf_of_its_own(wrapper):
    """So that no unchecked use sends a leaf down the plain path and hides a checked one."""
    wrap = WRAPPERS.get(wrapper, lambda f: f)

    def loss(params, batch):
        (h,), (ids,) = batch
        return sum(
            wrap(lambda h, a, _, ids, read=read: jnp.sin(h + read(a, ids)))(h, w, None, ids).sum()
            for w, read in zip(params, READS.values(), strict=True)
        )

    assert_equals_grad(loss, len(READS), np.random.default_rng(0), weighted=wrapper == "remat")


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_wrapper_with_separate_and_tied_weights(wrapper):
    f = WRAPPERS[wrapper](block("padding", "raw slice"))
    assert_equals_grad(loss_of([(f, 0, 1), (f, 2, 2)]), 3, np.random.default_rng(1), weighted=False)


@pytest.mark.parametrize("seed", range(LOSSES))
def test_a_random_loss(seed):
    rng, blocks = np.random.default_rng(seed), []
    for _ in range(2):
        f = block(*rng.choice(list(READS), 2))
        for name in rng.choice(list(WRAPPERS), rng.integers(0, 4)):
            f = WRAPPERS[name](f)
        blocks.append((f, *rng.integers(0, 4, 2)))
    assert_equals_grad(loss_of(blocks), 4, rng, weighted=seed % 2)


def refs_made(fn, *args):
    return sum(name_of(e) == "new_ref" for e in equations(jax.make_jaxpr(fn)(*args).jaxpr))


def ordinary(params, ids):
    h = looped(doubled(params["embed"][ids]))
    h, _ = lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None)), h, params["layers"])
    return jnp.mean((h @ params["embed"].T) ** 2) + lax.optimization_barrier(params["odd"]).sum()


ORDINARY = (
    {"embed": jnp.ones((5, 4)), "layers": jnp.ones((2, 4, 4)), "odd": jnp.ones(3)},
    jnp.arange(4),
)


@pytest.mark.skipif(not refs._TESTED, reason="This JAX adds every leaf plainly.")
@pytest.mark.parametrize("weight_fn", [None, jnp.sum])
def test_only_the_leaf_with_an_unchecked_use_is_added_plainly(weight_fn):
    fn = accumax.value_and_grad(ordinary, micro_batch_size=2, weight_fn=weight_fn)
    assert refs_made(fn, *ORDINARY) == 2


def test_the_switch_and_an_untested_jax_add_plainly(monkeypatch):
    fn = jax.jit(accumax.value_and_grad(ordinary, micro_batch_size=2))
    wanted = jax.value_and_grad(ordinary)(*ORDINARY)
    chex.assert_trees_all_close(fn(*ORDINARY), wanted, rtol=1e-5)
    with accumax.plain_path():
        assert refs_made(fn, *ORDINARY) == 0
        chex.assert_trees_all_close(fn(*ORDINARY), wanted, rtol=1e-5)
    monkeypatch.setattr(refs, "_TESTED", False)
    assert refs_made(accumax.value_and_grad(ordinary, micro_batch_size=2), *ORDINARY) == 0


BACKWARD_RULES = {
    "an attached loss": lambda g: (g, jnp.ones(())),
    "a clipped cotangent": lambda g: (jnp.clip(g, -0.05, 0.05), jnp.zeros(())),
    "a normalised cotangent": lambda g: (g / jnp.linalg.norm(g), g.sum()),
}


@pytest.mark.parametrize("rule", BACKWARD_RULES)
@pytest.mark.parametrize("sizes", [(2, 2, 2), (3, 3, 1)], ids=["equal", "unequal"])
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
