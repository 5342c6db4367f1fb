"""The window: the counter, weights, gate, flush and skipping that every method shares."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._trees import (
    Scalar,
    Tree,
    all_finite,
    cast_like,
    is_none,
    shard_like_params,
    zero_unless,
)
from accumax._window import extras as _extras
from accumax._window import refusals as _checks
from accumax._window.gradients import read_gradients, share
from accumax._window.method import Call, Method
from accumax._window.state import Fields, WindowState, pack, unpack

# As `flush=`, says that one call is a whole window. `make_step` sends it through optax's wrappers.
WHOLE = "whole window"


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """Runs a method once every K micro-batches."""

    method: Method
    every: _checks.Every
    skip_nonfinite: bool = False

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        _checks.check_no_outer_schedule()
        _checks.check_every(self.every)
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    @staticmethod
    def of(tx: Any) -> "Window | None":
        """The window behind `tx`, if an accumax factory made it."""
        owner = getattr(tx.update, "__self__", None)
        return owner if isinstance(owner, Window) else None

    def init(self, params: Tree) -> WindowState:
        buffer, stages = self.method.init(params)
        _checks.check_accumulable(stages)
        # A weak type would change on the first update and force a recompile.
        buffer, stages = shard_like_params((buffer, cast_like(stages, stages)), params)
        weights = jnp.zeros(2 + _extras.SIZE, float)
        return WindowState(jnp.zeros(5, jnp.int32), weights, buffer, stages)

    def update(
        self,
        updates: Tree,
        state: WindowState,
        params: Tree = None,
        *,
        weight: Scalar | None = None,
        total_weight: Scalar | None = None,
        flush: Any = False,
        **extra_args: Any,
    ) -> tuple[Tree, WindowState]:
        """Adds one micro-gradient. Returns the window's update if it closes, else exact zeros.

        Args:
            updates: The gradient of the micro-batch's mean loss.
            state: From `init` or the last `update`.
            params: As in optax.
            weight: The count that the mean was taken over, such as its unmasked tokens. Weight 0
                adds nothing, even where the gradient is NaN; a window of no weight changes nothing.
            total_weight: The sum of this window's weights, each 1 if not given. With `weight` or
                `flush`, a gated method needs it on every call of the window, and raises if it
                turns out wrong.
            flush: Close the window now, at the mean of what it holds.
            extra_args: Passed to the optimizer. Up to 8 numbers, such as `value=`, arrive as their
                means over the window; anything else arrives as it is on the closing call.
        """
        whole = flush is WHOLE
        self._check_call(weight, total_weight, flush, extra_args)
        leaves, structure = jax.tree.flatten(extra_args)
        numeric = (jax.Array, np.ndarray, np.number, int, float)
        is_data = [isinstance(x, numeric) and not isinstance(x, bool) for x in leaves]
        data = [x if keep else None for x, keep in zip(leaves, is_data, strict=True)]
        static = tuple(None if keep else x for x, keep in zip(leaves, is_data, strict=True))
        result, state, sums = self._jitted(
            updates, state, params, weight, total_weight, whole or flush, data,
            (whole, structure, static),
        )  # fmt: skip
        if sums is not None:
            state = state._replace(counters=_checks.check_totals_agree(state.counters, *sums))
        return result, state

    @functools.cached_property
    def _jitted(self) -> Any:
        # Outside `jit`, each gate would be compiled anew on every call.
        return jax.jit(self._update, static_argnums=7, inline=True)

    def _update(
        self,
        updates: Tree,
        stored: WindowState,
        params: Tree,
        weight: jax.Array | None,
        total_weight: jax.Array | None,
        flush: jax.Array,
        data: list[Any],
        static: tuple[bool, Any, tuple[Any, ...]],
    ) -> tuple[Tree, WindowState, tuple[jax.Array, jax.Array] | None]:
        state, (whole, structure, fixed) = unpack(stored), static
        extras = structure.unflatten(
            f if x is None else x for x, f in zip(data, fixed, strict=True)
        )
        grads, like = read_gradients(updates, params, self.method.shapes(state.buffer, updates))
        w = jnp.asarray(1 if weight is None else weight, state.weight.dtype)
        declared = total_weight is not None and not self.method.rescales and self.method.sums

        state = self.reopen(state, like)
        if whole:
            state, unit = self.open_whole(state, w)
        else:
            state = self.open(state, total_weight if declared else None)
            unit = state.total

        counted = jnp.array(True)
        if self.skip_nonfinite:
            kept = all_finite(grads) | (w == 0)
            w = jnp.where(kept, w, 0)
            state = state._replace(skipped=state.skipped + ~kept)
            # The next micro-batch replaces a dropped one, unless the caller has fixed the window.
            counted = kept | (total_weight is not None)
        if weight is not None or self.skip_nonfinite:
            grads = zero_unless(w != 0, grads)
        call = Call(params, like, extras)
        buffer, optimizer = self.method.add(
            state.buffer, state.stages.optimizer, grads, share(w, unit), call
        )
        state = state._replace(
            buffer=buffer,
            stages=state.stages._replace(optimizer=optimizer),
            weight=state.weight + w,
        )

        if whole:
            closing = w != 0
        else:
            state = state._replace(micro_step=state.micro_step + counted)
            closing = flush.astype(bool) | (state.micro_step >= state.length)
        due = closing & (state.weight != 0)
        sums = (jnp.where(due, state.weight, state.total), state.total) if declared else None
        result, state = self.close(state, closing, call, w)
        if any(map(is_none, jax.tree.leaves(updates, is_leaf=is_none))):
            result = jax.tree.map(
                lambda g, u: None if g is None else u, updates, result, is_leaf=is_none
            )
        return result, pack(state), sums

    def reopen(self, state: Fields, like: Tree) -> Fields:
        """Starts the buffer afresh if the last call updated.

        Doing this at the close would overwrite a buffer that the updates are still to be read
        from, and XLA would copy it on every micro-step.
        """
        buffer, optimizer = self.method.reopen(
            state.updated, state.buffer, state.stages.optimizer, like
        )
        stages = state.stages._replace(optimizer=optimizer)
        return state._replace(buffer=buffer, stages=stages, updated=jnp.zeros_like(state.updated))

    def open(self, state: Fields, total: Scalar | None = None) -> Fields:
        """Fixes the length and the total of a window that has no micro-batch yet."""
        every = self.every(state.step) if callable(self.every) else self.every
        length = jnp.maximum(jnp.round(every), 1).astype(jnp.int32)
        total = jnp.asarray(length if total is None else total, state.total.dtype)
        fresh = state.micro_step == 0
        return state._replace(
            length=jnp.where(fresh, length, state.length),
            total=jnp.where(fresh, total, state.total),
        )

    def open_whole(self, state: Fields, weight: jax.Array) -> tuple[Fields, jax.Array]:
        """Prepares for a batch that ends the window. Also returns what to divide its weights by."""
        fresh = (state.weight == 0) & (weight != 0)
        total = jnp.where(fresh, weight, state.total)
        if self.method.rescales:
            return state._replace(total=total), total
        # What is pending cannot be rescaled, so the batch takes the share that is left.
        left = 1 - share(state.weight, total)
        left = jnp.where(left > 0, left, 1 / jnp.maximum(state.length, 1))
        return state._replace(total=total), weight / left

    def close(
        self, state: Fields, closing: jax.Array, call: Call, weight: jax.Array
    ) -> tuple[Tree, Fields]:
        """Ends the window if `closing`. `weight` is what `call.extras` count for."""
        table, extras = _extras.record(state.extras, call.extras, weight)
        gate = closing & (state.weight != 0)
        updates, buffer, stages = self.method.close(
            gate,
            state.buffer,
            state.stages,
            share(state.total, state.weight),
            call._replace(extras=extras),
        )
        micro_step, weight, table = zero_unless(~closing, (state.micro_step, state.weight, table))
        return updates, state._replace(
            micro_step=micro_step,
            step=jnp.where(gate, optax.safe_increment(state.step), state.step),
            updated=gate,
            weight=weight,
            extras=table,
            buffer=buffer,
            stages=stages,
        )

    def require_sums(self, feature: str) -> None:
        if not self.method.sums:
            raise ValueError(
                f"{self.method.name} runs its optimizer on each micro-gradient, so it cannot take "
                f"{feature}. Use `accumax.accumulate` or a gated method."
            )

    def _check_call(
        self, weight: Any, total_weight: Any, flush: Any, extras: dict[str, Any]
    ) -> None:
        _checks.check_weight("weight", weight)
        _checks.check_weight("total_weight", total_weight)
        for name in {"value_fn", "grad_fn", "obj_fn"} & extras.keys():
            raise ValueError(
                f"`{name}=` would see one micro-batch, so a line search, Sophia or "
                "`optax.contrib.sam(opaque_mode=True)` cannot be accumulated. Run it unwrapped, on "
                "a loss or gradient function that uses `optax.microbatch`."
            )
        if flush is WHOLE:
            return self.require_sums("a whole batch at once from inside an optax wrapper")
        if np.ndim(flush):
            raise ValueError(f"`flush` must be one boolean, but has shape {np.shape(flush)}.")
        if weight is not None:
            self.require_sums("`weight=`")
        if self.method.rescales or not self.method.sums:
            return
        if total_weight is None and (weight is not None or _checks.is_traced(flush) or flush):
            raise ValueError(
                f"{self.method.name} cannot rescale a window afterwards, so with `weight=` or "
                "`flush=` it needs `total_weight=`, the sum of the window's weights, on every call "
                "of that window. `accumax.accumulate` and `accumax.make_step` need no total."
            )
        if total_weight is not None and self.skip_nonfinite:
            raise ValueError(
                f"{self.method.name} cannot correct `total_weight=` after `skip_nonfinite` drops a "
                "micro-gradient. Use `accumax.make_step` or `accumax.accumulate`, which can."
            )
