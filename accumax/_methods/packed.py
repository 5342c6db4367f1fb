"""Any optax pipeline, with each of its Adam states in 4 bytes per parameter."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._methods.word import WIDTHS, PackedAdamState, pack
from accumax._trees import (
    Tree,
    differentiated,
    dtype_of,
    find,
    has_halves,
    is_inexact,
    is_traced,
    map_nodes,
    pruned,
    widened,
)
from accumax._window.state import WindowState
from accumax._xla.eager import init_in_one_program
from accumax._xla.graph import Graph, Value, is_cheap_branch

# Operations through which a moment stays a weighted mean of what it is made from.
_WEIGHING = frozenset({"add", "sub", "mul", "select_n", "convert_element_type", "pvary", "reshard"})
_SIZES = frozenset({"abs", "real", "conj"})


def pack_moments(
    inner: optax.GradientTransformation, bits: int = 32
) -> optax.GradientTransformationExtraArgs:
    """`inner`, with both moments of each Adam state in it kept in one word of 32 bits, or fewer.

    That frees the 4 bytes per parameter that an accumulator takes, so
    `accumulate(pack_moments(inner), every)` needs no more memory than `inner` alone. Each update
    unpacks the moments, runs `inner` unchanged in float32, and packs them again. At Adam's default
    β the update is within 0.2% of `inner`'s own. With `bits=24` it is within about 2%, and
    `bits=16` is an estimator.

    It finds Adam anywhere in `inner`: in AdamW, NAdam, RAdam, LAMB and Muon, and inside `chain`,
    `partition`, `masked`, `inject_hyperparams` and `apply_if_finite`. Float64 and complex leaves
    stay exact. It refuses a pipeline with no Adam state, and one that keeps other statistics in
    Adam's state, as Adamax and ADOPT do.

    Example:
        >>> import accumax, jax, jax.numpy as jnp, optax
        >>> pipeline = optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(1e-3))
        >>> tx = accumax.accumulate(accumax.pack_moments(pipeline), every=8)
        >>> sum(x.nbytes for x in jax.tree.leaves(tx.init(jnp.zeros(1000)))) // 1000
        8
    """
    if bits not in WIDTHS:
        raise ValueError(f"`pack_moments` takes `bits` of 32, 24 or 16, not {bits!r}.")
    return packed(inner, bits)


def packed(
    inner: optax.GradientTransformation, bits: int, steady: bool | None = None
) -> optax.GradientTransformationExtraArgs:
    """`steady` is what `is_steady` says of `inner`'s β, if that is known to be Adam."""
    inner = optax.with_extra_args_support(inner)

    def check(grads: Tree, plain: Tree, params: Tree, extras: dict[str, Any]) -> None:
        def step(grads: Tree, plain: Tree) -> Tree:
            return inner.update(grads, plain, params, **extras)[1]

        nonlocal steady
        if steady is None and jax.tree.leaves(grads):
            steady = _check_moments(Graph.of(step, grads, plain, unfolds=is_cheap_branch))

    def init(params: Tree) -> optax.OptState:
        params = widened(params)
        plain = inner.init(params)
        _check_state(plain)
        try:
            check(differentiated(params), plain, params, {"value": jnp.zeros([])})
        except _NotAdam as error:
            raise ValueError(str(error)) from None
        except Exception:  # `inner` needs arguments that only `update` has, so that will check.
            pass
        age = jnp.zeros([], jnp.int32)
        return map_nodes(
            lambda s: pack(s, age, bits, adapts=not steady), plain, optax.ScaleByAdamState
        )

    def update(
        updates: Tree, state: optax.OptState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, optax.OptState]:
        def repack(old: Any, new: Any) -> Any:
            return old.holding(new, adapts=not steady) if _is_packed(old) else new

        params, plain = (
            pruned(params, updates),
            map_nodes(lambda s: s.as_plain(), state, PackedAdamState),
        )
        grads, weights = widened(updates), widened(params)
        check(grads, plain, weights, extra_args)
        result, plain = inner.update(grads, plain, weights, **extra_args)
        if has_halves(updates):
            result = _typed_as_plain(result, inner, updates, params, extra_args)
        return result, jax.tree.map(repack, state, plain, is_leaf=_is_packed)

    return optax.GradientTransformationExtraArgs(lambda p: init_in_one_program(init, p), update)


def is_steady(b1: Any, b2: Any) -> bool:
    """Whether these β keep |m| / √v bounded, and so near the word's usual knee.

    Following the ratio takes another pass, so β that are traced are taken to be usual ones.
    """
    return is_traced(b1) or is_traced(b2) or bool(b1**2 < b2)


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedAdamState)


