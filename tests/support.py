"""What the library's tests share: a small problem, the methods, and both interfaces."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import accumax

# Each method as `(learning_rate, every, **options)`, with the optimizer that it must equal.
METHODS = {
    "accumulate": (
        lambda rate, k, **kw: accumax.accumulate(optax.adamw(rate, eps=1e-3), k, **kw),
        lambda rate: optax.adamw(rate, eps=1e-3),
    ),
    "gated_sgd": (accumax.gated_sgd, lambda rate: optax.sgd(rate, 0.9)),
    "gated_ema": (
        lambda rate, k, **kw: accumax.gated_sgd(rate, k, ema=True, **kw),
        lambda rate: optax.chain(optax.ema(0.9, debias=False), optax.scale_by_learning_rate(rate)),
    ),
    "gated_muon": (
        lambda rate, k, **kw: accumax.gated_muon(rate, k, eps=1e-3, **kw),
        lambda rate: optax.contrib.muon(rate, eps=1e-3, nesterov=False),
    ),
    "gated_adamw": (
        lambda rate, k, **kw: accumax.gated_adamw(rate, k, eps=1e-3, weight_decay=0.1, **kw),
        lambda rate: optax.adamw(rate, eps=1e-3, weight_decay=0.1),
    ),
}


def tolerance(method):
    """On the distance travelled: float32 summation for exact methods, 0.1% for packed ones."""
    return 1e-3 if method.startswith("gated_adam") else 5e-5


def flat(tree):
    return np.concatenate([np.ravel(x).astype(complex) for x in jax.tree.leaves(tree)])


def assert_same_path(found, wanted, start, tolerance):
    chex.assert_trees_all_equal_shapes_and_dtypes(found, wanted)
    distance = np.linalg.norm(flat(wanted) - flat(start))
    assert np.linalg.norm(flat(found) - flat(wanted)) <= tolerance * distance


def make_params(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w": (4, 8), "b": (8,), "out": (8,)}
    return {k: jnp.asarray(0.5 * rng.normal(size=s), jnp.float32) for k, s in shapes.items()}


def make_batch(examples, seed=0, mask=None):
    rng = np.random.default_rng(seed + 100)
    batch = {"x": rng.normal(size=(examples, 4)), "y": rng.normal(size=examples)}
    batch["mask"] = np.ones(examples) if mask is None else mask
    return {name: jnp.asarray(x, jnp.float32) for name, x in batch.items()}


def loss(params, batch):
    """A masked mean, which is NaN on a fully masked batch."""
    hidden = jnp.tanh(batch["x"] @ params["w"] + params["b"][None])
    errors = (jnp.sum(hidden * params["out"][None], 1) - batch["y"]) ** 2
    return jnp.sum(errors * batch["mask"]) / count(batch)


def count(batch):
    return batch["mask"].sum()


grad = jax.jit(jax.value_and_grad(loss))


def micro_batches(batch, size):
    starts = range(0, len(batch["y"]), size)
    return [{name: x[i : i + size] for name, x in batch.items()} for i in starts]


def big_batch(tx, params, batches, state=None):
    """The reference: plain optax, on each whole batch."""
    state = tx.init(params) if state is None else state
    update = jax.jit(optax.with_extra_args_support(tx).update)
    for batch in batches:
        if count(batch):
            value, grads = grad(params, batch)
            is_sam = isinstance(state, optax.contrib.SAMState)  # Which takes no extra arguments.
            updates, state = update(grads, state, params, **{} if is_sam else {"value": value})
            params = optax.apply_updates(params, updates)
    return params, state


def streaming(tx, params, batches, size, *, weighted=False, state=None, wrap=jax.jit):
    state = tx.init(params) if state is None else state
    update = wrap(optax.with_extra_args_support(tx).update)
    for batch in batches:
        for micro in micro_batches(batch, size):
            value, grads = grad(params, micro)
            weights = {"weight": count(micro), "total_weight": count(batch)} if weighted else {}
            updates, state = update(grads, state, params, value=value, **weights)
            params = optax.apply_updates(params, updates)
    return params, state


@functools.lru_cache(16)  # So that a property test compiles once for many examples.
def _step(tx, size, weight_fn):
    return accumax.make_step(loss, tx, micro_batch_size=size, weight_fn=weight_fn)


def fused(tx, params, batches, size, *, weighted=False, state=None, wrap=jax.jit):
    state = tx.init(params) if state is None else state
    step = wrap(_step(tx, size, count if weighted else None))
    for batch in batches:
        params, state, _ = step(params, state, batch)
    return params, state


INTERFACES = [streaming, fused]


def feed(tx, gradients, parameter=0.0, state=None, **per_call):
    """Streams scalar gradients into one parameter. Each keyword lists a value per call."""
    state = tx.init(parameter) if state is None else state
    for i, gradient in enumerate(gradients):
        options = {name: values[i] for name, values in per_call.items()}
        update, state = tx.update(gradient, state, parameter, **options)
        parameter = optax.apply_updates(parameter, update)
    return parameter, state


def feed_fused(tx, windows, parameter=0.0, state=None, weights=None):
    """`feed` through `make_step`: a list of gradients per window."""
    state = tx.init(parameter) if state is None else state
    weight_fn = None if weights is None else lambda b: b[1].sum()
    linear = lambda p, b: jnp.mean(p * b[0])  # noqa: E731
    step = jax.jit(accumax.make_step(linear, tx, micro_batch_size=1, weight_fn=weight_fn))
    for window in windows:
        batch = jnp.array(window), jnp.array(window if weights is None else weights)
        parameter, state, _ = step(parameter, state, batch)
    return parameter, state
