"""What a chat template leaves out of a conversation.

Each part gets a probe of its own, a number that no text contains. A part whose probe is not in the
rendered text was left out. One rule then holds for all of them: if the part belongs to an answer
that is learnt, and is left out even where the conversation ends with that answer, the model would
learn another answer than the data gives, which is refused. Any other part is counted.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from accumax.slm.data.messages import SWITCHES
from accumax.slm.data.records import Chat
from accumax.slm.data.template import PROBE, Template
from accumax.slm.errors import UserError

_TEXTS = {
    "system": "system messages",
    "user": "users' messages",
    "assistant": "answers' text",
    "tool": "tools' results",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
# Those that get a probe, or that say nothing to the model.
_KNOWN = {"role", "content", "tool_calls", "id", "tool_call_id", "weight", *_REASONING, *SWITCHES}
_PROBES = re.compile(rf"{PROBE}\d{{9}}")


class Omission(NamedTuple):
    """A kind of part that is left out. `answer` is the number of a message that this breaks."""

    part: str
    answer: int | None = None


def omissions(chat: Chat, template_for: Callable[[Any, Any], Template]) -> list[Omission]:
    """One for each kind of part. `template_for` takes the tools and the options."""
    probes = _Probes()
    tools = chat.tools and [probes.in_function(tool, "tools") for tool in chat.tools]
    messages = [probes.in_message(message, i) for i, message in enumerate(chat.messages)]
    template = template_for(tools, chat.options)
    text = template.tries(messages, prompt=False)
    if text is None:
        return [Omission("parts that could not be checked")]

    written, checked = set(_PROBES.findall(text)), set()
    found: dict[str, Omission] = {}
    for probe, (part, answer) in probes.places.items():
        if probe in written:
            continue
        found.setdefault(part, Omission(part))
        if answer is not None and part not in checked:
            # Once for each kind of part, so that the time grows only with the conversation.
            checked.add(part)
            if probe not in (template.tries(messages[: answer + 1], prompt=False) or ""):
                found[part] = Omission(part, answer + 1)
    return [*found.values(), *(Omission(f'"{name}"') for name in _unnamed(chat, template.source))]


def _unnamed(chat: Chat, source: str) -> list[str]:
    """Other fields, which can be of any type, and which the template's source does not name."""
    fields = [*(chat.options or {}).items()]
    for message in chat.messages:
        known = _KNOWN | {"name"} if message["role"] == "tool" else _KNOWN
        fields += [(name, value) for name, value in message.items() if name not in known]
    filled = {name for name, value in fields if value not in ("", [], {})}
    return sorted(name for name in filled if not re.search(rf"\b{re.escape(name)}\b", source))


def refuse_broken_answers(found: list[Omission]) -> None:
    for part, answer in found:
        if answer:
            raise UserError(
                f"the model's chat template leaves out {part}, so it would learn message {answer} "
                "without. Use a model whose template has that, or remove it from the data."
            )


class _Probes:
    """`places` has, for each probe, its kind of part and the learnt answer that it is in."""

    def __init__(self) -> None:
        self.places: dict[str, tuple[str, int | None]] = {}

    def _new(self, part: str, answer: int | None) -> str:
        probe = f"{PROBE}{len(self.places):09}"
        self.places[probe] = part, answer
        return probe

    def in_function(self, item: Any, part: str, answer: int | None = None) -> dict[str, Any]:
        """A tool or a call of one."""
        if isinstance(item.get("function"), dict):
            return item | {"function": self.in_function(item["function"], part, answer)}
        probed = item | {"name": f"{self._new(part, answer)}{item.get('name', '')}"}
        if (arguments := item.get("arguments")) and isinstance(arguments, dict):
            name = next(iter(arguments))
            probed["arguments"] = arguments | {name: self._new("calls' arguments", answer)}
        return probed

    def in_message(self, message: dict[str, Any], i: int) -> dict[str, Any]:
        is_assistants = message["role"] == "assistant"
        answer = i if is_assistants and message.get("weight", 1) else None
        probed = dict(message)
        if "tool_calls" in message:
            calls = message["tool_calls"]
            probed["tool_calls"] = [self.in_function(call, "tool calls", answer) for call in calls]
        # Data sets repeat the reasoning under several names, and any one of them will do.
        thoughts: dict[str, str] = {}
        for name in _REASONING:
            if thought := str(message.get(name) or "").strip():
                if thought not in thoughts:
                    thoughts[thought] = self._new("reasoning", answer) + thought
                probed[name] = thoughts[thought]
        thought, closing, said = message["content"].rpartition("</think>")
        if is_assistants and (inner := thought.replace("<think>", "", 1).strip()):
            marked = thoughts.get(inner) or self._new("reasoning", answer) + inner
            thought = thought.replace(inner, marked, 1)
        elif not is_assistants:
            thought, closing, said = "", "", message["content"]
        if said.strip():
            said = self._new(_TEXTS[message["role"]], answer) + said
        return probed | {"content": thought + closing + said}
