"""One contender on many leaves, in a process of its own: `python -m benchmarks.compiling WHO N`."""

import sys

import jax.numpy as jnp
import optax
import steps

from accumax.slm.train.machine import peak_bytes
from benchmarks import harness as h

if __name__ == "__main__":
    make, plain = steps.METHODS["gated_adamw"]
    tx = make(8) if sys.argv[1] == "accumax" else optax.MultiSteps(plain, 8)
    params = [jnp.full((20, 50), 0.01, jnp.float32)] * int(sys.argv[2])
    step = h.Contender(steps.applying(tx), tx, params, [params] * 8)
    cells = f"{step.bytes / 1e6:.0f}", f"{step.compile_seconds:.1f}", f"{peak_bytes() / 1e9:.2f}"
    h.row(sys.argv[2], sys.argv[1], h.ms(h.race(step.run, seconds=1)[0]), *cells)
