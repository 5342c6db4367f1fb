"""Sizes that nothing was tuned for. Speed-ups above 1 and memory below 1 favour accumax."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import steps

from benchmarks import harness as h

METHODS = ("gated_adamw", "accumulate(adamw)", "gated_sgd")


def streaming():
    """Streaming `update`. Each cell: speed-up over MultiSteps, and memory as a fraction of its."""
    h.header("Parameters", "Leaves", "K", *(f"`{name}`" for name in METHODS))
    for count, leaves, form, k in [
        (10**4, 3, "matrices", 1),
        (10**4, 3, "matrices", 8),
        (10**6, 30, "matrices", 2),
        (10**6, 30, "matrices", 64),
        (10**6, 30, "matrices", 512),
        (10**6, 30, "odd vectors", 2),
        (10**7, 30, "matrices", 1),
        (50 * 10**6, 30, "matrices", 4),
        (135 * 10**6, 30, "matrices", 4),
    ]:
        shape = (count // leaves // 50, 50) if form == "matrices" else (count // leaves | 1,)
        params = [jnp.full(shape, 0.01, jnp.float32) for _ in range(leaves)]
        cells = []
        for name in METHODS:
            times, (ours, theirs) = h.stream_race(name, k, params, seconds=1, rounds=3)
            cells.append(f"{times[1] / times[0]:.2f}×, {ours.bytes / theirs.bytes:.2f}")
        h.row(f"{count:,}", f"{leaves} {form}", k, *cells)
        jax.clear_caches()


def leaves():
    """Streaming `gated_adamw` on leaves of 1,000 parameters, K = 8, each in a new process."""
    h.header("Leaves", "Method", "Window, ms", "Step, MB", "Compile, s", "Process's peak, GB")
    for count in ("600", "1000"):
        for who in ("accumax", "MultiSteps"):
            subprocess.run([sys.executable, "-m", "benchmarks.compiling", who, count], check=True)


def eager():
    """Streaming outside `jit`, 30 leaves and 1M parameters, K = 8: speed-up over MultiSteps."""
    params = [jnp.full((666, 50), 0.01, jnp.float32)] * 30

    def window(tx):
        step, first = steps.applying(tx), (params, tx.init(params))
        return lambda: jax.block_until_ready(
            functools.reduce(lambda carry, grads: step(*carry, grads), [params] * 8, first)
        )

    cells = []
    for make, plain in (steps.METHODS[name] for name in METHODS):
        ours, theirs = h.race(window(make(8)), window(optax.MultiSteps(plain, 8)), rounds=1)
        cells.append(f"{theirs / ours:.0f}×")
    h.header(*(f"`{name}`" for name in METHODS))
    h.row(*cells)


def _mlp(width, depth, stacked):
    weights = jax.random.normal(jax.random.key(0), (depth, width, width)) / width**0.5

    def loss(params, x):
        if stacked:
            x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)
        else:
            x = functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x)
        return jnp.mean(x**2)

    return loss, weights if stacked else list(weights)


def fused():
    """`make_step` with `gated_adamw` on an MLP. Speed-up and memory fraction against each peer."""
    h.header(
        "Parameters",
        "Layers",
        "K",
        "Micro-batch",
        "MultiSteps",
        "microbatch",
        "Compile, s (MultiSteps)",
    )
    for width, depth, stacked, k, micro in [
        (58, 3, False, 1, 8),
        (58, 3, False, 8, 8),
        (256, 16, False, 2, 4),
        (256, 16, False, 64, 4),
        (256, 16, False, 512, 4),
        (256, 16, True, 8, 256),
        (64, 100, False, 8, 16),
        (1024, 16, False, 1, 32),
        (1024, 16, False, 8, 32),
        (1024, 16, True, 8, 32),
        (2048, 12, True, 4, 32),
        (2048, 32, True, 4, 32),
    ]:
        problem = (
            *_mlp(width, depth, stacked),
            jax.random.normal(jax.random.key(1), (k * micro, width)),
        )
        ours, *peers = (
            h.contender(name, "gated_adamw", k, *problem)
            for name in ("make_step", "MultiSteps", "microbatch")
        )
        own, *times = h.race(ours.run, *(peer.run for peer in peers), seconds=1.5, rounds=3)
        h.row(
            f"{h.size(problem[1]):,}",
            f"{depth} {'stacked' if stacked else 'listed'}",
            k,
            micro,
            *(
                f"{t / own:.2f}×, {ours.bytes / p.bytes:.2f}"
                for t, p in zip(times, peers, strict=True)
            ),
            f"{ours.compile_seconds:.1f} ({peers[0].compile_seconds:.1f})",
        )


def nnx_optimizer():
    """A training window through `nnx.Optimizer`, K = 8: speed-up over MultiSteps."""
    from flax import nnx

    @nnx.jit(donate_argnums=(0, 1))
    def train(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))

    def window(width, tx):
        model = nnx.Sequential(*(nnx.Linear(width, width, rngs=nnx.Rngs(i)) for i in range(8)))
        optimizer, x = nnx.Optimizer(model, tx, wrt=nnx.Param), jnp.ones((16, width))

        def run():
            for _ in range(8):
                train(model, optimizer, x)
            jax.block_until_ready(nnx.state(model))

        return run

    h.header("Parameters", *(f"`{name}`" for name in METHODS))
    for width in (32, 1024):
        cells = []
        for make, plain in (steps.METHODS[name] for name in METHODS):
            ours, theirs = h.race(window(width, make(8)), window(width, optax.MultiSteps(plain, 8)))
            cells.append(f"{theirs / ours:.2f}×")
        h.row(f"{8 * width * (width + 1):,}", *cells)


def frameworks():
    """A window in each framework, K = 4: ms, and the speed-up over each of its other loops."""
    import frameworks as loops

    def timed(make, batch):
        current = {how: make(how) for how in ("accumax", "MultiSteps", "plain")}
        count = h.size(current["plain"].weights(*current["plain"].carry))

        def run(how):
            current[how] = current[how].window(batch)
            jax.block_until_ready(current[how].carry)

        own, *others = h.race(*(functools.partial(run, how) for how in current), seconds=1.5)
        return f"{count:,}", h.ms(own), *(f"{other / own:.2f}×" for other in others)

    def normal(*shape):
        return jax.random.normal(jax.random.key(0), shape)

    h.header("Loop", "Parameters", "accumax", "MultiSteps", "The big batch, plainly")
    for width in (64, 512):
        h.row(
            "Linen",
            *timed(functools.partial(loops.linen_loop, width=width, depth=8), loops.texts(32)),
        )
    with jax.set_mesh(jax.make_mesh((1, 1), ("data", "model"))):
        for width in (64, 1024):
            h.row(
                "NNX",
                *timed(functools.partial(loops.nnx_loop, width=width, depth=4), normal(512, width)),
            )
    for width in (64, 1024):
        h.row(
            "Equinox",
            *timed(functools.partial(loops.equinox_loop, width=width, depth=8), normal(512, 17)),
        )
