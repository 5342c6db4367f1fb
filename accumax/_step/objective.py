"""A user's loss, the options that say how to call it, and the arguments of one call."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accumax._step.replicas import AxisName
from accumax._trees import Tree

# The reciprocal of a larger loss scale, times a small weight, could round to 0.
_LARGEST_SCALE = 2.0**96
# Flax's collection of fp8 scales and maxima. Their gradients are their next values.
STATISTICS = "_overwrite_with_gradient"


def has_statistics(params: Tree) -> bool:
    return isinstance(params, Mapping) and STATISTICS in params


class Inputs(NamedTuple):
    """What a step is called with, besides the parameters and the optimizer's state."""

    batch: Tree
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: jax.Array | None
    model_state: Tree
    loss_scale: Any
    statistics: Tree = None

    @classmethod
    def of(cls, batch: Tree, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Inputs":
        """Takes accumax's own keywords out of `kwargs`. The others go to the loss."""
        kwargs = dict(kwargs)
        key, state, scale = (
            kwargs.pop(name, None) for name in ("key", "model_state", "loss_scale")
        )
        try:
            batch, state = jax.tree.map(jnp.asarray, (batch, state))
        except (TypeError, ValueError) as error:
            raise TypeError(
                "The batch and `model_state` may hold only arrays and numbers. Pass anything else "
                f"as one more argument. JAX says: {error}"
            ) from None
        return cls(batch, args, kwargs, key, state, scale)

    @property
    def scale(self) -> jax.Array | None:
        """The loss scale as a number. Flax's `DynamicScale` keeps it as `scale`."""
        if self.loss_scale is None:
            return None
        scale = jnp.asarray(getattr(self.loss_scale, "scale", self.loss_scale), float)
        return jnp.minimum(scale, _LARGEST_SCALE)

    def next_scale(self, finite: jax.Array) -> Any:
        """A `DynamicScale` after a step that did or did not overflow; `None` for a number."""
        if not hasattr(self.loss_scale, "value_and_grad"):
            return None
        # Its rule is not public, so it is shown a tiny loss that overflows just when ours has.
        slope = jnp.where(finite, 0.0, jnp.inf)
        return self.loss_scale.value_and_grad(lambda x: slope * x)(1.0)[0]


@dataclasses.dataclass(frozen=True)
class Objective:
    """The fields are the arguments of `make_step`."""

    loss_fn: Callable[..., Any]
    weight_fn: Callable[[Tree], Any] | None = None
    has_aux: bool = False
    has_state: bool = False
    reduce_aux: Tree = None
    batch_axis: Tree = 0
    per_example: Callable[[Tree], Tree] | None = None
    axis_name: AxisName | None = None
    # The parameters, with what the loss has written to them and returned in its state.
    written_to: Callable[[Tree, Tree], Tree] = lambda params, model_state: params

    def __post_init__(self) -> None:
        if self.per_example and self.has_state:
            raise ValueError(
                "`per_example` runs each example on its own, so no `model_state` can pass between "
                "them. Drop the state, and give dropout its randomness through `key=`."
            )

    def __call__(
        self, params: Tree, micro: Tree, inputs: Inputs, key: Any, model_state: Tree
    ) -> tuple[Tree, tuple[Tree, Tree]]:
        """`loss, (aux, model_state)` of one micro-batch, with `None` for what there is none of."""
        if model_state is not None and not self.has_state:
            raise ValueError("`model_state` was given, so pass `has_state=True` with the loss.")
        kwargs = inputs.kwargs | ({"model_state": model_state} if self.has_state else {})
        kwargs |= {} if key is None else {"key": key}
        kwargs |= {} if inputs.statistics is None else {"statistics": inputs.statistics}
        loss, (aux, state) = self.read(self.loss_fn(params, micro, *inputs.args, **kwargs))
        return jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x, float), loss
        ), (aux, state)

    def read(self, output: Any) -> tuple[Tree, tuple[Tree, Tree]]:
        def is_pair(x: Any) -> bool:
            return isinstance(x, tuple) and len(x) == 2

        more, both = self.has_aux or self.has_state, self.has_aux and self.has_state
        loss, rest = output if more and is_pair(output) else (output, None)
        terms = jax.tree.leaves(loss)
        if (
            not terms
            or not all(
                isinstance(x, jax.Array | np.generic | int | float) and not np.ndim(x)
                for x in terms
            )
            or (more and loss is output)
            or (both and not is_pair(rest))
            # A tuple is more likely an aux that has not been declared than two terms.
            or (isinstance(loss, tuple) and not more and self.weight_fn is None)
        ):
            raise TypeError(
                "`loss_fn` must return a scalar mean loss, or a dict of them: `loss`; `(loss, "
                "aux)` with `has_aux`; `(loss, model_state)` with `has_state`; or `(loss, (aux, "
                f"model_state))` with both. It returned shapes {jax.tree.map(jnp.shape, output)}."
            )
        return loss, rest if both else (None, rest) if self.has_state else (rest, None)  # type: ignore[return-value]
