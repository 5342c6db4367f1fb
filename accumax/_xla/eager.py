"""Calling a step or an `init` outside `jit`."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from accumax._trees import Tree, is_traced, owners
from accumax._xla.graph import equations, inner_programs, jaxpr_of

_PROGRAMS_KEPT = 8
_FEWEST_TO_COMPILE = 2**18  # In parameters. For fewer, an `init` is not worth compiling.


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


def init_in_one_program(init: Callable[[Tree], Tree], params: Tree) -> Tree:
    """`init(params)`, without holding what it only passes through, such as unpacked moments."""
    arrays = jax.tree.leaves(params)
    is_eager = all(is_array(x) and not is_traced(x) for x in arrays)
    if not is_eager or sum(x.size for x in arrays) < _FEWEST_TO_COMPILE:
        return init(params)
    state = jax.eval_shape(init, params)
    shapes, structure = jax.tree.flatten(state)
    places = [
        arrays[i].sharding
        if i is not None and getattr(arrays[i], "committed", False) and arrays[i].shape == x.shape
        else None
        for x, i in zip(shapes, owners(state, params), strict=True)
    ]
    leaves = jax.jit(lambda p: jax.tree.leaves(init(p)), out_shardings=places, keep_unused=True)
    return jax.tree.unflatten(structure, leaves(params))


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
        run: Any = jax.jit(partial(jax.core.eval_jaxpr, jaxpr_of(traced)))
        operands = list(traced.consts), *arrays
        inner = _inner_constants(traced)
        if not any(map(is_traced, [*traced.consts, *inner])):
            lowered = run.lower(*operands)
            # A program's text does not say which Python function a callback calls.
            if "callback" not in (text := lowered.as_text()):
                places = (getattr(x, "sharding", None) for x in jax.tree.leaves(operands))
                key = text, *places, *map(_identity, inner)
                # The constants are kept too, so that no other array can come to have their ids.
                run, _ = programs[key] = programs.pop(key, None) or (lowered.compile(), inner)
                if len(programs) > _PROGRAMS_KEPT:
                    del programs[next(iter(programs))]
        return jax.tree.unflatten(jax.tree.structure(shapes), run(*operands))

    return call


def _inner_constants(program: Any) -> list[Any]:
    """The arrays that are compiled into a program, and that its text may leave out."""
    found = [x.val for x in jaxpr_of(program).outvars if isinstance(x, Literal)]
    for equation in equations(program):
        found += [x.val for x in equation.invars if isinstance(x, Literal)]
        for inner in inner_programs(equation):
            found += getattr(inner, "consts", ())
    return found


def _identity(constant: Any) -> Any:
    """A JAX array never changes, but one of NumPy's can."""
    if isinstance(constant, jax.Array):
        return id(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).digest()
