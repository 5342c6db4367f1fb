"""Messages as OpenAI and ShareGPT write them, in the form that chat templates read."""

import json
import re
from typing import Any

from accumax.slm.data.cells import objects, parsed, truth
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
# Other trainers' names for a message's weight, each with the value that means "do not learn".
SWITCHES = {"train": False, "training": False, "loss": False, "label": False, "masked": True}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video")
# An answer can be JSON with some of these keys, so it takes all three signs.
_SIGNS_OF_TURNS = [
    re.compile(pattern.replace("'", "[\"']"), re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"\A\s*(\[\s*)?{",
        rf"'(role|from)'\s*:\s*'({'|'.join(_ROLE_OF)})'|\A\s*\[.*'role'\s*:",
        r"'(content|value|tool_calls)'\s*:",
    )
]


def is_turns(value: Any) -> bool:
    """Whether this is messages, or text that spells some."""
    if isinstance(value, str):
        return all(sign.search(value) for sign in _SIGNS_OF_TURNS)
    return isinstance(value, list) or (isinstance(value, dict) and is_turns(repr(value)))


def unlearnt(messages: Messages) -> Messages:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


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
    # Templates ask whether a key is there, so one that is null or NaN must not be.
    message = {str(k).lower(): v for k, v in given.items() if v is not None and v == v}
    speaker = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if (role := _ROLE_OF.get(spoken := str(speaker).strip().lower())) is None:
        raise UserError(f"has the role {speaker!r:.40}. Use one of {', '.join(_ROLES)}.")

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spoken == "function_call" and not calls:
        calls, content = content, None
    if calls and (calls := _json(calls)):
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if content in (None, "") and message.get("refusal"):
        content = message.pop("refusal")
    content = "" if content is None and calls else _text(content, role)
    if (learnt := truth(weight := message.pop("weight", 1))) is None:
        raise UserError(f"has the weight {weight!r:.40}. Use 1 to learn it, or 0 not to.")
    if role == "assistant":
        learnt &= all(truth(message.get(name)) is not off for name, off in SWITCHES.items())
    return {"role": role, "content": content} | message | ({} if learnt else {"weight": 0})


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and (role != "tool" or _are_parts(content)):
        return "".join(map(_part, content))
    if type(content) in (int, float) or (role == "tool" and content is not None):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise UserError('needs a "content" string, a list of text parts, or "tool_calls".')


def _are_parts(result: list[Any]) -> bool:
    """A tool's result can also be a list of its own, such as the hits of a search."""
    kinds = [item.get("type") if isinstance(item, dict) else None for item in result]
    return bool(kinds) and all(kind in _TEXT_PARTS[1:] + _MEDIA_PARTS for kind in kinds)


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else part
    text = part.get("text", part.get("refusal")) if isinstance(part, dict) else None
    if kind not in _TEXT_PARTS or not isinstance(text, str):
        raise UserError(
            f"has a part of type {kind!r:.40}, but the model reads only text. Remove it, or move "
            'it to "reasoning_content" or "tool_calls" if it belongs there.'
        )
    return text


def _call(call: Any) -> dict[str, Any]:
    call = _json(call)
    function = _json(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError('has a tool call with no "name". Write it as OpenAI does.')
    # The arguments stand in the function or beside it, under one of several names.
    fields = {k: v for k, v in [*call.items(), *function.items()] if v not in (None, "", {})}
    given = [name for name in _ARGUMENTS if name in fields]
    others = fields.keys() - {"name", "function", "type", "id", "call_id", "index", "description"}
    if len(given) > 1 or (others and not given):
        names = ", ".join(f'"{name}"' for name in given or sorted(map(str, others)))
        raise UserError(f'has a tool call with {names[:200]}. Put its arguments in "arguments".')
    # OpenAI sends the arguments as a string of JSON, which a template would quote a second time.
    arguments = _json(fields[given[0]] or {}) if given else {}
    rest = {k: v for k, v in call.items() if v is not None and k not in ("name", *_ARGUMENTS)}
    return rest | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _json(value: Any) -> Any:
    try:
        return parsed(value, "tool_calls")
    except UserError as error:
        raise UserError(f"has a tool call that is not JSON ({value[:40]!r}). Mend it.") from error
