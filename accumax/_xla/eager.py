"""Calling a step outside `jit`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from accumax._trees import Tree, is_traced

_PROGRAMS_KEPT = 8


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def split_arrays(tree: Tree) -> tuple[list[Any], Callable[[list[Any]], Tree]]:
    """The arrays of `tree`, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, x in enumerate(leaves) if is_array(x)]

    def rebuild(arrays: list[Any]) -> Tree:
        given = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])

    return [leaves[i] for i in places], rebuild


def compiled_when_eager(fn: Callable[..., Tree]) -> Callable[..., Tree]:
    """`fn`, which outside `jit` is traced on every call but compiled only when its program changes.

    Left alone, its loops would be compiled on every call. Under a `jit` of ours, it would keep the
    Python values that it saw first, such as a rate that the caller has since changed.
    """
    programs: dict[Any, Any] = {}

    def call(*args: Tree) -> Tree:
        arrays, rebuild = split_arrays(args)
        if jax.config.jax_disable_jit or any(map(is_traced, arrays)):
            return fn(*args)
        traced: Any
        traced, shapes = jax.make_jaxpr(lambda xs: fn(*rebuild(xs)), return_shape=True)(arrays)
        run: Any = jax.jit(partial(jax.core.eval_jaxpr, traced.jaxpr))
        operands = list(traced.consts), *arrays
        if not any(map(is_traced, traced.consts)):
            lowered = run.lower(*operands)
            # A program's text does not say which Python function a callback calls.
            if "callback" not in (text := lowered.as_text()):
                key = text, *(getattr(x, "sharding", None) for x in jax.tree.leaves(operands))
                run = programs[key] = programs.pop(key, None) or lowered.compile()
                if len(programs) > _PROGRAMS_KEPT:
                    del programs[next(iter(programs))]
        return jax.tree.unflatten(jax.tree.structure(shapes), run(*operands))

    return call
