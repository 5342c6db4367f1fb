"""Messages as OpenAI and ShareGPT write them, in the form that chat templates read."""

import ast
import json
from typing import Any

from accumax.slm.errors import UserError

Messages = list[dict[str, Any]]

MOST_MESSAGES = 10_000
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bing", "bard", "function_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects. A table's cell holds it as JSON, or as Python if pandas wrote it."""
    if isinstance(value, str):
        value = _parsed(value, name)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f'"{name}" must be a list of objects.')
    return value


def _parsed(text: str, name: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UserError(f'"{name}" must be a list of objects or its JSON, not {text[:40]!r}.')


def standardize(value: Any, name: str) -> Messages:
    """Each message gets a `role`, a `content` string, and tool calls whose arguments are parsed."""
    given, messages = objects(value, name), []
    if len(given) > MOST_MESSAGES:
        raise UserError(f"the conversation has over {MOST_MESSAGES:,} messages. Split it.")
    for number, message in enumerate(given, 1):
        try:
            messages.append(_message(message))
        except UserError as error:
            raise UserError(f"message {number} {error}") from error
    return messages


def _message(given: dict[str, Any]) -> dict[str, Any]:
    # Templates ask whether a key is there, so one that is null must not be.
    message = {key.lower(): value for key, value in given.items() if value is not None}
    speaker = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if (role := _ROLE_OF.get(str(speaker).strip().lower())) is None:
        raise UserError(f"has the role {speaker!r:.40}. Use one of {', '.join(_ROLES)}.")

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls:
        calls = _json(calls)
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if content is None:
        content = "" if calls else message.pop("refusal", None)
    if isinstance(content, list):
        content = "".join(map(_part, content))
    if not isinstance(content, str):
        raise UserError('needs a "content" string, a list of text parts, or "tool_calls".')
    if (weight := message.pop("weight", 1)) not in (0, 1, "0", "1"):
        raise UserError(f"has the weight {weight!r:.40}. Use 1 to learn it, or 0 not to.")
    return {"role": role, "content": content} | message | ({} if int(weight) else {"weight": 0})


def _part(part: Any) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else part
        raise UserError(
            f"has a part of type {kind!r:.40}, but the model reads only text. Remove it."
        )
    return text


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError('has a tool call with no "name". Write it as OpenAI does.')
    # OpenAI sends the arguments as a string of JSON, which a template would quote a second time.
    arguments = _json(function.get("arguments") or {})
    rest = {} if call is function else {k: v for k, v in call.items() if v is not None}
    return rest | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UserError(f"has a tool call that is not JSON ({error}). Mend it.") from error
