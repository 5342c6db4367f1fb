"""The window of every method and interface: sum the gradients, then apply the optimizer."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Scalar, Tree, cast_like, find, has_halves, is_traced, pruned, select
from accumax._window import extras, neighbours, refusals
from accumax._window.gradients import is_kept, read_gradients, template_of
from accumax._window.method import Call, Method
from accumax._window.state import Fields, Stages, WindowState, as_fields, as_state
from accumax._window.wrapped import WholeBatch
from accumax._xla.addition import Addition
from accumax._xla.carried import note_whole
from accumax._xla.gates import Gate, masked, when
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


class Added(NamedTuple):
    """What one call has added to a window."""

    buffer: Tree
    weight: jax.Array
    skipped: jax.Array  # Micro-gradients that were dropped.
    extras: dict[str, Any]  # For the optimizer.
    finite: Gate = True  # False after an overflow, which ends the window with no update.
    report: Any = None  # For the caller.


class Source(NamedTuple):
    """Where a call's gradients come from: the caller, or a step's backward passes."""

    add: Callable[[Fields], Added]  # Is given the open window.
    template: Tree
    unit: Any = None  # The weight of a gradient that is to be added as it is.
    total: Any = None  # What the window's weights will sum to.
    declared: bool = False  # Whether the caller has given that total.
    # None for a whole batch, which ends the window. For a micro-batch, whether it is to.
    flush: Any = None
    may_be_empty: bool = True
    # Whether restarting the buffer is a pass of its own, which only a window's first call needs.
    restarts_apart: bool = False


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
            return neighbours.idle(updates, state, listens=state.buffer is not None)
        whole = state if isinstance(state, WholeBatch) else None
        old = self.read(whole.state if whole else state)
        shapes = self.method.shapes(old, updates)
        grads = read_gradients(updates, shapes)
        params = pruned(params, shapes)
        call = Call(params, template_of(updates, params, shapes), extra_args)
        if whole:
            whole.visit.record(self, updates)
            source = self._whole(grads, call, whole.weight)
        else:
            neighbours.check()
            note_whole(grads, lambda _: "`tx.update` is given it. `make_micro_step` needs none")
            total = self.checked_total(weight is not None, total_weight, flush)
            source = self._micro(grads, call, refusals.checked_weight(weight, "weight"))
            source = source._replace(total=total, declared=total is not None, flush=flush)

        def apply(state: Fields, added: Added, gate: Gate) -> tuple[Tree, Fields]:
            return self._updates(state, call._replace(extras=added.extras), gate)

        result, new = self.take(old, source, apply)
        if any(x is None for x in jax.tree.leaves(updates, is_leaf=lambda x: x is None)):
            result = jax.tree.map(
                lambda g, u: None if g is None else u, updates, result, is_leaf=lambda x: x is None
            )
        return result, dataclasses.replace(whole, state=as_state(new)) if whole else as_state(new)

    def read(self, state: WindowState) -> Fields:
        return as_fields(state, narrow=self.method.narrow)

    def take(
        self,
        old: Fields,
        source: Source,
        apply: Callable[[Fields, Added, Gate], tuple[Any, Fields]],
    ) -> tuple[Any, Fields]:
        """One call of any interface. `apply` runs the optimizer if the gate is true."""
        state = self._open(old, source)
        added = source.add(state)
        state, closing = self._count(old, self.method.filled(state, added.buffer), source, added)
        table, means = extras.record(state.extras, added.extras, added.weight)
        gate = added.finite & (closing if closing is True else closing & state.pending)
        result, state = apply(state._replace(extras=table), added._replace(extras=means), gate)
        return result, state.emptied(closing)._replace(
            step=jnp.where(gate, optax.safe_increment(state.step), state.step),
            updated=jnp.asarray(gate),
            buffer=None if old.buffer is None else state.buffer,
        )

    def checked_total(self, weighted: bool, total: Any, flush: Any) -> jax.Array | None:
        """Refuses weights and short windows that the method could not honour."""
        refusals.check_flush(flush)
        if weighted:
            self.method.check_weighs("`weight=`")
        needed = weighted or is_traced(flush) or bool(flush)
        self.method.check_total(
            needed=needed, declared=total is not None, skips=self.skip_nonfinite
        )
        return refusals.checked_weight(total, "total_weight")

    def opened(self, state: Fields, *, unit: Any = None, total: Any = None) -> Fields:
        """The open window's scalars. It keeps the K, the total and the β that it opened with."""
        every = self.every(state.step) if callable(self.every) else self.every
        length = jnp.maximum(jnp.round(every), 1).astype(jnp.int32)
        length = jnp.where(state.micro_step == 0, length, state.length)
        total = jnp.asarray(length if total is None else total, state.total.dtype)
        total = jnp.where(state.pending | (total == 0), state.total, total)
        if unit is None:
            unit = jnp.where(state.pending, state.unit, self.method.first_unit(total))
        return state._replace(
            updated=jnp.zeros_like(state.updated),
            length=length,
            unit=jnp.where(unit == 0, state.unit, unit),
            total=total,
            gains=jnp.where(state.pending, state.gains, self.method.gains()),
        )

    def _open(self, old: Fields, source: Source) -> Fields:
        new = self.opened(old, unit=source.unit, total=source.total)

        def reopen(buffer: Tree) -> Tree:
            return self.method.reopen(old._replace(buffer=buffer), new, source.template)

        if source.restarts_apart:
            return new._replace(buffer=when(~old.pending, reopen, old.buffer, loop=True))
        return new._replace(buffer=reopen(old.buffer))

    def _count(
        self, old: Fields, state: Fields, source: Source, added: Added
    ) -> tuple[Fields, Gate]:
        """Counts what has been added or dropped. Also says if the window closes."""
        state = state._replace(
            weight=state.weight + added.weight, skipped=state.skipped + added.skipped
        )
        if source.flush is None:
            unit = jnp.where(self.method.can_end(old, added.weight), state.unit, jnp.nan)
            return state._replace(unit=unit), added.weight != 0 if source.may_be_empty else True
        # The next micro-batch replaces a dropped one, unless the total has counted on it.
        counts = (added.weight != 0) | (added.skipped == 0) | source.declared
        state = state._replace(micro_step=state.micro_step + counts)
        closing = jnp.asarray(source.flush, bool) | (state.micro_step >= state.length)
        may_differ = source.declared or source.unit is not None
        return self.method.verified(state, closing) if may_differ else state, closing

    def _micro(self, grads: Tree, call: Call, weight: jax.Array | None) -> Source:
        """A micro-gradient that the caller has computed."""

        def add(state: Fields) -> Added:
            w, kept = jnp.ones([], float) if weight is None else weight, jnp.array(True)
            if self.skip_nonfinite:
                kept = is_kept(grads, w)
                w = jnp.where(kept, w, 0)
            keep = w != 0 if weight is not None or self.skip_nonfinite else True
            addition = Addition(w / state.unit, keep, state.salt)
            buffer = self.method.add(state.buffer, grads, addition, call)
            return Added(buffer, w, ~kept, call.extras)

        return Source(add, call.template)

    def _whole(self, grads: Tree, call: Call, weight: jax.Array) -> Source:
        """A whole batch's mean gradient, which `make_step` has sent through optax's wrappers."""

        def add(state: Fields) -> Added:
            if state.buffer is None:  # The step has summed it there, with any pending gradients.
                return Added(grads, weight, jnp.array(False), call.extras)
            buffer = self.method.add(state.buffer, grads, Addition(salt=state.salt), call)
            return Added(buffer, weight, jnp.array(False), call.extras)

        return Source(add, call.template, unit=weight, total=weight, may_be_empty=False)

    def _updates(self, state: Fields, call: Call, gate: Gate) -> tuple[Tree, Fields]:
        """The optimizer's updates if `gate`, else zeros."""
        method, buffer = self.method, state.buffer

        def update(buffer: Tree, stages: Stages) -> tuple[Tree, Stages]:
            updates, new = method.update(state._replace(buffer=buffer, stages=stages), call)
            return updates, cast_like(new, stages)

        if not is_traced(gate) and gate:  # Outside `jit`, the optimizer runs as plain Python.
            updates, stages = update(buffer, state.stages)
        elif not is_traced(gate):
            updates, stages = call.template, state.stages
            if has_halves((call.template, call.params)):  # Only the optimizer knows their types.
                updates = optax.tree.zeros_like(jax.eval_shape(update, buffer, stages)[0])
            elif isinstance(call.params, optax.LookaheadParams):
                updates = optax.LookaheadParams(updates, updates)
        elif method.cheap and not (method.after or method.master):
            updates, stages = update(buffer, state.stages)
            updates, stages = masked(gate, updates), select(gate, stages, state.stages)
        else:
            keep = not method.holds_mean
            updates, buffer, stages = updates_when(gate, update, buffer, state.stages, keep=keep)
        return updates, state._replace(buffer=buffer, stages=stages)
