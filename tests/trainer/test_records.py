"""Records that are easily misread give the clean file's tokens, or an error with the cause."""

import io
import json
import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from data_support import digests, learnt, parquet, table
from slm_support import BYTES, chat, read, write

from accumax.slm.data import json_files
from accumax.slm.data.files import Source
from accumax.slm.errors import UserError

PAIR, OTHER = {"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}
SHAREGPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
ADD = {"name": "add", "arguments": {"a": 1}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def same_as(records, name, content):
    return digests(write(name, content)) == digests(write("clean.jsonl", records))


def only_chat(record):
    (found,) = Source((str(write("a.jsonl", [record])),)).read()
    return found


def remarks(name, content):
    with read(write(name, content), context=400) as corpus:
        return corpus.describe_cuts()


def array(items):
    """As pandas holds a list that it read from Parquet."""
    made = np.empty(len(items), object)
    made[:] = items
    return made


def calling(call, result="2"):
    answer = {"role": "assistant", "tool_calls": [call]}
    return {"messages": [chat("a", "")[0], answer, {"role": "tool", "content": result}]}


PAIRS = [["q", "it's"], ["r", 'a "b"']]


@pytest.mark.parametrize(
    "history",
    [
        json.dumps(PAIRS),
        str(PAIRS),
        str(list(map(tuple, PAIRS))),
        str(np.array(PAIRS)),
        str(array(PAIRS)),
        str(array(list(map(array, PAIRS)))),
        chat(*PAIRS[0]) + chat(*PAIRS[1]),
        [chat(*pair) for pair in PAIRS],
    ],
    ids=repr,
)
def test_the_spellings_of_a_history(history):
    clean = [{"messages": chat(*PAIRS[0]) + chat(*PAIRS[1]) + chat("a", "b")}]
    record = {"instruction": "a", "output": "b", "history": history}
    assert same_as(clean, "a.jsonl", [record]) and same_as(clean, "a.csv", table([record]))


@pytest.mark.parametrize("history", [[{"user": "q", "bot": "r"}], ["hi", "yo"], {"ab": 1}, [["q"]]])
def test_a_history_of_another_form_is_refused(history):
    with pytest.raises(UserError, match='"history" must be'):
        only_chat(PAIR | {"history": history})


@pytest.mark.parametrize("between", ["", "\n", "\n\ufeff"])
@pytest.mark.parametrize("block", [3, 2**19])
def test_arrays_and_records_that_were_joined(between, block, monkeypatch):
    monkeypatch.setattr(json_files, "READ_AHEAD", block)
    long = {"prompt": "😀" * 30, "completion": -1.5e-7, "id": [True, None, -math.inf]}
    parts = [PAIR, long], OTHER, [], [PAIR], OTHER
    content = between.join(map(json.dumps, parts))
    assert same_as([PAIR, long, OTHER, PAIR, OTHER], "a.json", content)


def test_nan_is_an_empty_cell():
    empty = dict.fromkeys(("history", "system", "tools", "label", "messages", "score"), math.nan)
    turns = [message | {"tool_calls": math.nan, "weight": math.nan} for message in chat("c", "d")]
    assert same_as([PAIR, OTHER], "a.json", json.dumps([PAIR | empty, {"messages": turns}]))


@pytest.mark.parametrize(
    "second",
    [
        "\ufeffprompt,completion\nc,d",
        '\ufeff"prompt","completion"\nc,d',
        "Prompt, Completion\nc,d",
        "completion,prompt\nd,c",
        "sep=,\nprompt,completion\nc,d",
    ],
)
def test_tables_that_were_joined(second):
    assert same_as([PAIR, OTHER], "a.csv", f"prompt,completion\na,b\n{second}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'prompt\tcompletion\na\t"Well\nc\td\ne\t5"', ":2: a quote joins 3 lines"),
        ("a.tsv", 'prompt\tcompletion\n"Well\tb\n\n5"\td', ":2: a quote joins"),
        ("a.tsv", 'text\n"Well\nthen"', ":2: a quote joins"),
        ("a.csv", "text\nDear Anna,\nHello", ":2: the row has 2 cells"),
        ("a.csv", "prompt,completion\na,Dear Anna,", ":2: the row has 3 cells"),
        ("a.csv", "id,prompt,completion\n1,a,b\nTotal,,", ":3: .* a total"),
        ("a.csv", 'prompt,completion,n\na,b,1\nGrand total:,,"1,024.5"', ":3: .* a total"),
        ("a.csv", "text\na\n(1 row)", ":3: .* a total"),
        ("a.csv", table([{"text": SHAREGPT}]), ":2: .*--column messages="),
        ("a.csv", table([{"instruction": SHAREGPT, "output": "b"}]), ":2: .*must be a string"),
        ("a.csv", table([{"messages": array(SHAREGPT * 600)}], cell=str), ":2: .*list of objects"),
        ("a.json", '[{"text": "a"} {"text": "b"}]', ", record 2: not JSON"),
        ("a.json", '[{"text": "a"}] and more', ", record 2: not JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', ':1: .*two values for "text"'),
        ("a.jsonl", [PAIR | {"label": 0}], ':1: "label" is 0'),
        ("a.jsonl", [calling({"name": "add", "params": {"a": 1}})], ':1: .*call with "params"'),
        ("a.jsonl", [calling(ADD, [{"type": "image"}])], ":1: .*'image'"),
        ("a.jsonl", [{"messages": chat("a", [{"type": "reasoning", "text": "b"}])}], ":1: .*type"),
        ("a.jsonl", [PAIR | {"chat_template_kwargs": {"tools": []}}], ':1: .*cannot set "tools"'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_could_be_misread_is_refused(name, content, message):
    with pytest.raises(UserError, match=name + message):
        digests(write(name, content))


def test_what_only_looks_like_those_is_read():
    answers = (
        "def f():\n\treturn 1",
        "b\nc",
        "Dear Anna,",
        '[{"from": "Rome", "value": 3}]',
        "Total",
    )
    records = [{"prompt": "Total cost?", "completion": answer} for answer in answers]
    for name, delimiter in (("a.csv", ","), ("a.tsv", "\t")):
        assert learnt(write(name, table(records, delimiter))) == [[answer] for answer in answers]
    assert same_as([PAIR], "a.csv", "prompt,completion,\na,b,")


@pytest.mark.parametrize("cell", [json.dumps, str, lambda turns: str(array(turns))])
def test_turns_in_a_cell(cell):
    numbered = [
        {"id": i, "content": m["content"], "role": m["role"]} for i, m in enumerate(chat(*"ab"))
    ]
    for turns in (SHAREGPT, numbered):
        for record in (
            {"prompt": turns[:1], "completion": "b"},
            {"prompt": "a", "completion": turns[1:]},
            {"messages": turns},
        ):
            found = digests(write("a.csv", table([record], cell=cell)))
            assert found[0] == digests(write("clean.jsonl", [PAIR]))[0]


def test_lists_inside_numpys_text():
    record = calling({"name": "add", "arguments": {"a": [1, -2], "b": ["x", "y"]}})
    inner = {"name": "add", "arguments": {"a": np.array([1, -2]), "b": array(["x", "y"])}}
    messages = calling(inner)["messages"]
    messages[1] |= {"tool_calls": array([inner]), "content": math.nan, "weight": np.float64(1)}
    assert same_as([record], "a.csv", table([{"messages": array(messages)}], cell=str))


def test_parquets_json_and_map_types():
    def saved(**columns):
        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table(columns), file, store_schema=False)
        return file.getvalue()

    def as_json(values):
        return pyarrow.array(map(json.dumps, values), pyarrow.json_())

    assert same_as([{"text": 'a "b"\n'}], "a.parquet", saved(text=as_json(['a "b"\n'])))
    turns = chat("a", "b")
    strings = pyarrow.map_(pyarrow.string(), pyarrow.string())
    for messages in (
        as_json([turns]),
        pyarrow.ListArray.from_arrays([0, 2], as_json(turns)),
        pyarrow.array([[list(turn.items()) for turn in turns]], pyarrow.list_(strings)),
    ):
        assert same_as([PAIR], "a.parquet", saved(messages=messages))


@pytest.mark.parametrize(
    "call",
    [
        {"name": "add", "parameters": {"a": 1}},
        {"name": "add", "args": {"a": 1}, "type": "tool_call"},
        {"name": "add", "input": {"a": 1}, "arguments": None},
        {"function": {"name": "add", "parameters": '{"a": 1}'}},
        {"function": {"name": "add"}, "arguments": {"a": 1}},
        json.dumps(ADD),
    ],
    ids=str,
)
def test_a_call_keeps_its_arguments(call):
    assert same_as([calling(ADD)], "a.jsonl", [calling(call)])


@pytest.mark.parametrize(
    "result", [{"é": 1.5}, [{"title": "a", "text": "b"}], ["a", "b"], [], 0, True]
)
def test_a_tools_result_that_is_no_text_is_its_json(result):
    clean = calling(ADD, json.dumps(result, ensure_ascii=False))
    assert same_as([clean], "a.jsonl", [calling(ADD, result)])


def test_functions_are_tools():
    clean = [PAIR | {"tools": [{"type": "function", "function": {"name": "add"}}]}]
    records = [PAIR | {"functions": [{"name": "add"}]}]
    for name, content in (("a.jsonl", records), ("a.csv", table(records))):
        assert same_as(clean, name, content)
    with read(write("a.parquet", parquet(records)), context=400) as corpus:
        assert '"name": "add"' in BYTES.decode(corpus.batch([0], 1).inputs[0])


@pytest.mark.parametrize(("name", "pack"), [("a.jsonl", list), ("a.csv", table), ("a.pq", parquet)])
def test_what_is_marked_bad_is_not_learnt_and_unused_columns_are_named(name, pack):
    more = {"context": "lost", "input": "lost", "system": ""}
    records = [PAIR | {"label": False} | more, OTHER | {"label": True} | more]
    assert learnt(write(name, pack(records))) == [["d"]]
    said = remarks(name, pack(records)).lower()
    assert "1 conversations were left out" in said and 'not used: "context", "input".' in said


def test_other_marks_for_what_is_not_learnt():
    marks = {"train": False}, {"loss": "false"}, {"masked": True}, {"weight": "0.0"}
    question, answer = chat("a", "b")
    records = [{"messages": [question, answer | mark, *chat("c", "d")]} for mark in marks]
    records += [PAIR | {"kto_tag": False}, {"prompt": "", "completion": ""}]
    assert learnt(write("a.jsonl", records)) == [["d"]] * len(marks)
    assert same_as([{"text": "a"}], "a.jsonl", [{"text": "a", "label": False}])
