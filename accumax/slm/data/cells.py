"""Lists and objects that a cell spells as text: in JSON, or as Python and NumPy print them."""

import ast
import io
import json
import tokenize
from typing import Any

from accumax.slm.errors import UserError

_ATOMS = (tokenize.STRING, tokenize.NUMBER, tokenize.NAME)


def parsed(value: Any, name: str) -> Any:
    """What `value` spells if it is a string, or else `value`. An error calls it `name`."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, _printed):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, tokenize.TokenError):
            continue
    raise UserError(f'"{name}" must be a list of objects or its JSON, not {value[:40]!r}.')


def _printed(text: str) -> Any:
    """NumPy puts no commas between items, and Python would join two such strings into one."""
    parts, after_item = [], False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.string == "...":
            raise ValueError("NumPy left out the middle of a long list.")
        if token.string.strip():
            is_atom = token.type in _ATOMS
            parts += [","] * (after_item and (is_atom or token.string in "[{")) + [token.string]
            after_item = is_atom or token.string in ")]}"
    return ast.literal_eval(_Unwrapped().visit(ast.parse("".join(parts), mode="eval")))


class _Unwrapped(ast.NodeTransformer):
    """Takes the x of `array(x, dtype=object)`, `list(x)` and `np.int64(x)`. Nothing is run."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func)
        wraps = node.args and (name in ("array", "list") or name.startswith("np."))
        return self.visit(node.args[0]) if wraps else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(None) if node.id == "nan" else node


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects. The list, or each of its items, may be spelled as text."""
    value = parsed(value, name)
    items = [parsed(item, name) for item in value] if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise UserError(f'"{name}" must be a list of objects.')
    return items


def truth(value: Any) -> bool | None:
    """True, false, 1 or 0 in any spelling. `None` for anything else."""
    meanings = {"true": True, "1": True, "false": False, "0": False}
    return meanings.get(str(value).strip().lower().removesuffix(".0"))
