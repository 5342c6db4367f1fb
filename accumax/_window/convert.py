"""Moving a running job between optax and accumax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Tree, cast_like, find, map_nodes
from accumax._window.method import Stages
from accumax._window.state import Fields, WindowState, pack, unpack
from accumax._window.window import Window


def from_optax(
    tx: optax.GradientTransformation, optax_state: optax.OptState, params: Tree
) -> WindowState:
    """The state with which `tx` continues a job that optax has run so far.

    Moments, schedule counts and the pending gradients of an `optax.MultiSteps` all carry over.
    `tx` must have the same members in the same order as the optax pipeline, however they nest.

    Example:
        >>> import accumax, optax
        >>> adam = optax.adam(0.1)
        >>> _, running = adam.update(1.0, adam.init(0.0))
        >>> state = accumax.from_optax(accumax.gated_adam(0.1, every=8), running, 0.0)
        >>> print(accumax.progress(state).step)
        1
    """
    window = _window(tx)
    method = window.method
    state = unpack(window.init(params))
    multi, plain = _unwrap(optax_state)
    stages = _transplant(plain, jax.eval_shape(lambda: _plain(window, state)))
    buffer, optimizer = method.from_plain(stages.optimizer, state.buffer, state.stages.optimizer)
    counts = [x for path, x in _named(plain) if path and path[-1] == ".count"]
    step = multi.gradient_step if multi else counts[0] if counts else 0
    new = window.open(state._replace(step=jnp.asarray(step)))
    if multi and (pending := int(multi.mini_step)):
        if not method.linear:
            raise ValueError(
                f"{method.name} needs each micro-gradient, and MultiSteps kept only the mean of "
                f"{pending}. Finish the window first."
            )
        length = jnp.maximum(new.length, pending + 1)
        buffer = optax.tree.add_scale(buffer, pending / length, cast_like(multi.acc_grads, buffer))
        new = new._replace(
            micro_step=multi.mini_step, weight=multi.mini_step, length=length, total=length
        )
    new = new._replace(buffer=buffer, stages=stages._replace(optimizer=optimizer))
    return _copy(pack(cast_like(new, state)))


def to_optax(
    tx: optax.GradientTransformation, state: WindowState, like: optax.OptState
) -> optax.OptState:
    """The state with which optax continues a job that `tx` has run so far.

    `like` is any state of the optax pipeline, such as its `init(params)`. Inside a window it must
    be that of an `optax.MultiSteps` with the same K, which takes over the pending gradients.

    Example:
        >>> import accumax, optax
        >>> tx = accumax.gated_sgd(0.1, every=1, momentum=0.5)
        >>> _, state = tx.update(2.0, tx.init(0.0))
        >>> print(accumax.to_optax(tx, state, optax.sgd(0.1, 0.5).init(0.0))[0].trace)
        2.0
    """
    window = _window(tx)
    fields = window.reopen(unpack(state), None)
    multi, plain = _unwrap(like)
    pending = int(fields.micro_step)
    if pending and not (multi and window.method.linear and fields.weight == pending):
        raise ValueError(
            f"The state is {pending} micro-batches into a window, whose gradients would be lost. "
            "Finish the window first. Only `optax.MultiSteps` can take over an open window, and "
            "only an unweighted one of `accumulate` or of a gated method that is no estimator."
        )
    start = fields._replace(buffer=optax.tree.zeros_like(fields.buffer)) if pending else fields
    filled = _transplant(_plain(window, start), plain)
    if multi is None:
        return _copy(filled)

    if pending:
        mean = optax.tree.scale(fields.total / pending, fields.buffer)
    else:
        mean = optax.tree.zeros_like(multi.acc_grads)

    def wrap(node: Any, inner: Any) -> Any:
        if not isinstance(node, optax.MultiStepsState):
            return inner
        return node._replace(
            mini_step=fields.micro_step,
            gradient_step=fields.step,
            inner_opt_state=inner,
            acc_grads=cast_like(mean, node.acc_grads),
        )

    return _copy(
        jax.tree.map(wrap, like, filled, is_leaf=lambda x: isinstance(x, optax.MultiStepsState))
    )


def _window(tx: optax.GradientTransformation) -> Window:
    if window := Window.of(tx):
        return window
    raise ValueError(
        "`tx` must come straight from an accumax factory or `accumax.chain`. "
        "If it is wrapped, convert the inner transformation and its part of the state."
    )


def _copy(state: Tree) -> Tree:
    """Both states must survive the other's donation."""
    return jax.tree.map(jnp.copy, state)


def _plain(window: Window, state: Fields) -> Stages:
    optimizer = window.method.to_plain(state.buffer, state.stages.optimizer)
    return state.stages._replace(optimizer=optimizer)


def _unwrap(state: optax.OptState) -> tuple[Any, optax.OptState]:
    """The `MultiStepsState` in `state`, if any, and `state` with its inner state in its place."""
    found = find(state, optax.MultiStepsState)
    if len(found) > 1:
        raise ValueError(f"The state holds {len(found)} MultiSteps. Convert each on its own.")
    plain = map_nodes(lambda multi: multi.inner_opt_state, state, optax.MultiStepsState)
    return (found[0] if found else None), plain


def _named(state: Tree) -> list[tuple[tuple[str, ...], Any]]:
    """The leaves under names that do not depend on how chains nest."""
    leaves = jax.tree.leaves_with_path(tuple(state) if isinstance(state, Stages) else state)
    return [
        (tuple(str(k) for k in path if not isinstance(k, jax.tree_util.SequenceKey)), leaf)
        for path, leaf in leaves
    ]


def _transplant(source: Tree, target: Tree) -> Tree:
    """The arrays of `source` in the structure and dtypes of `target`."""
    have, want = (
        [f"{''.join(path)} {jnp.shape(x)}" for path, x in _named(tree)] + ["nothing"]
        for tree in (source, target)
    )
    for found, needed in zip(have, want, strict=False):
        if found != needed:
            raise ValueError(
                f"The two pipelines keep different state: found {found} where {needed} belongs. "
                "Give both the same members in the same order, and a schedule in both or neither."
            )
    return cast_like(
        jax.tree.unflatten(jax.tree.structure(target), jax.tree.leaves(source)), target
    )