def _typed_as_plain(result: Tree, inner: Any, grads: Tree, params: Tree, extras: Any) -> Tree:
    """`result`, in the types that `inner` gives the updates of these gradients and parameters."""

    def guessed(g: jax.Array) -> jax.Array:
        return widened(g) if dtype_of(g) == jnp.float16 else g  # Its small updates would vanish.

    def plainly(grads: Tree, params: Tree) -> Tree:
        first = inner.init(jax.tree.map(guessed, grads) if params is None else params)
        return inner.update(grads, first, params, **extras)[0]

    try:
        types = jax.eval_shape(plainly, grads, params)
    except TypeError:  # `apply_if_finite` cannot run on mixed types, and so has no type of its own.
        types = grads if params is None else params
    return jax.tree.map(
        lambda u, t: u.astype(jnp.result_type(t)) if is_inexact(u) else u, result, types
    )


class _NotAdam(ValueError):
    pass


def _check_state(plain: optax.OptState) -> None:
    if find(plain, (WindowState, optax.MultiStepsState)):
        raise ValueError(
            "`pack_moments` would unpack the moments on every micro-step. Put it inside the "
            "accumulator: `accumax.accumulate(accumax.pack_moments(optimizer), every)`."
        )
    if not find(plain, optax.ScaleByAdamState):
        raise ValueError(
            "`pack_moments` found nothing to pack: the pipeline holds no `optax.ScaleByAdamState`. "
            "Leave it out: `accumax.accumulate(optimizer, every)`. For SGD with momentum, "
            "`accumax.gated_sgd` needs no accumulator."
        )


def _check_moments(graph: Graph) -> bool:
    """A word stores m relative to √v, so both must be means over the same gradients.

    The state's type does not prove that. So this reads from the traced update how each is made.
    Returns whether all are steady.
    """
    olds, news = (find(s, optax.ScaleByAdamState) for s in (graph.inputs[1], graph.outputs))
    steady, decays = True, _decays(graph)
    for old, new in zip(olds, news, strict=True):
        # Yogi's v does not decay, and may stay far above the gradients.
        pairs = zip(jax.tree.leaves(old.mu), jax.tree.leaves(old.nu), strict=True)
        steady &= all(
            nu in decays and is_steady(decays.get(mu, 0), decays[nu] or 1) for mu, nu in pairs
        )
        for mu, nu in zip(jax.tree.leaves(new.mu), jax.tree.leaves(new.nu), strict=True):
            if nu.aval.dtype != jnp.float32:  # It stays exact.
                continue
            squared = [x for value in _sources([nu], _WEIGHING | _SIZES) for x in _roots(value)]
            fault = None
            if not squared:
                fault = "its `nu` is no mean of squares, as in Adamax (`optax.adamax`, `adamaxw`)"
            elif not _sources(squared, _SIZES) & _sources([mu], _WEIGHING):
                fault = "its `mu` is no mean of gradients, as in ADOPT (`optax.contrib.adopt`)"
            elif new.count is old.count:
                fault = "it does not count its steps"
            if fault:
                raise _NotAdam(
                    f"`pack_moments` cannot pack a member that uses Adam's state: {fault}. Leave "
                    "it out: `accumax.accumulate(optimizer, every)`."
                )
    return steady


def _decays(graph: Graph) -> dict[Value, Any]:
    """For each array that is multiplied by a scalar, that scalar, or 0 if it is not written in."""
    products = (op.inputs for op in graph.operations if op.name == "mul")
    pairs = (pair for a, b in products for pair in ((a, b), (b, a)))
    return {x: graph.literal(factor) or 0 for x, factor in pairs if not factor.shape}


def _sources(values: list[Value], through: Collection[str]) -> set[Value]:
    """`values`, and the arrays of their size that they are made from by the operations named."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if value.operation and (value.operation.name in through or _power(value) == 1):
                pending += [x for x in value.operation.inputs if x.size == value.size]
    return found


def _roots(value: Value) -> list[Value]:
    """What `value` is the square of, if anything. That may be written `c·x·x`."""
    if value.operation and value.operation.name == "mul":
        left, right = (_sources([x], _SIZES | {"mul"}) for x in value.operation.inputs)
        return list(left & right)
    is_square = value.maker == "square" or _power(value) == 2
    return value.operation.inputs if value.operation and is_square else []


def _power(value: Value) -> int | None:
    return value.operation.params["y"] if value.operation and value.maker == "integer_pow" else None
