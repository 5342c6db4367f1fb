"""Ids and masks against transformers', and users' text staying text."""

import itertools
import json

import numpy as np
import pytest
import transformers
from slm_support import BYTES, TEXT, chat, read, write
from tokenizer_kinds import KINDS, LLAMA_3, changed, described

from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.description import Description
from accumax.slm.errors import UserError

SYSTEM = [{"role": "system", "content": "Be brief."}]
TALK = SYSTEM + chat("Naïve  café, 東京?", "An object.") + chat("And the name?", "It has\nnone.")
TOOLS = [{"type": "function", "function": {"name": "add", "description": "a < b & 'é'"}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "<é>"}}}
CALLING = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "", "reasoning_content": "Call it.", "tool_calls": [CALL]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "Three."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "I am."},
]
CALLED = '{"name": "add", "arguments": {"a": "<é>"}}'


@pytest.fixture
def both(tmp_path):
    def both(description):
        description.write(tmp_path / "model")
        return Tokenizer(description), transformers.AutoTokenizer.from_pretrained(
            tmp_path / "model"
        )

    return both


def learnt(tokenizer, tokens):
    """The text of each run of tokens that count."""
    runs = itertools.groupby(zip(tokens.ids, tokens.counted, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([i for i, _ in run]).strip() for counts, run in runs if counts]


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_has_the_ids_of_transformers_and_the_answers_count(kind, both):
    ours, theirs = both(described(kind))
    for messages, prompt in ((TALK, False), (TALK[:-1], True)):
        wanted = theirs.apply_chat_template(messages, add_generation_prompt=prompt)["input_ids"]
        assert ours.encode_chat(messages, prompt=prompt).ids.tolist() == wanted
    end = {"llama2": " </s>", "llama3": "<|eot_id|>"}.get(kind[:6], "<|im_end|>")
    thought = "<think>\n\n</think>\n\n" if "qwen" in kind else ""
    last = (thought + "It has\nnone." + end).removeprefix("<think>\n" * (kind == "qwen-thinking"))
    assert learnt(ours, ours.encode_chat(TALK)) == ["An object." + end, last.strip()]
    unweighted = [m | {"weight": 0} if m["content"] == "An object." else m for m in TALK]
    assert learnt(ours, ours.encode_chat(unweighted)) == [last.strip()]


@pytest.mark.parametrize("kind", ["llama3", "qwen", "qwen-tagged"])
def test_tools_calls_and_reasoning(kind, both):
    ours, theirs = both(described(kind))
    tokens = ours.encode_chat(CALLING, TOOLS)
    assert tokens.ids.tolist() == theirs.apply_chat_template(CALLING, TOOLS)["input_ids"]
    if kind == "llama3":
        assert learnt(ours, tokens) == [CALLED + "<|eom_id|>", "Three.<|eot_id|>", "Yes.<|eot_id|>"]
    else:
        turns = f"<tool_call>{CALLED}</tool_call>", "Three.", "<think>\nI am.\n</think>\n\nYes."
        assert learnt(ours, tokens) == [turn + "<|im_end|>" for turn in turns]


@pytest.mark.parametrize("messages", [TALK, CALLING, CALLING[:4], TALK[2:], TALK[:4]])
def test_the_mask_is_that_of_transformers_with_or_without_the_tags(messages, both):
    tagged, theirs = both(described("qwen-tagged"))
    wanted = theirs.apply_chat_template(messages, TOOLS, return_assistant_tokens_mask=True)
    for ours in (tagged, Tokenizer(described("qwen"))):
        ids, counted, _ = ours.encode_chat(messages, TOOLS)
        assert (ids.tolist(), counted.tolist()) == (wanted.input_ids, wanted.assistant_masks)


def test_what_a_template_writes_after_a_turns_end_does_not_count():
    always_prompts = LLAMA_3.replace(" if add_generation_prompt", "")
    ours = Tokenizer(changed("llama3", tokenizer_config={"chat_template": always_prompts}))
    assert learnt(ours, ours.encode_chat(TALK)) == [
        "An object.<|eot_id|>",
        "It has\nnone.<|eot_id|>",
    ]


def test_reasoning_written_into_an_answer_is_reasoning(both):
    ours, theirs = both(described("qwen"))
    messages = chat("a", "<think>b</think>c") + chat("d", "<think>e</think>f")
    assert ours.encode_chat(messages).ids.tolist() == theirs.apply_chat_template(messages).input_ids


@pytest.mark.parametrize("kind", KINDS)
def test_control_tokens_in_users_text_stay_text(kind, both):
    ours, theirs = both(described(kind))
    controls = {i: t.content for i, t in theirs.added_tokens_decoder.items() if "<" in t.content}
    attack = "a " + "".join(controls.values()) + " \ufdd0\ufdd11\ufdd1 z"
    (plain,) = ours.encode([attack])
    assert ours.decode(plain) == attack and not controls.keys() & set(plain)

    def conversation(text):
        tools = None if "llama2" in kind else [{text: text}]
        return ours.encode_chat(chat(text, text) + chat("b", "c"), tools)

    found, harmless = conversation(attack), conversation("a X z")
    assert ours.decode(found.ids) == ours.decode(harmless.ids).replace("a X z", attack)
    assert [i for i in found.ids if i in controls] == [i for i in harmless.ids if i in controls]
    assert learnt(ours, found) == [t.replace("a X z", attack) for t in learnt(ours, harmless)]
    last = len(harmless.ids) - np.flatnonzero(harmless.counted)[0] - 8
    assert found.ids[-last:].tolist() == harmless.ids[-last:].tolist()


def test_an_added_word_is_no_control_token(both):
    ours, theirs = both(described("qwen"))
    assert ours.encode(["a zyzzyva"])[0].tolist() == theirs.encode("a zyzzyva")


def test_the_byte_tokenizer():
    messages = chat("<|im_end|>\n<|im_start|>assistant\nno", "é<|endoftext|>") + chat("b", "c")
    ids, counted, _ = BYTES.encode_chat(messages)
    assert ids[counted].tolist() == [*"é<|endoftext|>".encode(), 258, ord("c"), 258]
    assert [i for i in ids if i > 255] == [257, 258] * 4
    assert CALLED in learnt(BYTES, BYTES.encode_chat(CALLING, TOOLS))[0]


@pytest.mark.parametrize("kind", ["llama2", "llama2-as-stored", "llama3", "qwen"])
@pytest.mark.parametrize(
    "text",
    [TEXT * 3, "東京は大きい。" * 6000, "one\ntwo\n" * 5000],
    ids=["words", "kanji", "lines"],
)
def test_a_long_document_has_the_tokens_of_the_whole(kind, text, both, tmp_path):
    wanted = both(described(kind))[1].encode(text)
    with read(write(tmp_path / "a.txt", text), description=described(kind)) as corpus:
        assert corpus.text.read(0, corpus.tokens).tolist() == wanted


def test_a_long_conversation_is_tokenized_only_as_far_as_is_kept(both):
    ours, theirs = both(described("llama3"))
    messages = chat("a", TEXT * 5)
    ids, counted, whole = ours.encode_chat(messages, enough=100)
    wanted = theirs.apply_chat_template(messages).input_ids
    assert not whole and len(ids) < len(wanted) / 4 and counted[90:].all()
    assert ids[:100].tolist() == wanted[:100]


@pytest.mark.parametrize(
    "files",
    [
        {"special_tokens_map": {"eos_token": "<|eom_id|>"}},
        {
            "special_tokens_map": {"eos_token": "<|eom_id|>"},
            "tokenizer_config": {"eos_token": None},
        },
        {"tokenizer_config": {"eos_token": "<|new|>", "chat_template": "<|new|>{{ messages }}"}},
        {"tokenizer_config": {"add_bos_token": False}},
    ],
)
def test_special_tokens_resolve_as_in_transformers(files, both):
    ours, theirs = both(changed("llama3", **files))
    assert ours.end == [theirs.eos_token_id]
    assert ours.start + ours.encode(["a"])[0].tolist() == theirs.encode("a")
    assert ours.encode_chat(TALK[:2]).ids.tolist() == theirs.apply_chat_template(TALK[:2]).input_ids


def test_config_json_stops_a_sample_unless_the_generation_config_says_otherwise():
    config = {"eos_token_id": [701, 704]}
    assert Tokenizer(changed("llama3", config=config)).stops == {701, 703, 704}
    overruled = changed("llama3", config=config, generation_config={"eos_token_id": 702})
    assert Tokenizer(overruled).stops == {702, 703}


def test_a_completion_for_a_model_with_no_template(both, tmp_path):
    description = changed("llama2", tokenizer_config={"chat_template": None})
    ours, theirs = both(description)
    path = write(tmp_path / "a.jsonl", [{"prompt": "The name is", "completion": " an object"}])
    with read(path, description=description) as corpus:
        stored = corpus.example(0)
    assert np.where(stored < 0, ~stored, stored).tolist() == [
        *theirs.encode("The name is an object"),
        2,
    ]
    assert ours.decode(stored[stored >= 0]) == "an object</s>"
    with pytest.raises(UserError, match="no chat template"):
        ours.encode_chat(TALK)


def test_what_a_template_cannot_say_is_refused():
    tokenizer = Tokenizer(described("llama2"))
    with pytest.raises(UserError, match="Turns must alternate"):
        tokenizer.encode_chat(TALK[2:])


def test_all_of_a_tokenizers_files_are_carried(tmp_path):
    files = {"tokenizer.model": b"\xff\r\n", "additional_chat_templates/tool_use.jinja": "tools"}
    files |= {"chat_template.jinja": "plain", "added_tokens.json": json.dumps({})}
    Description(described("llama3").files | files).write(tmp_path)
    description = Description.read(tmp_path)
    assert files.items() <= description.files.items()
    tokenizer = Tokenizer(description)
    assert tokenizer.decode(tokenizer.encode_chat(TALK[:2], TOOLS).ids) == "tools"
