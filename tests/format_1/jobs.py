"""The jobs stored here. This script wrote their states, with accumax 0.1 (commit 7ad588b)."""

import pickle
from pathlib import Path

import jax
import numpy as np
import optax

import accumax

HERE = Path(__file__).parent
K, CALLS = 3, 15
# Before the first window, inside one, just after an update, and after a window of no weight.
STOPS = {"start": 0, "inside": 7, "updated": 9, "emptied": 12}
RATE, CLIP = optax.linear_schedule(0.1, 0.02, 5), optax.clip_by_global_norm(1.0)
FROZEN = optax.partition({0: optax.adam(RATE), 1: optax.set_to_zero()}, {"w": 0, "b": 1})
PARAMS = {"w": np.ones((3, 4), np.float32), "b": np.ones(4, np.float32)}


def jobs():
    """Each accumulating transformation, with the plain one that it follows if there is one."""
    adamw, plateau = optax.adamw(RATE), optax.contrib.reduce_on_plateau(patience=1)
    return {
        "accumulate": (accumax.accumulate(optax.chain(CLIP, adamw), K), optax.chain(CLIP, adamw)),
        "frozen": (accumax.accumulate(FROZEN, K), FROZEN),
        "value": (
            accumax.chain(accumax.gated_sgd(RATE, K), plateau),
            optax.chain(optax.sgd(RATE, 0.9), plateau),
        ),
        "gated_ema": (
            accumax.gated_sgd(None, K, ema=True),
            optax.ema(0.9, debias=False),
        ),
        "gated_muon": (accumax.gated_muon(RATE, K), optax.contrib.muon(RATE, nesterov=False)),
        "gated_adamw": (accumax.gated_adamw(RATE, K), adamw),
        "clipped": (accumax.chain(CLIP, accumax.gated_adamw(RATE, K)), optax.chain(CLIP, adamw)),
        "enlarged": (
            accumax.chain(optax.scale(50.0), accumax.gated_adam(RATE, K)),
            optax.chain(optax.scale(50.0), optax.adam(RATE)),
        ),
        "wrapped": (
            optax.apply_if_finite(optax.inject_hyperparams(accumax.gated_adam)(0.1, K, b1=0.8), 2),
            optax.adam(0.1, b1=0.8),
        ),
        "every_call": (accumax.gated_adam(RATE, 1), None),
        "mean_of_squares": (accumax.gated_adam(RATE, K, second_moment="mean_of_squares"), None),
        "sum_of_squares": (accumax.gated_adam(RATE, K, second_moment="sum_of_squares"), None),
        "lazy": (accumax.lazy(optax.adam(RATE), K), None),
    }


def gradient(call):
    rng = np.random.default_rng(call)
    return {name: np.float32(rng.normal(0.3, 1, x.shape)) for name, x in sorted(PARAMS.items())}


def weight(call):
    return 0.0 if call // K == 3 else 1.0 + call % K


def value(call):
    return np.float32(call % 5)


def run(name, update, params, state, start, stop):
    for call in range(start, stop):
        total = sum(weight(call // K * K + i) for i in range(K))
        weights = {"weight": weight(call), "total_weight": total}
        weights = {} if name in ("lazy", "every_call") else weights
        updates, state = update(gradient(call), state, params, value=value(call), **weights)
        params = optax.apply_updates(params, updates)
    return params, state


if __name__ == "__main__":
    import flax.serialization
    import orbax.checkpoint as ocp

    stored = {}
    for name, (tx, _) in jobs().items():
        update, point, done = jax.jit(tx.update), (PARAMS, tx.init(PARAMS)), 0
        for stop, calls in (STOPS | {"end": CALLS}).items():
            point, done = run(name, update, *point, done, calls), calls
            stored[name, stop] = jax.device_get(point)
    (HERE / "states.pickle").write_bytes(pickle.dumps(stored))
    state = stored["clipped", "inside"][1]
    (HERE / "clipped.msgpack").write_bytes(flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(HERE.absolute() / "clipped.orbax", state)
