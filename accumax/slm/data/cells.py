"""Lists and objects that a cell spells as text: in JSON, or as Python and NumPy print them."""

import ast
import json
import re
from typing import Any

from accumax.slm.errors import UserError

# A string, a number or a name; or else any other character. The `tokenize` module would take time
# that grows with the square of a line's length.
_TOKEN = re.compile(r"""(u?(["'])(?:\\.|(?!\2)[^\\])*+\2?|-?[\w.]+(?:[-+]\d+)?)|\S""", re.DOTALL)


def parsed(value: Any, name: str) -> Any:
    """What `value` spells if it is a string, or else `value`. An error calls it `name`."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, _printed):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    raise UserError(f'"{name}" must be a list of objects or its JSON, not {value[:40]!r}.')


def _printed(text: str) -> Any:
    """NumPy puts no commas between items, and Python would join two such strings into one."""
    parts, after_item = [], False
    for match in _TOKEN.finditer(text):
        token, is_atom = match[0], bool(match[1])
        if token == "...":
            raise ValueError("NumPy left out the middle of a long list.")
        parts += [",", token] if after_item and (is_atom or token in "[{") else [token]
        after_item = is_atom or token in ")]}"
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
