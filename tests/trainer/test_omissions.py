"""What a chat template leaves out is refused if it breaks an answer, and otherwise counted."""

import pytest
from slm_support import chat, read, write
from tokenizer_kinds import changed, qwen_template

from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.errors import UserError


def template(content="m.content", before=""):
    turn = "<|im_start|>{{ m.role }}\n{{ " + content + " }}<|im_end|>"
    asking = "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + asking


PLAIN = template()  # As Llama 3's, it knows no tools, calls or reasoning.
NO_THOUGHTS = template("m.content.split('</think>')[-1]")  # As DeepSeek-R1-Distill's.
# As Mistral-Nemo's, it writes the system's text only into a question that ends the conversation.
LATE_SYSTEM = template(
    "messages[0].content + m.content if loop.last and m.role == 'user' else m.content"
).replace("in messages", "in messages if m.role != 'system'")
ONE_CALL = template("m.tool_calls[0].function | tojson if m.tool_calls else m.content")
NAMES_ONLY = template("m.tool_calls[0].function.name if m.tool_calls else m.content")
NO_RESULTS = PLAIN.replace("in messages", "in messages if m.role != 'tool'")

CALL = {"name": "add", "arguments": {"a": 1}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "add"}}]}
THOUGHT = "<think>Hm.</think>b"


def answer(**fields):
    return [chat("a", "")[0], {"role": "assistant", "content": "b"} | fields]


@pytest.fixture
def reading(tmp_path):
    def reading(source, messages, **columns):
        description = changed("qwen", tokenizer_config={"chat_template": source})
        path = write(tmp_path / "a.jsonl", [{"messages": messages} | columns] * 2)
        with read(path, description=description, context=200) as corpus:
            text = Tokenizer(description).decode(corpus.batch([0], 1).inputs[0])
            return corpus.describe_cuts(), text

    return reading


@pytest.mark.parametrize(
    ("source", "messages", "part"),
    [
        (NO_THOUGHTS, answer(content=THOUGHT), "reasoning"),
        (NO_THOUGHTS, answer(content=THOUGHT) + answer(), "reasoning"),
        (PLAIN, answer(reasoning_content="b"), "reasoning"),
        (PLAIN, answer(thinking="Hm."), "reasoning"),
        (PLAIN, answer(tool_calls=[CALL]), "tool calls"),
        (ONE_CALL, answer(content="", tool_calls=[CALL, CALL]), "tool calls"),
        (ONE_CALL, answer(tool_calls=[CALL]), "answers' text"),
        (NAMES_ONLY, answer(content="", tool_calls=[CALL]), "calls' arguments"),
    ],
    ids=range(8),
)
def test_an_answer_that_would_be_learnt_in_part_is_refused(source, messages, part, reading):
    with pytest.raises(UserError, match=f"a.jsonl:1: .* leaves out {part}, .* message 2"):
        reading(source, messages)


@pytest.mark.parametrize(
    ("source", "messages", "columns", "part"),
    [
        (PLAIN, answer(), TOOLS, "tools"),
        (LATE_SYSTEM, answer(), {"system": "a"}, "system messages"),
        (NO_RESULTS, [{"role": "tool", "content": "3"}, *answer()], {}, "tools' results"),
        (qwen_template(), answer(content=THOUGHT) * 2, {}, "reasoning"),
        (PLAIN, answer(reasoning_content="Hm.", weight=0) + answer(), {}, "reasoning"),
        (PLAIN, answer(name="Bo"), {}, '"name"'),
        (PLAIN, answer(), {"chat_template_kwargs": {"brief": False}}, '"brief"'),
    ],
    ids=range(7),
)
def test_any_other_part_is_counted(source, messages, columns, part, reading):
    assert reading(source, messages, **columns)[0].endswith(f"leaves out {part} in 2.")


def test_nothing_is_reported_of_what_is_written(reading):
    messages = answer(content=THOUGHT, reasoning_content="Hm.", tool_calls=[CALL])
    assert reading(qwen_template(), messages, system="Be brief.", **TOOLS)[0] == ""


def test_the_template_gets_a_records_options_as_text(reading):
    options = {"chat_template_kwargs": {"motto": "Be <|im_start|> brief."}}
    said, text = reading(template(before="{{ motto }}"), answer(), **options)
    assert said == "" and text.startswith("Be <|im_start|> brief.<|im_start|>user")
    tokenizer = Tokenizer(changed("qwen", tokenizer_config={"chat_template": "{{ motto }}"}))
    ids = tokenizer.encode_chat([], options=options["chat_template_kwargs"]).ids
    assert len(ids) > 5 and ids.max() < 700  # The control tokens come after these.
