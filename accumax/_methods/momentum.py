"""Gated momentum (Jianlin Su, 2021): the momentum is its own accumulator."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._methods.exact import accumulate
from accumax._methods.gated import Gated
from accumax._trees import Scalar, Tree, find, map_nodes, ratio, scaled, zero_buffer
from accumax._window.refusals import Every, check_decay
from accumax._window.state import Fields
from accumax._window.window import Window
from accumax._xla.gates import masked

# Where optax keeps each momentum.
_FIELDS = {optax.TraceState: "trace", optax.EmaState: "ema", optax.contrib.MuonState: "mu"}


def _momentum(state: optax.OptState) -> Tree:
    (node,) = find(state, tuple(_FIELDS))
    return getattr(node, _FIELDS[type(node)])


def _replace(state: optax.OptState, momentum: Tree) -> optax.OptState:
    return map_nodes(lambda n: n._replace(**{_FIELDS[type(n)]: momentum}), state, tuple(_FIELDS))


def _emptied(state: optax.OptState) -> optax.OptState:
    """`state` with `None` for each momentum array. Muon's Adam leaves stay `MaskedNode`."""
    momentum = _momentum(state)
    if type(momentum).__module__.startswith("optax.tree_utils"):
        # `optax.tree.map_params` calls `init` on a stand-in, and takes each place where that ends
        # up for a copy of the parameters. This place holds none.
        return _replace(state, 0)
    return _replace(state, jax.tree.map(lambda _: None, momentum))


def _filled(
    state: optax.OptState, fill: Callable[[jax.Array], Any], buffer: Tree
) -> optax.OptState:
    momentum = jax.tree.map(lambda b, m: fill(b) if m is None else m, buffer, _momentum(state))
    return _replace(state, momentum)


