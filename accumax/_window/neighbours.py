"""Refusing optax pipelines in which a streaming window cannot give the big batch.

Whatever stands around a window runs on every micro-step. That is harmless for a constant scale, and
wrong for a schedule. To tell which, the whole pipeline is tried once on constant arrays, with each
window in it standing idle as it does between updates. The pipeline must then return zeros, keep no
state that its updates depend on, and hand the window something whose mean is the mean.
"""

import contextlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accumax._trees import Tree, find, is_inexact, is_key, is_number, is_traced, map_nodes
from accumax._window.callers import Caller, outermost_optax_update
from accumax._window.state import WindowState
from accumax._xla.eager import is_array
from accumax._xla.graph import Graph, influences, is_cheap_branch
from accumax._xla.uniform import run_uniform

# A JAX context, since `jit` must not answer a probe with a program that it traced outside one.
_MODE = jax.make_user_context("checking")
# The pipelines that have passed. Each entry keeps alive the objects whose ids are in its key.
_PASSED: dict[Any, Caller] = {}
_MOST_REMEMBERED = 64
# Far above any clip, and far below float32's overflow when squared.
_HUGE = 1e9


def mode(name: str) -> contextlib.AbstractContextManager[None]:
    """Windows stand idle while "probing", and run in any pipeline while "unchecked"."""
    return _MODE(name)


def is_probing() -> bool:
    return _MODE.value == "probing"


def idle(grads: Tree, state: WindowState, *, listens: bool) -> tuple[Tree, WindowState]:
    """A micro-step that does not close. The state reports the sum of what the window was given."""
    numbers = [g for g in jax.tree.leaves(grads) if is_inexact(g)]
    heard = sum(jnp.sum(g.real) for g in numbers) if listens else 0
    zeros = jax.tree.map(jnp.zeros_like, grads)
    return zeros, state._replace(amounts=jnp.full_like(state.amounts, heard))


def check() -> None:
    """Raises or warns if the optax pipeline that is calling would not give the big batch."""
    if _MODE.value != "checking" or not (caller := outermost_optax_update()):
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
    # The probe is ours, not the user's: if it cannot run, the user's call still may.
    with contextlib.suppress(Exception):
        return _probe(caller)
    return None, False


def _probe(caller: Caller) -> tuple[str | None, bool]:
    arrays = {name: x for name, x in caller.extras.items() if is_array(x)}

    def update(grads: Tree, state: Tree, params: Tree, arrays: Tree) -> tuple[Tree, Tree]:
        return caller.update(grads, state, params, **caller.extras | arrays)

    grads, *rest = jax.tree.map(_stand_in, args := (*caller.arguments, arrays))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), _stand_in(x).dtype), args)
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.core.eval_context(), no_mesh, jax.debug_nans(False):
        with mode("probing"):
            graph = Graph.of(update, *shapes, unfolds=is_cheap_branch)
        runs = [
            _run(graph, jax.tree.map(lambda g, f=f: np.float32(f) * g, grads), *rest)
            for f in (0, 1, _HUGE, -0.2 * _HUGE, 0.4 * _HUGE)
        ]
    (idle_updates, _), (updates, state) = runs[:2]

    moved = jax.tree.map(lambda a, b: bool(np.any(a != b)), *map(_outside, (state, rest[0])))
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
    moves = any(np.any(u != 0) and np.any(u != 0.5) for u in jax.tree.leaves(updates))
    if moves or any(np.any(abs(u) > 0) for u in jax.tree.leaves(idle_updates)):
        return (
            "An optax member outside accumax, such as weight decay or a plain optimizer, would "
            "move the parameters on every micro-step, K times per window."
        ), False
    high, low, mean = (np.array([w.amounts for w in find(s, WindowState)]) for _, s in runs[2:])
    return None, bool(np.any(abs(high + low - 2 * mean) > 1e-2 * (abs(high) + abs(low))))


def _outside(state: Tree) -> Tree:
    return map_nodes(lambda _: None, state, WindowState)


def _stand_in(x: Any) -> np.ndarray:
    """One scalar for a whole array: a half for floats, and zero for the rest."""
    if is_inexact(x) or not is_number(x):
        return np.full((), 0.5, np.float32)
    return np.zeros((), jax.typeof(x).dtype)


def _run(graph: Graph, *args: Tree) -> Tree:
    """The graph's results, in no more memory than scalars take. Any printing is left out."""
    known = {value: _stand_in(x) if is_traced(x) else x for value, x in graph.known(*args).items()}
    for operation in graph.needed(jax.tree.leaves(graph.outputs)):
        results = run_uniform(operation, [known[x] for x in operation.inputs])
        known.update(zip(operation.outputs, results, strict=True))
    return jax.device_get(jax.tree.map(known.__getitem__, graph.outputs))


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
