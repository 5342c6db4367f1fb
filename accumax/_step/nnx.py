"""NNX's modules, random streams and optimizer as arrays. Flax is recognised, never imported."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

from accumax._trees import Tree, is_key, map_nodes

# A variable's number, and its value.
Values = dict[int, Tree]


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_object(x: Any) -> bool:
    return _nnx() is not None and isinstance(x, _nnx().Pytree)


def is_optimizer(x: Any) -> bool:
    return _nnx() is not None and isinstance(x, _nnx().Optimizer)


def holds_only_params(model: Any) -> bool:
    return not jax.tree.leaves(_nnx().state(model, _nnx().Not(_nnx().Param)))


def state_of(optimizer: Any) -> Tree:
    return _nnx().as_pure(optimizer.opt_state)


def advance(optimizer: Any, state: Tree) -> None:
    """What `optimizer.update` does to the optimizer."""
    _nnx().update(optimizer.opt_state, _nnx().state(state))
    optimizer.step[...] += 1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Slot:
    number: int


class Objects:
    """The NNX objects in a tree. They are split together, so what they share stays shared.

    Attributes:
        rest: The tree, with no arrays where the objects stood.
        values: Of all their variables.
        trained: The numbers of the first object's variables that `wrt` picks.
    """

    def __init__(self, tree: Tree, wrt: Any = None) -> None:
        self.objects: list[Any] = []

        def slot(node: Any) -> _Slot:
            self.objects.append(node)
            return _Slot(len(self.objects) - 1)

        self.rest = map_nodes(slot, tree, _nnx().Pytree) if _nnx() else tree
        self._graph: Any
        self._graph, self._variables = self._split(self.objects) if self.objects else (None, {})
        self._paths = list(self._variables)
        self.values: Values = dict(enumerate(map(_value, self._variables.values())))
        picks = _nnx().filterlib.to_predicate(wrt) if wrt is not None else lambda *_: False
        named = enumerate(self._variables.items())
        self.trained = [i for i, (path, x) in named if path[0] == 0 and picks(path[1:], x)]

    def call(self, fn: Callable[[Tree], Any], rest: Tree, values: Values) -> tuple[Any, Values]:
        """`fn` of the tree with new objects that hold `values`, and what it has written to them."""
        if not self.objects:
            return fn(rest), {}
        objects = _nnx().merge(self._graph, self._state(values), copy=True)
        before = self._split(objects)[1]
        before = {path: jax.tree.leaves(x) for path, x in before.items()}
        result = fn(map_nodes(lambda slot: objects[slot.number], rest, _Slot))
        after = self._split(objects)[1]
        if new := after.keys() ^ before.keys():
            raise ValueError(
                f"The loss adds or removes the variable `{'.'.join(map(str, min(new)[1:]))}`, as "
                "`sow` does, but all micro-batches need the same model. Take it out with `nnx.pop` "
                "inside the loss, and return it in the aux."
            )
        return result, {
            i: _value(after[path])
            for i, path in enumerate(self._paths)
            if any(
                a is not b for a, b in zip(jax.tree.leaves(after[path]), before[path], strict=True)
            )
        }

    def carried(self, written: Iterable[int]) -> Values:
        """What must pass between micro-batches. Keys go along, for each replica to get its own."""
        keys = (i for i, x in self.values.items() if any(map(is_key, jax.tree.leaves(x))))
        numbers = {*written}
        return {i: self.values[i] for i in sorted(numbers.union(keys) if numbers else ())}

    def update(self, values: Values) -> None:
        """Writes to the caller's own objects."""
        if values:
            _nnx().update(self.objects, self._state(values))

    def parameters(self, values: Values, *, boxed: bool = False) -> Tree:
        """The trained ones as `nnx.Optimizer` gives them to optax, or `boxed` like gradients."""
        state = self._state({i: values[i] for i in self.trained}, skip=1)
        return state if boxed else _nnx().as_pure(state)

    def numbered(self, parameters: Tree) -> Values:
        """The inverse of `parameters`."""
        flat = dict(_nnx().to_flat_state(parameters))
        return {i: flat[self._paths[i][1:]] for i in self.trained}

    def _state(self, values: Values, skip: int = 0) -> Any:
        def variable(i: int, value: Tree) -> Any:
            structure = jax.tree.structure(self._variables[self._paths[i]])
            return jax.tree.unflatten(structure, jax.tree.leaves(value))

        flat = {self._paths[i][skip:]: variable(i, value) for i, value in values.items()}
        return _nnx().from_flat_state(flat)

    @staticmethod
    def _split(objects: list[Any]) -> tuple[Any, dict[Any, Any]]:
        graph, state = _nnx().split(objects)
        return graph, dict(_nnx().to_flat_state(state))


def _value(variable: Any) -> Tree:
    return _nnx().as_pure(variable)


def default_filter() -> Any:
    return _nnx().Param