def _from_rest(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optimizer`, run from zero momentum each time: the buffer already holds the old one."""

    def update(buffer: Tree, state: optax.OptState, params: Tree = None) -> tuple[Tree, Tree]:
        updates, state = optimizer.update(buffer, _filled(state, jnp.zeros_like, buffer), params)
        return updates, _emptied(state)

    return optax.GradientTransformation(lambda params: _emptied(optimizer.init(params)), update)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Momentum(Gated):
    """For `m ← β·m + γ·ḡ`, each window starts at β times the last, and adds its gradients to that.

    Muon's AdamW leaves have no such momentum. For them the buffer is a plain accumulator.
    """

    beta: Scalar
    gamma: Scalar

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        return zero_buffer(params), self.optimizer.init(zero_buffer(params))

    def gains(self) -> jax.Array:
        return jnp.array([self.gamma, 1], float)

    def reopen(self, old: Fields, new: Fields, template: Tree) -> Tree:
        decay = jnp.where(old.updated, self.beta, 1)
        return _by_role(
            old,
            lambda b: scaled(decay * (_to_momentum(old) / _to_momentum(new)), b),
            lambda b: masked(old.pending, scaled(old.unit / new.unit, b)),
        )

    def gradient(self, state: Fields, template: Tree) -> Tree:
        # The optimizer multiplies by today's γ, which may not be the one that the window had.
        return _by_role(
            state,
            lambda b: scaled(_to_momentum(state) / self.gains()[0], b),
            lambda b: scaled(state.unit / state.total, b),
        )

    def to_plain(self, state: Fields) -> optax.OptState:
        factor = ratio(_to_momentum(state), jnp.where(state.updated, 1, self.beta))
        return _filled(state.stages.optimizer, lambda b: scaled(factor, b), state.buffer)

    def from_plain(self, plain: optax.OptState, first: Fields) -> tuple[Tree, optax.OptState]:
        def start(zeros: jax.Array, m: Any) -> jax.Array:
            return zeros if isinstance(m, optax.MaskedNode) else self.beta / _to_momentum(first) * m

        return jax.tree.map(start, first.buffer, _momentum(plain)), _emptied(plain)


def _to_momentum(state: Fields) -> jax.Array:
    """What the buffer is multiplied by to give the momentum."""
    return state.gains[0] * (state.unit / state.total)


def _by_role(state: Fields, momentum: Callable[..., Any], accumulator: Callable[..., Any]) -> Tree:
    return jax.tree.map(
        lambda b, m: momentum(b) if m is None else accumulator(b),
        state.buffer,
        _momentum(state.stages.optimizer),
    )


def gated_sgd(
    learning_rate: optax.ScalarOrSchedule | None,
    every: Every,
    momentum: Scalar | None = 0.9,
    *,
    ema: bool = False,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """SGD with momentum that accumulates in the momentum. Exact, at 4 bytes per parameter.

    With `χ(t) = 1` when K divides t and 0 otherwise, each micro-step does

        m ← [1 + (β − 1)·χ(t − 1)]·m + (γ/K)·g        θ ← θ − χ(t)·α·m

    Args:
        learning_rate: α, a schedule of the update count, or `None` for the bare direction.
        every: K: an integer, or a schedule of the update count.
        momentum: β, or `None` for no momentum.
        ema: Use Su's averaging form, `γ = 1 − β`. The default is `optax.sgd`'s `γ = 1`.
        skip_nonfinite: Drop each micro-gradient that holds NaN or infinity, and count it.

    Example:
        >>> import accumax
        >>> tx = accumax.gated_sgd(1.0, every=2, momentum=0.5)
        >>> state = tx.init(0.0)
        >>> for gradient in (1.0, 3.0, 2.0, 4.0):
        ...     update, state = tx.update(gradient, state)
        >>> print(update)  # 0.5 · 2 + 3
        -4.0
    """
    if momentum is None:
        scale = optax.scale_by_learning_rate(learning_rate)
        return accumulate(scale, every, skip_nonfinite=skip_nonfinite)
    check_decay("momentum", momentum)
    direction = optax.ema(momentum, debias=False) if ema else optax.trace(momentum)
    method = Momentum(
        name="gated_sgd",
        optimizer=_from_rest(optax.chain(direction, optax.scale_by_learning_rate(learning_rate))),
        cheap=True,
        beta=momentum,
        gamma=1 - momentum if ema else 1.0,
    )
    return Window(method, every, skip_nonfinite).transformation()


def gated_muon(
    learning_rate: optax.ScalarOrSchedule | None,
    every: Every,
    ns_coeffs: Any = (3.4445, -4.7750, 2.0315),
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    weight_decay_mask: Any = None,
    *,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: Scalar = 0.0,
    adam_learning_rate: optax.ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar | None = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.contrib.muon(nesterov=False)` that accumulates in Muon's momentum. Exact.

    Muon's leaves take 4 bytes per parameter. The other leaves go to AdamW, as in optax, and take
    12. By default the leaves with two axes are Muon's. For layers stacked under `scan`, pass
    `muon_weight_dimension_numbers`, with `None` for AdamW's leaves. `every` and `skip_nonfinite`
    are those of `accumulate`; all other arguments are those of `optax.contrib.muon`.

    Example:
        >>> import accumax, optax, jax.numpy as jnp
        >>> params = {"weights": jnp.ones((6, 8, 8)), "scales": jnp.ones((6, 8))}  # Six layers.
        >>> axes = {"weights": optax.contrib.MuonDimensionNumbers(1, 2), "scales": None}
        >>> tx = accumax.gated_muon(0.02, every=8, muon_weight_dimension_numbers=axes)
        >>> state = tx.init(params)
    """
    check_decay("beta", beta)
    muon = optax.contrib.muon(
        learning_rate,
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        weight_decay,
        weight_decay_mask,
        nesterov=False,
        adaptive=adaptive,
        preconditioning=preconditioning,
        adam_b1=adam_b1,
        adam_b2=adam_b2,
        adam_eps_root=adam_eps_root,
        adam_weight_decay=adam_weight_decay,
        adam_learning_rate=adam_learning_rate,
        muon_weight_dimension_numbers=muon_weight_dimension_numbers,
        consistent_rms=consistent_rms,
    )
    method = Momentum(name="gated_muon", optimizer=_from_rest(muon), beta=beta, gamma=1 - beta)
    return Window(method, every, skip_nonfinite).transformation()
