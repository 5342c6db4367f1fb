"""The library's headline figures. K = 8, float32, and a global-norm clip before AdamW."""

import jax.numpy as jnp

from accumax.slm.model import Compute
from benchmarks import harness as h

FUSED = ("gated_adamw", "accumulate(adamw)", "gated_sgd")


def memory():
    """Bytes per parameter of a step: SmolLM2-135M's shape, rematerialised, 256 tokens at a time."""
    params, loss = h.language_model(h.SMOLLM2, Compute(remat=True), abstract=True)
    problem = loss, params, h.tokens(8, 256)
    h.header("Method", "accumax", "MultiSteps", "microbatch", "Of MultiSteps")
    for name in FUSED:
        make, plain = h.METHODS[name]
        steps = (
            h.fused(make(8), *problem),
            *(f(plain, 8, *problem) for f in (h.multisteps, h.microbatch)),
        )
        per_parameter = [f"{step.bytes / h.size(params):.1f}" for step in steps]
        h.row(f"`{name}`", *per_parameter, f"{steps[0].bytes / steps[1].bytes:.2f}×")


def streaming():
    """Milliseconds for a window of `update` and `apply_updates`: 14M parameters in 48 leaves."""
    shapes = [(384, 1536), (1536, 384), (384, 1536), (384,), (1536,), (384,)] * 8
    params = [jnp.full(shape, 0.01, jnp.float32) for shape in shapes]
    h.header("Method", "accumax", "MultiSteps", "Speed-up")
    for name in h.METHODS:
        (ours, theirs), _ = h.stream_race(name, 8, params)
        h.row(f"`{name}`", h.ms(ours), h.ms(theirs), f"{theirs / ours:.1f}×")


def window():
    """Milliseconds for a whole training window: 10M parameters, 96 tokens a micro-batch."""
    params, loss = h.language_model(h.TEN_MILLION)
    problem = loss, params, h.tokens(8, 96)
    h.header("Method", "accumax", "MultiSteps", "microbatch", "Over MultiSteps", "Over microbatch")
    for name in FUSED:
        make, plain = h.METHODS[name]
        steps = (
            h.fused(make(8), *problem),
            *(f(plain, 8, *problem) for f in (h.multisteps, h.microbatch)),
        )
        times = h.race(*(step.run for step in steps), seconds=10)
        h.row(f"`{name}`", *map(h.ms, times), *(f"{t / times[0]:.2f}×" for t in times[1:]))
