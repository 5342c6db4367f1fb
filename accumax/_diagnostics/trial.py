"""A user's loss and options as a plain function of arrays, with the examples on the first axis."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from accumax._diagnostics.keys import with_constant_keys
from accumax._diagnostics.pipelines import flat, relative_error
from accumax._step.gradient import value_and_grad
from accumax._step.models import Problem, is_train_state, on_arrays
from accumax._step.objective import Inputs, Objective
from accumax._step.split import batch_axes
from accumax._trees import Tree, differentiated, widened


class Trial:
    def __init__(
        self, loss_fn: Callable[..., Any], params: Tree, inputs: Inputs, size: int, options: Any
    ) -> None:
        self.options = dict(options)
        wrt, skips = self.options.pop("wrt", None), self.options.pop("skip_nonfinite", False)
        params = params.params if is_train_state(params) else params
        problem = on_arrays(Problem(Objective(loss_fn, **self.options), inputs, params), size, wrt)
        self.objective, inputs, self.params, *_ = problem
        self.options |= {"has_state": self.objective.has_state, "skip_nonfinite": skips}
        self.given, state = with_constant_keys((inputs.batch, inputs.model_state))
        self.inputs = inputs._replace(model_state=state)
        self.axes = batch_axes(self.given, self.objective.batch_axis)
        self.batch = jax.tree.map(
            lambda x, axis: None if axis is None else jnp.moveaxis(x, axis, 0),
            self.given,
            self.axes,
        )
        count = self.objective.weight_fn
        self.weight_fn = (lambda batch: count(self._as_given(batch))) if count else None

    def _as_given(self, batch: Tree) -> Tree:
        def back(whole: jax.Array, x: Any, axis: int | None) -> jax.Array:
            return whole if axis is None else jnp.moveaxis(x, 0, axis)

        return jax.tree.map(back, self.given, batch, self.axes)

    def _outputs(self, params: Tree, batch: Tree) -> Any:
        inputs = self.inputs
        return self.objective(params, self._as_given(batch), inputs, inputs.key, inputs.model_state)

    def loss(self, params: Tree, batch: Tree) -> jax.Array:
        return jax.tree.reduce(jnp.add, self._outputs(params, batch)[0])

    def accumulated(self, params: Tree, batch: Tree, size: int) -> tuple[Tree, Tree]:
        """The aux and the gradient, from micro-batches of `size`."""
        inputs, objective = self.inputs, self.objective
        own = {"key": inputs.key, "model_state": inputs.model_state}
        own |= {} if inputs.statistics is None else {"statistics": inputs.statistics}
        fn = value_and_grad(objective.loss_fn, micro_batch_size=size, **self.options)
        value, grads = fn(params, self._as_given(batch), *inputs.args, **inputs.kwargs, **own)
        return objective.read(value)[1][0], grads

    def has_aux_of_big_batch(self, aux: Tree, tolerance: float) -> bool:
        if not self.objective.has_aux:
            return True
        wanted = self._outputs(differentiated(self.params), self.batch)[1][0]
        pairs = zip(*(jax.tree.leaves(widened(x)) for x in (aux, wanted)), strict=True)
        # A mean that is nearly 0 has no relative error to speak of.
        return all(
            relative_error(flat(a), flat(b)) < tolerance
            or jnp.allclose(a, b, atol=1e-6, equal_nan=True)
            for a, b in pairs
        )
