"""The one place that reads the call stack.

An optax wrapper tells its member nothing about itself, so the stack is the only way to learn that
one is there. This relies on no more than optax's habit of naming its functions `update` or
`update_fn`. If that changes, nothing is found and the call goes through; `test_wrappers.py`
notices.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple


class Caller(NamedTuple):
    """An optax `update` that is running, and its arguments as they now stand."""

    update: Callable[..., Any]
    arguments: tuple[Any, Any, Any]
    extras: dict[str, Any]


def outermost_optax_update() -> Caller | None:
    """The outermost one between the caller's caller and any other accumax code."""
    frame, found, outside = inspect.currentframe(), None, False
    while frame := frame.f_back if frame else None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "accumax" and outside:
            break
        outside |= package != "accumax"
        code = frame.f_code
        if (
            package == "optax"
            and code.co_name.endswith(("update", "update_fn"))
            and code.co_argcount == 3
        ):
            found = frame
    if found is None:
        return None
    code, local = found.f_code, found.f_locals
    cells = tuple(types.CellType(local.get(name)) for name in code.co_freevars)
    first, second, third = (local.get(name) for name in code.co_varnames[:3])
    update = types.FunctionType(code, found.f_globals, closure=cells)
    keywords = code.co_varnames[3 : 3 + code.co_kwonlyargcount]
    update.__kwdefaults__ = {name: local.get(name) for name in keywords}
    return Caller(update, (first, second, third), local.get("extra_args", {}))
