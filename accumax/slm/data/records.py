"""What a record's columns mean: a document, a conversation, or a prompt and its answer."""

import decimal
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from accumax.slm.data.containers import HALF_PAIR_MESSAGE
from accumax.slm.data.messages import Messages, objects, standardize
from accumax.slm.errors import UserError

# The columns that each kind of record must have.
_KINDS = (
    ("messages",),
    ("conversations",),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("text",),
)
_REQUIRED = tuple(field for kind in _KINDS for field in kind)
_OPTIONAL = ("input", "history", "system", "tools")
FIELDS = _REQUIRED + _OPTIONAL


class Chat(NamedTuple):
    """`plain` is a single exchange as prompt and completion, for a model with no chat template."""

    messages: Messages
    tools: list[dict[str, Any]] | None = None
    plain: tuple[str, str] | None = None
    where: str = ""


class Columns:
    """Which column holds each field. `choices` are the values of `--column`, as `FIELD=NAME`."""

    def __init__(self, choices: Iterable[str] = ()) -> None:
        self.chosen = {}
        for choice in choices:
            field, _, name = choice.lower().partition("=")
            if not name:  # `--column messages` picks that field, and any other name is the text.
                field, name = field if field in _REQUIRED else "text", field
            if field not in FIELDS:
                raise UserError(
                    f"--column {choice}: write FIELD=NAME, with FIELD one of {', '.join(FIELDS)}."
                )
            self.chosen[field] = name.strip()
        # A column that was chosen for one field no longer stands for the field of its own name.
        self.names = {f: f for f in FIELDS if f not in self.chosen.values()} | self.chosen
        self._kinds = [kind for kind in _KINDS if self.chosen.keys() & kind] or list(_KINDS)

    def interpret(self, record: Any, where: str) -> str | Chat:
        try:
            fields = self._fields(record)
            return _example(self._kind(fields, record), fields, where)
        except UserError as error:
            raise UserError(f"{where}: {error}") from error
        except RecursionError as error:
            raise UserError(f"{where}: the record is nested too deeply. Flatten it.") from error

    def _fields(self, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise UserError('expected an object, such as one with a "text" string.')
        columns: dict[str, Any] = {}
        for key, value in record.items():
            if (name := key.strip().lower()) in columns and name in self.names.values():
                raise UserError(
                    f'two columns are called "{name}", in some letter case. Rename one.'
                )
            columns[name] = value
        for field in self.chosen.keys() & _OPTIONAL:
            if self.chosen[field] not in columns:
                raise UserError(f'{_found(record)}, but not "{self.chosen[field]}". Mend --column.')
        fields = {field: columns.get(name) for field, name in self.names.items()}
        return {field: value for field, value in fields.items() if value is not None}

    def _kind(self, fields: dict[str, Any], record: dict[str, Any]) -> str:
        kinds = [kind for kind in self._kinds if fields.keys() >= set(kind)]
        # In a table of mixed records, the cells of the other kinds are there but empty.
        kinds = [kind for kind in kinds if any(fields[f] != "" for f in kind)] or kinds[-1:]
        # Data sets often keep the columns that their messages were made from.
        if len(kinds) == 1 or ("messages",) in kinds:
            return kinds[0][0]
        if kinds:
            options = " or ".join(f"--column {kind[0]}={self.names[kind[0]]}" for kind in kinds)
            raise UserError(f"{_found(record)}, which is ambiguous. Choose with {options}.")
        wanted = "; ".join(" and ".join(self.names.get(f, f) for f in kind) for kind in self._kinds)
        raise UserError(
            f"{_found(record)}, but a record needs a value for: {wanted}. Name your columns, as in "
            "--column text=NAME, or --column prompt=NAME --column completion=NAME."
        )


def _found(record: dict[str, Any]) -> str:
    names = ", ".join(f'"{name[:40]}"' for name in list(record)[:30])
    return f"found the columns {names}" if names else "found no columns"


def _example(kind: str, fields: dict[str, Any], where: str) -> str | Chat:
    if kind == "text":
        if not isinstance(fields["text"], str):
            raise UserError('expected a "text" string. Choose another column with --column.')
        return _checked(fields["text"])

    plain = None
    if kind in ("messages", "conversations"):
        messages = standardize(fields[kind], kind)
    elif kind == "prompt" and _is_turns(fields["prompt"]):
        completion = fields["completion"]
        if not _is_turns(completion):
            completion = [{"role": "assistant", "content": _string(fields, "completion")}]
        messages = standardize(fields["prompt"], "prompt")
        messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
        messages += standardize(completion, "completion")
    else:
        asking = ("prompt",) if kind == "prompt" else ("instruction", "input")
        prompt = "\n\n".join(filter(None, (_string(fields, field) for field in asking)))
        answer = _string(fields, "completion" if kind == "prompt" else "output")
        messages = [*_history(fields), *_exchange(prompt, answer)]
        plain = prompt + ("" if kind == "prompt" else "\n\n"), answer
    if not any(message["role"] == "assistant" for message in messages):
        raise UserError("no message is the assistant's, so nothing can be learnt. Remove it.")
    if messages[0]["role"] != "system" and (system := _string(fields, "system")):
        messages.insert(0, {"role": "system", "content": system})
    tools = objects(fields.get("tools") or [], "tools") or None
    return Chat(_checked(messages), _checked(tools), plain if len(messages) == 2 else None, where)


def _is_turns(value: Any) -> bool:
    """A list of messages, or a table's cell that spells one."""
    if isinstance(value, str):
        return bool(re.match(r"""\[\s*{\s*["'](role|content)["']\s*:""", value))
    return isinstance(value, list)


def _exchange(question: Any, answer: Any) -> Messages:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _history(fields: dict[str, Any]) -> Messages:
    """Alpaca's earlier exchanges."""
    history = fields.get("history") or []
    try:
        pairs = json.loads(history) if isinstance(history, str) else history
        messages = [message for pair in pairs for message in _exchange(*pair)]
    except (TypeError, ValueError) as error:
        raise UserError('"history" must be a list of [question, answer] pairs.') from error
    return standardize(messages, "history")


def _string(fields: dict[str, Any], field: str) -> str:
    value = fields.get(field, "")
    if value != value:  # NaN is how pandas writes an empty cell.
        return ""
    if type(value) not in (str, int, float, decimal.Decimal):
        raise UserError(f'"{field}" must be a string, not {value!r:.40}.')
    return str(value)


def _checked(value: Any) -> Any:
    """`value` in JSON's own types, with all of its strings valid Unicode."""
    if isinstance(value, dict):
        return {_checked(key): _checked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_checked, value))
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeError as error:
            raise UserError(HALF_PAIR_MESSAGE) from error
    if isinstance(value, decimal.Decimal):
        return float(value)
    return value if isinstance(value, str | int | float | None) else str(value)
