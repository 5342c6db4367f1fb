"""Refusing optax pipelines in which a streaming window cannot give the big batch.

Whatever stands around a window runs on every micro-step. That is harmless for a constant scale, and
wrong for a schedule. To tell which, the whole pipeline is tried once on tiny arrays, with each
window in it standing idle as it does between updates. The pipeline must then return zeros, keep no
state that its updates depend on, and hand the window something whose mean is the mean.
"""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accumax._trees import Tree, find, is_inexact, is_key, is_number, is_traced, map_nodes
from accumax._window.callers import Caller, outermost_optax_update
from accumax._window.state import WindowState
from accumax._xla.eager import is_array
from accumax._xla.graph import Graph
from accumax._xla.jaxprs import influences

_MODE: ContextVar[str] = ContextVar("mode", default="checking")
# The pipelines that have passed. Each entry keeps alive the objects whose ids are in its key.
_PASSED: dict[Any, Caller] = {}
_MOST_REMEMBERED = 64
# Far above any clip, and far below float32's overflow when squared.
_HUGE = 1e9


@contextlib.contextmanager
def mode(name: str) -> Iterator[None]:
    """Windows stand idle while "probing", and run in any pipeline while "unchecked"."""
    token = _MODE.set(name)
    try:
        yield
    finally:
        _MODE.reset(token)


def is_probing() -> bool:
    return _MODE.get() == "probing"


def idle(grads: Tree, state: WindowState, *, listens: bool) -> tuple[Tree, WindowState]:
    """A micro-step that does not close. The state reports the sum of what the window was given."""
    numbers = [g for g in jax.tree.leaves(grads) if is_inexact(g)]
    heard = sum(jnp.sum(g.real) for g in numbers) if listens else 0
    zeros = jax.tree.map(jnp.zeros_like, grads)
    return zeros, state._replace(amounts=jnp.full_like(state.amounts, heard))


def check() -> None:
    """Raises or warns if the optax pipeline that is calling would not give the big batch."""
    if _MODE.get() != "checking" or not (caller := outermost_optax_update()):
        return
    closure = tuple(id(cell.cell_contents) for cell in caller.update.__closure__ or ())
    key = caller.update.__code__, closure, jax.tree.structure(caller.arguments[1])
    if key in _PASSED:
        return
    fault, clips = _examine(caller)
    if fault:
        raise ValueError(f"{fault} {_remedy(caller)}")
    _PASSED[key] = caller._replace(arguments=(None, None, None), extras={})
    if len(_PASSED) > _MOST_REMEMBERED:
        del _PASSED[next(iter(_PASSED))]
    if clips:
        warnings.warn(
            "A clip or another nonlinear optax member stands ahead of accumax, so it acts on each "
            "micro-gradient and the result is not the big batch's. To have it act on the window's "
            "mean, write `accumax.chain(clip, accumax.accumulate(optimizer, every))`.",
            stacklevel=3,
        )


def _examine(caller: Caller) -> tuple[str | None, bool]:
    """What is wrong with the pipeline, if anything, and whether it clips micro-gradients."""
    if any(map(is_key, jax.tree.leaves(_outside(caller.arguments[1])))):
        return "An optax member outside accumax would draw noise on every micro-step.", False
    for side in (2, None):  # A member that holds arrays of the true shapes needs those.
        # The probe is ours, not the user's: if it cannot run, the user's call still may.
        with contextlib.suppress(Exception):
            return _probe(caller, side)
    return None, False


def _probe(caller: Caller, side: int | None) -> tuple[str | None, bool]:
    arrays = {name: x for name, x in caller.extras.items() if is_array(x)}

    def update(grads: Tree, state: Tree, params: Tree, arrays: Tree) -> tuple[Tree, Tree]:
        return caller.update(grads, state, params, **caller.extras | arrays)

    grads, *rest = args = jax.tree.map(lambda x: _stand_in(x, side), (*caller.arguments, arrays))
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.core.eval_context(), no_mesh, jax.debug_nans(False):
        with mode("probing"):
            graph = Graph(update, *args)
        graph.constants = {
            value: _stand_in(x, None) if is_traced(x) else x for value, x in graph.constants.items()
        }
        graph.operations = graph.needed(jax.tree.leaves(graph.outputs))  # Leaves out any printing.
        runs = [
            jax.device_get(graph(jax.tree.map(lambda g, f=f: np.float32(f) * g, grads), *rest))
            for f in (1, _HUGE, -0.2 * _HUGE, 0.4 * _HUGE)
        ]
    updates, state = runs[0]

    moved = jax.tree.map(lambda a, b: not np.array_equal(a, b), *map(_outside, (state, rest[0])))
    if any(jax.tree.leaves(moved)):
        with mode("unchecked"):
            true_grads, true_state, params = caller.arguments
            read = influences(lambda s: update(true_grads, s, params, arrays)[0], true_state)
        both = jax.tree.map(lambda a, b: a and b, moved, _outside(read))
        for path in (path for path, found in jax.tree.leaves_with_path(both) if found):
            return (
                f"An optax member outside accumax would advance `state{jax.tree_util.keystr(path)}`"
                " on every micro-step, K times too fast."
            ), False
    # `masked` passes the gradients of the other leaves through, which is as the user has written.
    if any(np.any(u != 0) and np.any(u != 0.5) for u in jax.tree.leaves(updates)):
        return (
            "An optax member outside accumax, such as weight decay or a plain optimizer, would "
            "move the parameters on every micro-step, K times per window."
        ), False
    high, low, mean = (np.array([w.amounts[0] for w in find(s, WindowState)]) for _, s in runs[1:])
    return None, bool(np.any(abs(high + low - 2 * mean) > 1e-2 * (abs(high) + abs(low))))


def _outside(state: Tree) -> Tree:
    return map_nodes(lambda _: None, state, WindowState)


def _stand_in(x: Any, side: int | None) -> np.ndarray:
    """Halves for floats and zeros for the rest, at most `side` long on each axis."""
    shape = [min(n, side or n) for n in jnp.shape(x)]
    if is_inexact(x) or not is_number(x):
        return np.full(shape, 0.5, np.float32)
    return np.zeros(shape, jax.typeof(x).dtype)


def _remedy(caller: Caller) -> str:
    wrapper = caller.update.__code__.co_qualname.partition(".")[0]
    if wrapper in ("chain", "named_chain"):
        return (
            "Write `accumax.chain(...)` in place of `optax.chain(...)`, or wrap the whole "
            "pipeline: `accumax.accumulate(optax.chain(...), every)`."
        )
    return (
        f"Put `{wrapper}` inside, around the plain optimizer: "
        f"`accumax.accumulate({wrapper}(...), every)`."
    )
