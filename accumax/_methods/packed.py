"""Any optax pipeline, with each of its Adam states in 4 bytes per parameter."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._methods.word import pack, packed_like, unpacked
from accumax._trees import Tree, differentiated, find, is_inexact, map_nodes, widened
from accumax._window.state import WindowState
from accumax._xla.graph import Graph, Value, is_cheap_branch

# Operations through which a moment stays a weighted mean of what it is made from.
_WEIGHING = frozenset({"add", "sub", "mul", "select_n", "convert_element_type", "pvary", "reshard"})
_SIZES = frozenset({"abs", "real", "conj"})


def pack_moments(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`inner`, with both moments of each Adam state in it kept in one 32-bit word.

    That frees the 4 bytes per parameter that an accumulator takes, so
    `accumulate(pack_moments(inner), every)` needs no more memory than `inner` alone. Each update
    unpacks the moments, runs `inner` unchanged in float32, and packs them again. At Adam's default
    β the update is within 0.2% of `inner`'s own.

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
    return packed(inner, known_adam=False)


def packed(
    inner: optax.GradientTransformation, *, known_adam: bool
) -> optax.GradientTransformationExtraArgs:
    inner = optax.with_extra_args_support(inner)
    checked = known_adam

    def check(grads: Tree, plain: Tree, params: Tree, extras: dict[str, Any]) -> None:
        nonlocal checked
        if not checked:

            def step(grads: Tree, plain: Tree) -> Tree:
                return inner.update(grads, plain, params, **extras)[1]

            _check_moments(Graph.of(step, grads, plain, unfolds=is_cheap_branch))
            checked = True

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
        return map_nodes(lambda s: pack(s, jnp.zeros([], jnp.int32)), plain, optax.ScaleByAdamState)

    def update(
        updates: Tree, state: optax.OptState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, optax.OptState]:
        grads, params, plain = widened(updates), widened(params), unpacked(state)
        check(grads, plain, params, extra_args)
        result, plain = inner.update(grads, plain, params, **extra_args)
        return _narrowed(result, updates), packed_like(plain, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _narrowed(result: Tree, grads: Tree) -> Tree:
    if isinstance(result, optax.LookaheadParams):
        return optax.LookaheadParams(*(_narrowed(part, grads) for part in result))
    return jax.tree.map(
        lambda g, u: u.astype(jax.typeof(g).dtype) if is_inexact(g) else u, grads, result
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


def _check_moments(graph: Graph) -> None:
    """A word stores m relative to √v, so both must be means over the same gradients.

    The state's type does not prove that. So this reads from the traced update how each is made.
    """
    olds, news = (find(s, optax.ScaleByAdamState) for s in (graph.inputs[1], graph.outputs))
    for old, new in zip(olds, news, strict=True):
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
