"""The library's headline timings. K = 8, float32, and a global-norm clip before AdamW."""

import jax
import jax.numpy as jnp
import optax
import steps
from transformer import Transformer

import accumax
from benchmarks import harness as h


def _models():
    """Three transformers of 10M parameters, as `(params, loss)`."""
    yield "the trainer's", h.language_model(h.TEN_MILLION)
    for name, stacked in (("stacked", True), ("listed", False)):
        model = Transformer(256, 384, 1024, 6, 6, 3, stacked)
        yield name, (model.random(), model.loss)


def streaming():
    """Milliseconds for a window of `update` and `apply_updates`: 14M parameters in 48 leaves."""
    shapes = [(384, 1536), (1536, 384), (384, 1536), (384,), (1536,), (384,)] * 8
    params = [jnp.full(shape, 0.01, jnp.float32) for shape in shapes]
    h.header("Method", "accumax", "MultiSteps", "Speed-up")
    for name in (
        "gated_adamw",
        "packed lamb",
        "accumulate(adamw)",
        "gated_sgd",
        "accumulate(muon)",
        "gated_muon",
    ):
        (ours, theirs), _ = h.stream_race(name, 8, params, seconds=1, rounds=3)
        h.row(f"`{name}`", h.ms(ours), h.ms(theirs), f"{theirs / ours:.1f}×")


def window():
    """Milliseconds for a whole training window: 10M parameters, 96 tokens a micro-batch."""
    h.header("Layers", "Method", "Interface", "accumax", "MultiSteps", "microbatch", "Speed-ups")
    for name, (params, loss) in _models():
        for method, ours in (
            ("gated_adamw", ("make_step", "make_micro_step", "streaming")),
            ("accumulate(adamw)", ("make_step",)),
            ("gated_sgd", ("make_step",)),
        ):
            interfaces = "MultiSteps", "microbatch", *ours
            runs = [
                h.contender(i, method, 8, loss, params, h.tokens(8, 96)).run for i in interfaces
            ]
            multi, micro, *times = h.race(*runs)
            for interface, t in zip(ours, times, strict=True):
                ratios = f"{multi / t:.2f}×, {micro / t:.2f}×"
                h.row(name, f"`{method}`", f"`{interface}`", *map(h.ms, (t, multi, micro)), ratios)


def _compare(name, fns, params, batch):
    compiled = [jax.jit(fn).lower(params, batch).compile() for fn in fns]
    runs = [lambda c=c: jax.block_until_ready(c(params, batch)) for c in compiled]
    times, sizes = (
        h.race(*runs),
        (accumax.step_memory(c) / h.size(params) for c in compiled),
    )
    h.row(name, *(f"{h.ms(t)} ms, {size:.1f}" for t, size in zip(times, sizes, strict=True)))


def gradients():
    """The loss and gradient of the same windows: time, and bytes per parameter."""
    h.header("Layers", "`value_and_grad`", "`optax.microbatch`", "`lax.map` by hand")
    for name, (params, loss) in _models():

        def by_hand(params, tokens, loss=loss):
            return jax.lax.map(jax.checkpoint(lambda x: loss(params, x)), tokens[:, None]).mean()

        fns = (
            accumax.value_and_grad(loss, micro_batch_size=1),
            optax.microbatch(
                jax.value_and_grad(loss), 1, 1, optax.microbatching.AccumulationType.MEAN
            ),
            jax.value_and_grad(by_hand),
        )
        _compare(name, fns, params, h.tokens(8, 96))


def coupled():
    """A step of AdamW on InfoNCE: 8M parameters, 128 texts of 16 tokens, 2 in a micro-batch."""
    names = {
        "big batch": "the big batch",
        "lax.map": "`lax.map` of `jax.checkpoint`",
        "microbatch": "`optax.microbatch` of `jax.checkpoint`",
        "map_batch": "`map_batch`",
        "make_step": "`map_batch` in `make_step`, with `gated_adamw`",
    }
    params, batch = steps.ENCODER.random(), h.tokens(128, 15)
    rivals = [h.Contender(*steps.coupled_step(name), params, [batch]) for name in names]
    h.header("Features from", "ms", "Bytes per parameter")
    for name, rival, t in zip(
        names.values(), rivals, h.race(*(r.run for r in rivals), rounds=3), strict=True
    ):
        h.row(name, h.ms(t), f"{rival.bytes / h.size(params):.1f}")
