"""What a record's columns mean: a document, a conversation, or a prompt and its answer."""

import decimal
from collections.abc import Iterable
from typing import Any, NamedTuple

from accumax.slm.data.cells import objects, parsed, truth
from accumax.slm.data.messages import Messages, is_turns, standardize, unlearnt
from accumax.slm.data.tables import Row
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
# Those that any conversation or exchange may have.
_SHARED = ("tools", "functions", "chat_template_kwargs", "label", "kto_tag")
_OPTIONAL = ("input", "history", "system", *_SHARED)
FIELDS = _REQUIRED + _OPTIONAL
_ALPACA = ("instruction", "input", "output")
# These would steer the rendering itself, and not the template.
_NO_OPTIONS = ("messages", "tools", "add_generation_prompt", "continue_final_message")


class Chat(NamedTuple):
    """A conversation, as a record gives it.

    Attributes:
        options: More variables for the chat template.
        plain: A single exchange as prompt and completion, for a model with no chat template.
        unused: The record's columns that have no part in it.
    """

    messages: Messages
    tools: list[dict[str, Any]] | None = None
    plain: tuple[str, str] | None = None
    where: str = ""
    options: dict[str, Any] | None = None
    unused: tuple[str, ...] = ()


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
            kind = self._kind(fields, record)
            if kind == "text":
                return _document(fields)
            chat, used = _chat(kind, fields)
            # An empty field loses nothing.
            used |= {field for field in self.names if fields.get(field) in (None, "", [])}
            taken = {self.names.get(field) for field in used}
            unused = tuple(key for key in record if key.strip().lower() not in taken)
            return chat._replace(where=where, unused=tuple(filter(None, unused)))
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
            if isinstance(record, Row) and name in self.names.values() and is_turns(value):
                value = objects(value, key)
            columns[name] = value if value == value else ""  # NaN is pandas' empty cell.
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


def _document(fields: dict[str, Any]) -> str:
    if not isinstance(fields["text"], str):
        raise UserError(
            'expected a "text" string. Choose another column with --column, or if this one holds '
            "messages, give --column messages=NAME."
        )
    return _checked(fields["text"])


def _chat(kind: str, fields: dict[str, Any]) -> tuple[Chat, set[str]]:
    """Also gives the fields that went into it."""
    plain, used = None, {kind, *_SHARED}
    if kind in ("messages", "conversations"):
        messages = standardize(fields[kind], kind)
    elif kind == "prompt" and (is_turns(fields["prompt"]) or is_turns(fields["completion"])):
        messages = unlearnt(_turns(fields, "prompt", "user"))
        messages += _turns(fields, "completion", "assistant")
        used |= {"completion"}
    else:
        *asking, answering = ("prompt", "completion") if kind == "prompt" else _ALPACA
        prompt = "\n\n".join(filter(None, (_string(fields, field) for field in asking)))
        answer = _string(fields, answering)
        messages = [*_history(fields), *_exchange(prompt, answer)]
        plain = prompt + ("" if kind == "prompt" else "\n\n"), answer
        used |= {*asking, answering, "history"}
    if not any(message["role"] == "assistant" for message in messages):
        raise UserError("no message is the assistant's, so nothing can be learnt. Remove it.")
    if _is_rejected(fields) or not any(m["content"] or len(m) > 2 for m in messages):
        messages = unlearnt(messages)
    if messages[0]["role"] != "system" and (system := _string(fields, "system")):
        messages.insert(0, {"role": "system", "content": system})
    if messages[0]["content"] == str(fields.get("system")):
        used |= {"system"}
    chat = Chat(_checked(messages), _checked(_tools(fields)), plain if len(messages) == 2 else None)
    return chat._replace(options=_checked(_options(fields))), used


def _turns(fields: dict[str, Any], field: str, role: str) -> Messages:
    if is_turns(fields[field]):
        return standardize(fields[field], field)
    return [{"role": role, "content": _string(fields, field)}]


def _exchange(question: Any, answer: Any) -> Messages:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _history(fields: dict[str, Any]) -> Messages:
    """Alpaca's earlier exchanges."""
    history = parsed(fields.get("history") or [], "history")
    messages: Messages = []
    for item in history if isinstance(history, list | tuple) else [history]:
        if isinstance(item, list | tuple) and len(item) == 2:
            messages += item if all(isinstance(x, dict) for x in item) else _exchange(*item)
        elif isinstance(item, dict) and is_turns(item):
            messages.append(item)
        else:
            raise UserError(
                '"history" must be a list of [question, answer] pairs or of messages with a '
                f'"role" and a "content", but it holds {item!r:.60}.'
            )
    return standardize(messages, "history")


def _is_rejected(fields: dict[str, Any]) -> bool:
    """Preference data marks with a false label an answer that the model should not give."""
    for field in ("label", "kto_tag"):
        if truth(fields.get(field)) is False:
            if field == "label" and str(fields[field]).strip().lower() != "false":
                raise UserError(
                    '"label" is 0, which can be a class or can mark a bad answer. Write false to '
                    "leave the record out, or rename the column to train on it."
                )
            return True
    return False


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    """`functions` is OpenAI's older form, without the object around each."""
    tools, functions = (objects(fields.get(name) or [], name) for name in ("tools", "functions"))
    wrapped = (f if "function" in f else {"type": "function", "function": f} for f in functions)
    return tools + [tool for tool in wrapped if tool not in tools] or None


def _options(fields: dict[str, Any]) -> dict[str, Any] | None:
    options = parsed(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise UserError('"chat_template_kwargs" must be an object.')
    if taken := sorted(options.keys() & _NO_OPTIONS):
        raise UserError(f'"chat_template_kwargs" cannot set "{taken[0]}". Remove that key.')
    return {str(name): value for name, value in options.items() if value is not None} or None


def _string(fields: dict[str, Any], field: str) -> str:
    value = fields.get(field, "")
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
            raise UserError(
                "a \\u escape is half of a surrogate pair. Mend or remove it."
            ) from error
    if isinstance(value, decimal.Decimal):
        return float(value)
    return value if isinstance(value, str | int | float | None) else str(value)
