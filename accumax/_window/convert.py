"""Moving a running job between optax and accumax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Tree, cast_like, find, is_absent, map_nodes, scaled, widened
from accumax._window.state import Fields, Stages, WindowState, as_fields, as_state
from accumax._window.storage import as_plain, stored_like
from accumax._window.window import Window, window_of


def from_optax(
    tx: optax.GradientTransformation,
    optax_state: optax.OptState,
    params: Tree,
    *,
    use_grad_mean: bool = True,
) -> WindowState:
    """The state with which `tx` continues a job that optax has run so far.

    Moments, schedule counts and the pending gradients of an `optax.MultiSteps` all carry over.
    `tx` must have the same members in the same order as the optax pipeline, however they nest.
    Pass the `use_grad_mean` of the `MultiSteps`: its state does not say whether it holds a sum.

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
    state = as_fields(window.init(params))
    multi, plain = _unwrap(optax_state)
    stages = _transplant(plain, jax.eval_shape(lambda: _plain(window, state)))
    buffer, optimizer = method.from_plain(stages.optimizer, state)
    ends = stored_like((stages.before, stages.after), (state.stages.before, state.stages.after))
    counts = [x for path, x in _named(plain) if path and path[-1] == ".count"]
    step = multi.gradient_step if multi else counts[0] if counts else 0
    new = state._replace(
        step=jnp.asarray(step), buffer=buffer, stages=Stages(ends[0], optimizer, ends[1])
    )
    if multi and (pending := int(multi.mini_step)):
        if not method.adds_parts:
            raise ValueError(
                f"{method.name} needs each micro-gradient, and MultiSteps kept only the mean of "
                f"{pending}. Finish the window first."
            )
        length = jnp.maximum(window.opened(new).length, pending + 1)
        opened = window.opened(new, total=length)
        new = opened._replace(buffer=method.reopen(new, opened, None))
        held = jax.tree.map(
            lambda b, g: b if is_absent(b) else widened(g),
            new.buffer,
            multi.acc_grads,
            is_leaf=is_absent,
        )
        factor = (pending if use_grad_mean else 1) / new.unit
        buffer = optax.tree.add(new.buffer, scaled(factor, held))
        new = new._replace(
            micro_step=multi.mini_step, weight=multi.mini_step, length=length, buffer=buffer
        )
    return _copy(as_state(cast_like(new, state)))


def to_optax(
    tx: optax.GradientTransformation,
    state: WindowState,
    like: optax.OptState,
    *,
    use_grad_mean: bool = True,
) -> optax.OptState:
    """The state with which optax continues a job that `tx` has run so far.

    `like` is any state of the optax pipeline, such as its `init(params)`. Inside a window it must
    be that of an `optax.MultiSteps` with the same K, which takes over the pending gradients.
    `use_grad_mean` is that of the `MultiSteps`.

    Example:
        >>> import accumax, optax
        >>> tx = accumax.gated_sgd(0.1, every=1, momentum=0.5)
        >>> _, state = tx.update(2.0, tx.init(0.0))
        >>> print(accumax.to_optax(tx, state, optax.sgd(0.1, 0.5).init(0.0))[0].trace)
        2.0
    """
    window = _window(tx)
    fields = as_fields(state)
    multi, plain = _unwrap(like)
    pending = int(fields.micro_step)
    if pending and not (multi and window.method.adds_parts and fields.weight == pending):
        raise ValueError(
            f"The state is {pending} micro-batches into a window, whose gradients would be lost. "
            "Finish the window first. Only `optax.MultiSteps` can take over an open window, and "
            "only an unweighted one of `accumulate` or of a gated method that is no estimator."
        )
    start = fields._replace(buffer=optax.tree.zeros_like(fields.buffer)) if pending else fields
    filled = _transplant(_plain(window, start), plain)
    if multi is None:
        return _copy(filled)

    factor = fields.unit / pending if pending and use_grad_mean else fields.unit
    held = jax.tree.map(
        lambda g, b: jnp.zeros_like(g) if is_absent(b) else scaled(factor, b).astype(g.dtype),
        multi.acc_grads,
        fields.buffer if pending else jax.tree.map(lambda _: None, multi.acc_grads),
    )

    def wrap(node: Any, inner: Any) -> Any:
        if not isinstance(node, optax.MultiStepsState):
            return inner
        return node._replace(
            mini_step=fields.micro_step,
            gradient_step=fields.step,
            inner_opt_state=inner,
            acc_grads=held,
        )

    return _copy(
        jax.tree.map(wrap, like, filled, is_leaf=lambda x: isinstance(x, optax.MultiStepsState))
    )


def _window(tx: optax.GradientTransformation) -> Window:
    if window := window_of(tx):
        return window
    raise ValueError(
        "`tx` must come straight from an accumax factory or `accumax.chain`. "
        "If it is wrapped, convert the inner transformation and its part of the state."
    )


def _copy(state: Tree) -> Tree:
    """Both states must survive the other's donation."""
    return jax.tree.map(jnp.copy, state)


def _plain(window: Window, state: Fields) -> Stages:
    optimizer = window.method.to_plain(state)
    return Stages(as_plain(state.stages.before), optimizer, as_plain(state.stages.after))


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
