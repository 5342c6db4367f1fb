"""From a call on a whole model to one on trees of arrays, and back.

Each function here takes one layer off a `Problem`, and says how to put it on the outcome again.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._step import nnx
from accumax._step.job import Outcome
from accumax._step.objective import STATISTICS, Inputs, Objective, has_statistics
from accumax._step.replicas import Replicas
from accumax._step.split import Split, explicit_devices
from accumax._trees import Tree, differentiated, find, is_absent, is_inexact, is_number, owners
from accumax._xla.eager import is_array


class Problem(NamedTuple):
    """A call of a step. With no `state`, the outcome's `params` are gradients."""

    objective: Objective
    inputs: Inputs
    params: Tree
    state: Tree = None
    restore: Callable[[Outcome], Outcome] = lambda outcome: outcome

    def within(self, restore: Callable[[Outcome], Outcome], **changes: Any) -> "Problem":
        return self._replace(restore=lambda outcome: self.restore(restore(outcome)), **changes)


def on_arrays(problem: Problem, size: int, wrt: Any = None) -> Problem:
    """The same problem with only arrays as parameters, for micro-batches of `size`."""
    is_module = nnx.is_object(problem.params)
    problem = _without_objects(problem, size, wrt)
    return _without_frozen(_without_statistics(problem), None if is_module else wrt)


def is_train_state(x: Any) -> bool:
    return all(hasattr(x, name) for name in ("params", "opt_state", "apply_gradients"))


