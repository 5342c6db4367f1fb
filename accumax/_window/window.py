"""The window that every method shares. Each call opens it, adds a gradient, and may close it."""

import dataclasses
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Scalar, Tree, cast_like, find, is_traced, select
from accumax._window import extras, neighbours, refusals
from accumax._window.gradients import is_kept, leave_integers, read_gradients, template_of
from accumax._window.method import GATED, Call, Kind, Method
from accumax._window.state import Fields, Stages, WindowState, as_fields, as_state
from accumax._window.wrapped import WholeBatch
from accumax._xla.gates import Gate, masked
from accumax._xla.passes import updates_when
from accumax._xla.sharding import shard_like_params

# While this holds a list, `init` appends each window and its state to it.
_INITIALISED: ContextVar[list[tuple["Window", WindowState]] | None] = ContextVar(
    "log", default=None
)


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation that carries its window, for `chain` and the steps to use."""

    window: "Window | None" = None  # As in a copy made by `_replace`, which may update otherwise.


def window_of(tx: Any) -> "Window | None":
    """The window of `tx`, if it comes straight from an accumax factory."""
    return tx.window if isinstance(tx, Transformation) else None


def init_with_windows(tx: Any, params: Tree) -> tuple[optax.OptState, list["Window | None"]]:
    """`tx.init(params)`, and the window behind each `WindowState` in it, in wrappers too.

    A window is `None` if a wrapper hides it, as one that jits `init` does.
    """
    log: list[tuple[Window, WindowState]] = []
    token = _INITIALISED.set(log)
    try:
        state = tx.init(params)
    finally:
        _INITIALISED.reset(token)
    made = {id(first.counts): window for window, first in log}
    return state, [made.get(id(node.counts)) for node in find(state, WindowState)]


@dataclasses.dataclass(frozen=True, eq=False)
class Window:
    """Runs a method once every K micro-batches."""

    method: Method
    every: refusals.Every
    skip_nonfinite: bool = False

    def transformation(self) -> Transformation:
        refusals.check_every(self.every)
        tx = Transformation(self.init, self.update)
        tx.window = self
        return tx

    def init(self, params: Tree) -> WindowState:
        buffer, stages = self.method.init(params)
        refusals.check_accumulable(stages)
        # A weak type would change on the first update and force a recompile.
        buffer, stages = shard_like_params((buffer, cast_like(stages, stages)), params)
        state = as_state(Fields.first(self.method.gains(), buffer, stages))
        if (log := _INITIALISED.get()) is not None:
            log.append((self, state))
        return state

    def update(
        self,
        updates: Tree,
        state: Any,
        params: Tree = None,
        *,
        weight: Scalar | None = None,
        total_weight: Scalar | None = None,
        flush: Any = False,
        **extra_args: Any,
    ) -> tuple[Tree, Any]:
        """Adds one micro-gradient. Returns the window's update if it closes, else exact zeros.

        Args:
            updates: The gradient of the micro-batch's mean loss.
            state: From `init` or the last `update`.
            params: As in optax.
            weight: The count that the mean was taken over, such as its unmasked tokens. Weight 0
                adds nothing, even where the gradient is NaN; a window of no weight changes nothing.
                Under `jit`, a negative or infinite weight makes the window's update NaN.
            total_weight: The sum of this window's weights, each 1 if not given. With `weight` or
                `flush`, `gated_sgd`, `gated_muon` and the estimators need it on every call of the
                window, and raise if it turns out wrong.
            flush: Close the window now, at the mean of what it holds.
            extra_args: Passed to the optimizer. Up to 8 scalar floats, such as `value=`, arrive as
                their means over the window; anything else arrives as it is on the closing call.
        """
        refusals.check_extras(extra_args)
        if neighbours.is_probing():
            return neighbours.idle(updates, state, listens=self.method.kind is not Kind.LAZY)
        whole = state if isinstance(state, WholeBatch) else None
        fields = as_fields(whole.state if whole else state)
        shapes = self.method.gradient_shapes(fields.buffer, updates)
        if whole and whole.lent:
            shapes = updates
        grads = read_gradients(updates, shapes)
        call = Call(params, template_of(updates, params, shapes), extra_args)

        if whole:
            whole.visit.record(self, updates)
            result, fields = self._take_whole(fields, grads, whole, call)
            state = dataclasses.replace(whole, state=as_state(fields))
        else:
            neighbours.check()
            refusals.check_weighing(self, weight is not None, total_weight is not None, flush)
            weight = refusals.checked_weight(weight, "weight")
            total = refusals.checked_weight(total_weight, "total_weight")
            result, fields = self._take(fields, grads, weight, total, flush, call)
            state = as_state(fields)
        if any(x is None for x in jax.tree.leaves(updates, is_leaf=lambda x: x is None)):
            result = jax.tree.map(
                lambda g, u: None if g is None else u, updates, result, is_leaf=lambda x: x is None
            )
        return result, state

    def _take(
        self, state: Fields, grads: Tree, weight: Any, total: Any, flush: Any, call: Call
    ) -> tuple[Tree, Fields]:
        """One micro-gradient, from start to end."""
        state = self.open(state, call.template, total=total)
        w, kept = jnp.ones([], float) if weight is None else weight, jnp.array(True)
        if self.skip_nonfinite:
            kept = is_kept(grads, w)
            w = jnp.where(kept, w, 0)
        if weight is not None or self.skip_nonfinite:
            grads = masked(w != 0, grads)
        state = self._add(state, grads, w, call)
        state, closing = self.count(state, w, kept, total is not None, flush)
        if total is not None:
            state = self.check_total(state, closing)
        return self._close(state, closing, call, w)

    def _take_whole(
        self, state: Fields, grads: Tree, whole: WholeBatch, call: Call
    ) -> tuple[Tree, Fields]:
        """A whole batch's mean gradient, which `make_step` has sent through optax's wrappers."""
        if whole.lent:  # The mean was summed in this window's buffer, so there is nothing to add.
            state = state._replace(buffer=grads, weight=jnp.ones_like(state.weight))
            state = state._replace(unit=state.weight)
        else:
            state = self.open(state, call.template, total=whole.weight)
            state = self._add(state, grads, whole.weight, call)
            state = state._replace(weight=state.weight + whole.weight)
        state, call = self.record(state, call, whole.weight)
        updates, stages = self.run(state, call)
        state = self.closed(state, True, True)._replace(stages=stages)
        return updates, state._replace(buffer=None) if whole.lent else state

    def open(self, state: Fields, template: Tree, *, unit: Any = None, total: Any = None) -> Fields:
        """Readies the buffer for gradients, of which one of weight `unit` is added as it is."""
        new = self.opened(state, unit=unit, total=total)
        return new._replace(buffer=self.method.reopen(state, new, template))

    def opened(self, state: Fields, *, unit: Any = None, total: Any = None) -> Fields:
        """The scalars of `open`. A window keeps the K, the total and the β that it opened with."""
        every = self.every(state.step) if callable(self.every) else self.every
        length = jnp.maximum(jnp.round(every), 1).astype(jnp.int32)
        length = jnp.where(state.micro_step == 0, length, state.length)
        total = jnp.asarray(length if total is None else total, state.total.dtype)
        total = jnp.where(state.pending | (total == 0), state.total, total)
        if unit is None:
            unit = jnp.where(state.pending, state.unit, total if self.method.kind in GATED else 1)
        return state._replace(
            updated=jnp.zeros_like(state.updated),
            length=length,
            unit=jnp.where(unit == 0, state.unit, unit),
            total=total,
            gains=jnp.where(state.pending, state.gains, self.method.gains()),
        )

    def _add(self, state: Fields, grads: Tree, weight: jax.Array, call: Call) -> Fields:
        buffer, optimizer = self.method.add(
            state.buffer, state.stages.optimizer, grads, weight / state.unit, call
        )
        return state._replace(buffer=buffer, stages=state.stages._replace(optimizer=optimizer))

    def count(
        self, state: Fields, weight: jax.Array, kept: jax.Array, declared: bool, flush: Any
    ) -> tuple[Fields, jax.Array]:
        """Counts a micro-batch that has been added or dropped. Also says if the window closes.

        `declared` is whether the caller has given `total_weight`.
        """
        # The next micro-batch replaces a dropped one, unless that total has counted on it.
        state = state._replace(
            micro_step=state.micro_step + (kept | declared),
            skipped=state.skipped + ~kept,
            weight=state.weight + weight,
        )
        return state, jnp.asarray(flush, bool) | (state.micro_step >= state.length)

    def check_total(self, state: Fields, closing: jax.Array) -> Fields:
        if self.method.kind not in GATED:
            return state
        weight = jnp.where(closing & state.pending, state.weight, state.total)
        return state._replace(step=refusals.check_totals_agree(state.step, weight, state.total))

    def record(self, state: Fields, call: Call, weight: jax.Array) -> tuple[Fields, Call]:
        """Counts the extra arguments at `weight`, and puts their means so far into the call."""
        table, means = extras.record(state.extras, call.extras, weight)
        return state._replace(extras=table), call._replace(extras=means)

    def _close(
        self, state: Fields, closing: jax.Array, call: Call, weight: jax.Array
    ) -> tuple[Tree, Fields]:
        state, call = self.record(state, call, weight)
        gate = closing & state.pending

        def update(buffer: Tree, stages: Stages) -> tuple[Tree, Stages]:
            return self.run(state._replace(buffer=buffer, stages=stages), call)

        buffer = state.buffer
        if not is_traced(gate) and gate:  # Outside `jit`, the optimizer runs as plain Python.
            updates, stages = update(buffer, state.stages)
            stages = cast_like(stages, state.stages)
        elif not is_traced(gate):
            updates, stages = call.template, state.stages
            if isinstance(call.params, optax.LookaheadParams):
                updates = optax.LookaheadParams(updates, updates)
        elif self.method.cheap and not self.method.after:
            updates, stages = update(buffer, state.stages)
            updates = masked(gate, updates)
            stages = select(gate, cast_like(stages, state.stages), state.stages)
        else:
            keep = self.method.kind in GATED  # Their buffer is the next window's momentum.
            updates, buffer, stages = updates_when(gate, update, buffer, state.stages, keep=keep)
        return updates, self.closed(state._replace(buffer=buffer, stages=stages), closing, gate)

    def run(self, state: Fields, call: Call) -> tuple[Tree, Stages]:
        """The update of a full window."""
        grads = self.method.gradient(state, call.template)
        updates, stages = self.method.update(grads, state.stages, call)
        return leave_integers(updates, call.template), stages

    def closed(self, state: Fields, closing: Gate, updated: Gate) -> Fields:
        """The scalars after a call that may have ended the window, and may have updated."""
        return state.emptied(closing)._replace(
            step=jnp.where(updated, optax.safe_increment(state.step), state.step),
            updated=jnp.asarray(updated),
            buffer=None if self.method.kind is Kind.LAZY else state.buffer,
        )