def taking_any_model(
    step: Callable[..., Outcome], has_state: bool
) -> Callable[..., tuple[Any, ...]]:
    """`step(params, state, batch, ...)`, which also takes a `TrainState` for the first two."""

    @functools.wraps(step)  # `donate_argnames` reads the signature.
    def call(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if args and is_train_state(train := args[0]):
            outcome = step(train.params, train.opt_state, *args[1:], **kwargs)
            new = {"params": outcome.params, "opt_state": outcome.state, "step": train.step + 1}
            result: Any = train.replace(**new), outcome.metrics
        else:
            outcome = step(*args, **kwargs)
            result = outcome.params, outcome.state, outcome.metrics
        return (*result, outcome.model_state) if has_state else result

    return call


def _without_objects(problem: Problem, size: int, wrt: Any) -> Problem:
    """What a loss writes to NNX's objects passes from each micro-batch to the next, as a state."""
    objective, inputs, model, optimizer, _ = problem
    wrt = _trained_variables(model, optimizer, wrt)
    is_trained = wrt is not None
    objects = nnx.Objects((model if is_trained else None, inputs.args, inputs.kwargs), wrt)
    if not objects.objects:
        return problem

    def loss_fn(params: Tree, batch: Tree, rest: Tree, values: Any, **own: Any) -> Any:
        state, earlier = own.pop("model_state", (None, {}))
        trained = objects.numbered(params) if is_trained else {}
        # A parameter that the loss has written to keeps that value, and still gets its gradient.
        moved = {
            i: earlier[i] + (x - jax.lax.stop_gradient(x))
            for i, x in trained.items()
            if i in earlier
        }

        def run(tree: Tree) -> Any:
            module, args, kwargs = tree
            given = inputs._replace(args=args, kwargs=kwargs)
            return objective(module if is_trained else params, batch, given, own.get("key"), state)

        (loss, (aux, state)), written = objects.call(run, rest, values | earlier | trained | moved)
        return loss, (aux, (state, earlier | written))

    values = {i: x for i, x in objects.values.items() if i not in objects.trained}
    params = objects.parameters(objects.values) if is_trained else model
    pure = inputs._replace(args=(objects.rest, values), kwargs={})

    def written_to(params: Tree, state: Tree) -> Tree:
        return objects.parameters(objects.numbered(params) | state[1]) if is_trained else params

    first = _first_writes(loss_fn, objective, pure, params, size)
    carried = inputs.model_state, objects.carried(first)
    has_state = objective.has_state or bool(first)

    def adapted(params: Tree, *args: Any, **own: Any) -> Any:
        loss, (aux, state) = loss_fn(params, *args, **own)
        return _returned(loss, aux, state, objective.has_aux, has_state)

    def restore(outcome: Outcome) -> Outcome:
        state, written = outcome.model_state or (None, {})
        outcome = outcome._replace(model_state=state)
        new = objects.numbered(outcome.params) if is_trained else {}
        objects.update(written if optimizer is None else written | new)
        if not is_trained:
            return outcome
        if optimizer is None:
            return outcome._replace(params=objects.parameters(new, boxed=True))
        nnx.advance(optimizer, outcome.state)
        return outcome._replace(params=model, state=optimizer)

    changes: Any = {"written_to": written_to} if first else {}
    return problem.within(
        restore,
        objective=dataclasses.replace(objective, loss_fn=adapted, has_state=has_state, **changes),
        inputs=pure._replace(model_state=carried if has_state else None),
        params=params,
        state=nnx.state_of(optimizer) if nnx.is_optimizer(optimizer) else optimizer,
    )


def _trained_variables(model: Tree, optimizer: Tree, wrt: Any) -> Any:
    """The filter of an NNX module's variables, or `None` if `model` is to be taken as a tree."""
    is_module = nnx.is_object(model)
    if is_module and optimizer is None:
        return nnx.default_filter() if wrt is None else wrt
    if is_module and nnx.is_optimizer(optimizer):
        return optimizer.wrt
    if nnx.is_optimizer(optimizer) or (is_module and not nnx.holds_only_params(model)):
        raise ValueError(
            "An NNX module and its `nnx.Optimizer` go together: `step(model, nnx.Optimizer(model, "
            "tx, wrt=nnx.Param), batch)`. Or split the module, and pass what is no parameter as "
            "`model_state`."
        )
    return None


def _first_writes(
    loss_fn: Any, objective: Objective, inputs: Inputs, params: Tree, size: int
) -> Any:
    """The variables that one micro-batch writes to."""
    own: Any = {"key": inputs.key, "model_state": (inputs.model_state, {})}

    def writes() -> Any:
        devices = explicit_devices(inputs.batch, objective.batch_axis)
        split = Split(inputs.batch, math.ceil(size / devices) * devices, objective.batch_axis)
        micro = split.take(0, split.size)
        return loss_fn(params, micro, *inputs.args, **own)[1][1][1]

    # The loss may name the axis, which under plain `jit` exists only inside the sweep.
    name = objective.axis_name
    unbound = Replicas(None if Replicas.around(name).axes else name).axes
    return jax.make_jaxpr(writes, axis_env=[(axis, 1) for axis in unbound], return_shape=True)()[1]


def _returned(loss: Tree, aux: Tree, state: Tree, has_aux: bool, has_state: bool) -> Any:
    rest = (aux, state) if has_aux and has_state else aux if has_aux else state
    return (loss, rest) if has_aux or has_state else loss


def _without_statistics(problem: Problem) -> Problem:
    """The optimizer must not see Flax's fp8 statistics, whose gradients are their next values."""
    variables = problem.params
    if not has_statistics(variables):
        return problem
    params = {name: x for name, x in variables.items() if name != STATISTICS}

    # The state may have been made for all variables, for the others, or as `TrainState` makes it.
    def has_state_for(part: Tree) -> bool:
        return any(i is not None for i in owners(problem.state, part))

    if has_state_for({STATISTICS: variables[STATISTICS]}):
        params = dict(variables)
    inner = problem.state is not None and params.keys() == {"params"} and not has_state_for(params)

    def whole(params: Tree, statistics: Tree) -> Tree:
        return type(variables)(
            {**({"params": params} if inner else params), STATISTICS: statistics}
        )

    def loss_fn(params: Tree, *args: Any, statistics: Tree, **kwargs: Any) -> Any:
        return problem.objective.loss_fn(whole(params, statistics), *args, **kwargs)

    return problem.within(
        lambda outcome: outcome._replace(params=whole(outcome.params, outcome.statistics)),
        objective=dataclasses.replace(problem.objective, loss_fn=loss_fn),
        inputs=problem.inputs._replace(statistics=variables[STATISTICS]),
        params=params["params"] if inner else type(variables)(params),
    )


def _without_frozen(problem: Problem, wrt: Any) -> Problem:
    """Leaves out what is no array, and what is not to be trained."""
    model, is_equinox = problem.params, _is_equinox(problem.params)
    if not is_equinox:  # To Equinox, a Python number in a module is a setting.
        model = jax.tree.map(
            lambda x: jnp.asarray(x) if isinstance(x, int | float | complex) else x, model
        )
    leaves, structure = jax.tree.flatten(model)
    picked = list(map(is_array, leaves))
    if wrt is not None:
        filters = jax.tree.leaves(jax.tree.broadcast(wrt, model))
        chosen = (f(x) if callable(f) else f for f, x in zip(filters, leaves, strict=True))
        picked = [a and bool(b) for a, b in zip(picked, chosen, strict=True)]
    elif is_equinox and problem.state is not None:
        # The filter is the one that `tx.init` was given, which the state shows unless it is empty.
        marked = jax.tree.map(
            lambda x: 0 if isinstance(x, optax.MaskedNode) else x, problem.state, is_leaf=is_absent
        )
        known = set(owners(marked, model)) - {None}
        picked = [
            a and (i in known if known else is_inexact(leaves[i])) for i, a in enumerate(picked)
        ]
    params = jax.tree.unflatten(
        structure, [jnp.asarray(x) if p else None for x, p in zip(leaves, picked, strict=True)]
    )
    frozen = jax.tree.unflatten(
        structure, [None if p else x for x, p in zip(leaves, picked, strict=True)]
    )

    def whole(params: Tree, frozen: Tree) -> Tree:
        return jax.tree.map(
            lambda p, x: x if p is None else p, params, frozen, is_leaf=lambda x: x is None
        )

    def loss_fn(params: Tree, batch: Tree, frozen: Tree, *args: Any, **kwargs: Any) -> Any:
        model = whole(params, differentiated(frozen))
        before = jax.tree.leaves(model)
        output = problem.objective.loss_fn(model, batch, *args, **kwargs)
        if any(a is not b for a, b in zip(before, jax.tree.leaves(model), strict=False)):
            raise ValueError(
                "`loss_fn` changed the parameters that it was given, and that change would be "
                "lost. Pass what changes as `model_state`, or pass an NNX module on its own."
            )
        return output

    def restore(outcome: Outcome) -> Outcome:
        if problem.state is not None:
            return outcome._replace(params=whole(outcome.params, frozen))
        grads = outcome.params if is_equinox else jax.tree.map(_or_zeros, params, outcome.params)
        return outcome._replace(params=grads)

    return problem.within(
        restore,
        objective=dataclasses.replace(problem.objective, loss_fn=loss_fn),
        inputs=problem.inputs._replace(args=(frozen, *problem.inputs.args)),
        params=params,
    )


def _is_equinox(model: Tree) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and bool(find(model, equinox.Module))


def _or_zeros(param: jax.Array, grad: jax.Array | None) -> jax.Array | None:
    return jnp.zeros_like(param) if grad is None and is_number(param) else grad
