"""Cases as pandas, `datasets` and Excel write them. The texts are in the forms of pandas 3.1 and datasets 5.2."""

import gzip
import json

import openpyxl
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_parity.core.errors import InputError
from lora_parity.spec import rows
from lora_parity.spec.case_file import read_cases
from lora_parity.spec.cases import Case
from lora_parity.spec.python_repr import parse_repr
from lora_parity.spec.schema import CasesSection, TaskSection
from lora_parity.spec.tasks import make_task

HI = [{"role": "user", "content": "hi"}]
TWO = [Case("case-1", "a", "x"), Case("case-2", "b")]
TWO_ROWS = [{"prompt": "a", "expected": "x"}, {"prompt": "b", "expected": None}]


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def note(text):
        notes.append(text.removeprefix(f"{tmp_path}/"))

    def call(name, content, targets=False, **section):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_cases(tmp_path / name, CasesSection(path=name, **section), targets=targets, note=note)

    return call


def jsonl(*items):
    return "".join(f"{json.dumps(item)}\n" for item in items)


def prompts(cases):
    return [case.prompt for case in cases]


def right_answers(cases, **task):
    return [case.expected for case in make_task(TaskSection(**task), cases).cases]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", ",prompt,expected\n0,a,x\n1,b,\n"),
        ("a.csv", ",Unnamed: 0,prompt,expected\n0,0,a,x\n1,1,b,\n"),
        ("a.json", '{"prompt":{"0":"a","1":"b"},"expected":{"0":"x","1":null}}'),
        ("a.json", '{\n "prompt":{"r":"a","s":"b"},\n "expected":{"r":"x"}\n}'),
        ("a.json", json.dumps({"0": TWO_ROWS[0], "1": TWO_ROWS[1]})),
        ("a.json", json.dumps({"r": TWO_ROWS[0], "s": TWO_ROWS[1]})),
        ("a.json", '{"columns":["prompt","expected"],"index":[0,1],"data":[["a","x"],["b",null]]}'),
        ("a.json", json.dumps({"schema": {"fields": []}, "data": [{"index": 0} | row for row in TWO_ROWS]})),
        ("a.json", '{"prompt": ["a", "b"], "expected": ["x", null]}'),
        ("a.jsonl", jsonl(*TWO_ROWS)),
    ],
)
def test_every_layout_gives_the_same_cases_packed_or_not(read, notes, name, text):
    assert read(name, text) == read(f"{name}.gz", gzip.compress(text.encode())) == TWO
    assert notes == []


@pytest.mark.parametrize("new_writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_both_of_arrows_formats_are_read(read, notes, new_writer):
    table = pyarrow.Table.from_pylist([row | {"__index_level_0__": 5} for row in TWO_ROWS])
    sink = pyarrow.BufferOutputStream()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table)
    assert (read("a.arrow", sink.getvalue().to_pybytes()), notes) == (TWO, [])


@pytest.mark.parametrize(
    "text",
    [
        "messages\n\"[{'role': 'user', 'content': 'hi'}, {'role': 'assistant', 'content': 'yo'}]\"\n",
        "messages\r\n\"[{'role': 'user', 'content': 'hi'}\r\n {'role': 'assistant', 'content': 'yo'}]\"\r\n",
        "prompt,completion\n\"[{'role': 'user', 'content': 'hi'}]\",\"[{'role': 'assistant', 'content': 'yo'}]\"\n",
    ],
)
def test_a_chat_in_a_csv_file_may_be_as_python_prints_it(read, text):
    assert read("a.csv", text, targets=True) == [Case("case-1", HI, "yo")]


def test_text_that_only_looks_like_a_list_stays_text(read):
    assert prompts(read("a.csv", "prompt\n[{'a': 1}]\n[{oops\n")) == ["[{'a': 1}]", "[{oops"]
    assert prompts(read("a.csv", "history,text\nlong,a\n", template="{history} {text}")) == ["long a"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("['a b' 'c'\n \"it's\"]", ["a b", "c", "it's"]),
        ("[  5 -10 200]", [5, -10, 200]),
        ("[array(['a', 'b'], dtype='<U1')\n list(['c'])]", [["a", "b"], ["c"]]),
        ("{'a': np.int64(1), 'b': nan, 'c': np.True_, 'd': ('x',)}", {"a": 1, "b": None, "c": True, "d": ["x"]}),
    ],
)
def test_numpys_ways_of_printing_are_read(text, value):
    assert parse_repr(text) == value


@pytest.mark.parametrize("text", ["['a' ... 'z']", "[print(1)]", "['a'", "{1, 2}", "[" * 500 + "]" * 500, "{[]: 1}"])
def test_what_is_no_whole_value_is_refused(text):
    with pytest.raises(ValueError):
        parse_repr(text)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(st.text(), st.none() | st.booleans() | st.integers() | st.text()) | st.text()))
def test_a_printed_list_is_read_back_with_or_without_commas(items):
    assert parse_repr(repr(items)) == parse_repr("[" + "\n ".join(map(repr, items)) + "]") == items


def test_a_named_encoding_is_used_and_none_is_guessed(read):
    content = 'prompt,expected\r\n"café\u2019s order",x\r\n'.encode("cp1252")
    assert read("a.csv", content, encoding="cp1252") == [Case("case-1", "café\u2019s order", "x")]
    assert prompts(read("a.txt", "\ufeffhi", encoding="utf-8")) == ["hi"]
    with pytest.raises(InputError, match=r"a\.csv:2: this is not UTF-8 text.*encoding: cp1252"):
        read("a.csv", content)
    with pytest.raises(InputError, match=r"a\.csv:2: this is not ascii text"):
        read("a.csv", content, encoding="ascii")


@pytest.mark.parametrize("encoding", ["cp9999", "hex", "undefined"])
def test_an_unknown_encoding_is_named(read, encoding):
    with pytest.raises((InputError, ValueError), match=f"unknown encoding `{encoding}`"):
        read("a.txt", "hi", encoding=encoding)


def test_the_limit_holds_for_the_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(rows, "MAX_CASES_BYTES", 1_000_000)
    with pytest.raises(InputError, match="may have 1 MB"):
        read("a.txt.gz", gzip.compress(b"a" * 1_000_001))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv.gz", b"prompt\na", "not a valid gzip file"),
        ("a.csv.gz", gzip.compress(b"prompt\na", mtime=0)[:-9], "not a valid gzip file"),
        ("a.parquet.gz", gzip.compress(b"PAR1", mtime=0), "Unpack it first"),
        ("a.tar.gz", b"", "Unpack it first"),
        ("a.arrow", b"x", "not a valid arrow file"),
        ("a.json", '[["a","x"]]', "have no column names"),
        ("a.json", '{"prompt": ["a", "b"], "id": [1]}', "differ in length"),
        ("a.json", '{"columns": ["prompt"], "data": [["a", "b"]]}', "one value for each of `columns`"),
        ("a.json", '{"body": {"0": "a"}}', "This one has `body`"),
    ],
)
def test_what_cannot_be_read_is_named(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)


def test_plain_strings_and_input_with_output_are_cases(read):
    assert prompts(read("a.jsonl", '"Where is my lamp?"\n"Name a river."\n')) == ["Where is my lamp?", "Name a river."]
    assert prompts(read("a.json", '{"0":"a","1":"b"}')) == ["a", "b"]
    assert read("a.jsonl", jsonl({"input": "hello", "output": "x"}), targets=True) == [Case("case-1", "hello", "x")]
    assert prompts(read("a.csv", "instruction,input\n,hi\n")) == [HI]


def test_a_named_column_wins_over_the_files_own_conversation(read):
    row = {"body": "a", "conversations": [{"from": "human", "value": "b"}]}
    assert prompts(read("a.jsonl", jsonl(row), columns={"prompt": "body"})) == ["a"]


@pytest.mark.parametrize("empty", [{"text": ""}, {"text": None, "id": 3}, {"messages": []}, {}, None, ""])
def test_an_empty_row_is_skipped_with_a_note(read, notes, empty):
    assert prompts(read("a.jsonl", jsonl({"text": "a"}, empty, {"text": "b"}))) == ["a", "b"]
    assert notes == ["a.jsonl:2: the prompt is empty. Skipped 1 such row."]


def test_no_row_of_a_table_is_dropped_in_silence(read, notes):
    assert (prompts(read("a.csv", "text\nhello\nText\nbye\ntext\n")), notes) == (["hello", "Text", "bye", "text"], [])
    assert prompts(read("a.csv", "March\nid,text\n1,a\nid,text\n2,b\n")) == ["a", "b"]
    assert notes == [
        "a.csv:2: this is read as the header, without 1 row above.",
        "a.csv:4: this row repeats the header. Skipped 1 such row.",
    ]


def test_repeated_ids_are_made_unique(read, notes):
    cases = read("a.csv", "id,text\na,1\na,2\na-2,3\na,4\n")
    assert [(case.id, case.prompt) for case in cases] == [("a", "1"), ("a-3", "2"), ("a-2", "3"), ("a-4", "4")]
    assert notes == ["a.csv: ids are repeated, so the later cases get a number: `a-3` and `a-4`."]


ARC_CHOICES = [{"text": "0", "label": "1"}, {"text": "1", "label": "2"}]
ARC_AS_PRINTED = "{'text': array(['0', '1'], dtype=object), 'label': array(['1', '2'], dtype=object)}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", jsonl({"question": "Q", "choices": {"text": ["0", "1"], "label": ["A", "B"]}, "answerKey": "A"})),
        ("a.jsonl", jsonl({"question": {"stem": "Q", "choices": ARC_CHOICES}, "answerKey": "1"})),
        ("a.csv", f'question,choices,answerKey\nQ,"{ARC_AS_PRINTED}",1\n'),
    ],
)
def test_arcs_answer_is_the_choice_with_that_label(read, notes, name, text):
    cases = read(name, text)
    assert (cases, right_answers(cases), notes) == ([Case("case-1", "Q", "0", ["0", "1"])], [["0"]], [])


def both_formats(read, choices, answers):
    table = "question,choices,answer\n"
    for answer in answers:
        table += f'Q,"{choices}",{answer}\n'
    lines = jsonl(*({"question": "Q", "choices": choices, "answer": answer} for answer in answers))
    return read("a.csv", table), read("a.jsonl", lines)


@pytest.mark.parametrize(
    ("choices", "answers", "meant"),
    [
        (["2", "3", "1", "7"], [1, 0], [["3"], ["2"]]),
        (["1", "2", "3"], [1, 3], [["1"], ["3"]]),
        (["0", "1"], [1, 0], [["1"], ["0"]]),
        (["x", "y"], [1.0, 0.0], [["y"], ["x"]]),
    ],
)
def test_numbers_are_read_in_the_way_that_fits_the_whole_file(read, choices, answers, meant):
    from_csv, from_jsonl = both_formats(read, choices, answers)
    assert right_answers(from_csv) == right_answers(from_jsonl) == meant


def test_where_both_ways_fit_json_tells_and_a_table_is_refused(read):
    choices = ["2", "3", "1", "0"]
    from_csv, from_jsonl = both_formats(read, choices, [1])
    assert right_answers(from_jsonl) == [["3"]]
    assert right_answers(both_formats(read, choices, ["1"])[1]) == [["1"]]
    assert right_answers(both_formats(read, choices, ["B"])[0]) == [["3"]]
    with pytest.raises(ValueError, match="could be the choice `1` itself, or the index of `3`"):
        right_answers(from_csv)


def test_indexes_and_texts_in_one_file_are_refused(read):
    for cases in both_formats(read, ["5", "6"], [0, 6]):
        with pytest.raises(ValueError, match="case-2, 6, can only be a choice's text"):
            right_answers(cases)


def test_chat_template_kwargs_are_part_of_a_chat(read, tmp_path):
    given_kwargs = [{"enable_thinking": False}, {"effort": "low"}, {}, None]
    chats = [{"messages": HI, "chat_template_kwargs": kwargs} for kwargs in given_kwargs]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    table = "messages,chat_template_kwargs\n"
    for kwargs in given_kwargs:
        table += f'"{HI}",{kwargs}\n'
    for cases in (read("a.jsonl", jsonl(*chats)), read_cases(tmp_path / "a.parquet"), read("a.csv", table)):
        assert prompts(cases) == [chats[0], chats[1], HI, HI]


def test_chat_template_kwargs_go_with_tools_and_not_with_plain_text(read, notes):
    kwargs = {"chat_template_kwargs": {"enable_thinking": False}}
    chat = {"messages": HI, "tools": [{"type": "function", "function": {"name": "w"}}], **kwargs}
    assert prompts(read("a.jsonl", jsonl(chat, {"prompt": "a", **kwargs}))) == [chat, "a"]
    assert "no use is made of `chat_template_kwargs`" in notes[0]


def test_objects_that_are_stored_as_json_in_a_text_are_read(read):
    row = {"messages": [json.dumps(HI[0])], "chat_template_kwargs": '{"a": 1}'}
    assert prompts(read("a.jsonl", jsonl(row))) == [{"messages": HI, "chat_template_kwargs": {"a": 1}}]


def test_a_tool_may_have_json_in_a_text_at_any_level(read):
    properties = {"city": {"type": "string", "default": "{}"}}
    function = {"name": "w", "parameters": {"properties": properties}}
    stored_functions = [
        json.dumps(function),
        {"name": "w", "parameters": json.dumps(function["parameters"])},
        {"name": "w", "parameters": {"properties": json.dumps(properties)}},
        {"name": "w", "parameters": {"properties": {"city": json.dumps(properties["city"])}}},
    ]
    for stored in stored_functions:
        (case,) = read("a.jsonl", jsonl({"messages": HI, "tools": [{"type": "function", "function": stored}]}))
        assert case.prompt["tools"] == [{"type": "function", "function": function}]


def test_arrows_json_and_map_types_become_values(tmp_path):
    content = pyarrow.array(['"hi"'], pyarrow.json_())
    message = pyarrow.StructArray.from_arrays([pyarrow.array(["user"]), content], ["role", "content"])
    kwargs = pyarrow.array([[("enable_thinking", False)]], pyarrow.map_(pyarrow.string(), pyarrow.bool_()))
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 1], message), "chat_template_kwargs": kwargs})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    chat = {"messages": HI, "chat_template_kwargs": {"enable_thinking": False}}
    assert prompts(read_cases(tmp_path / "a.parquet")) == [chat]


@pytest.mark.parametrize("name", ["a.parquet.gzip", "a.parquet.gz"])
def test_parquet_with_packed_columns_needs_no_unpacking(tmp_path, name):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(TWO_ROWS), tmp_path / name, compression="gzip")
    assert read_cases(tmp_path / name) == TWO


def test_a_tool_does_not_get_the_parameters_of_the_others(tmp_path):
    chats = []
    for name in ("city", "day"):
        parameters = {"properties": {"query": {"properties": {name: {"type": "string"}}}}}
        tool = {"type": "function", "function": {"name": "w", "parameters": parameters}}
        chats.append({"messages": HI, "tools": [tool]})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "a.parquet")
    assert prompts(read_cases(tmp_path / "a.parquet")) == chats


def test_a_blank_among_whole_numbers_does_not_make_them_wrong(read):
    lines = jsonl({"prompt": "a", "expected": 4.0}, {"prompt": "b"})
    for cases in (read("a.csv", "prompt,expected\na,4.0\nb,\n"), read("a.jsonl", lines)):
        assert right_answers(cases) == [["4", "4.0"], None]
    assert right_answers(read("a.csv", "prompt,expected\na,-4.0\nb,\n")) == [["-4", "-4.0"], None]
    assert right_answers(read("a.csv", "prompt,expected\na,4.0\n")) == [["4.0"]]
    assert right_answers(read("a.csv", "prompt,expected\na,4.0\nb,4.5\nc,\n")) == [["4.0"], ["4.5"], None]
    assert right_answers(read("a.jsonl", lines.replace("4.0", '"4.0"'))) == [["4.0"], None]


def test_an_answer_in_a_table_that_looks_like_a_list_is_text_with_a_note(read, notes):
    assert read("a.jsonl", jsonl({"prompt": "a", "expected": "['x']"}))[0].expected == "['x']"
    cases = read("a.csv", "prompt,expected\na,[none]\nb,['x' 'y']\nc,['z']\n")
    assert right_answers(cases) == [["[none]"], ["['x' 'y']"], ["['z']"]]
    assert notes == [
        "a.csv:3: the answer is read as one text, with its brackets. For several right answers, use JSONL."
    ]


def test_a_misspelt_role_is_kept_with_a_note_and_an_empty_one_is_refused(read, notes):
    chat = [{"role": "developer", "content": "a"}, {"role": "User", "content": "b"}]
    assert prompts(read("a.jsonl", jsonl({"messages": chat}, {"messages": chat}))) == [chat, chat]
    assert notes == [
        "a.jsonl:1: the role `User` is kept as it is written. A chat template may leave such a message out."
    ]
    with pytest.raises(InputError, match="text for `role`"):
        read("a.jsonl", jsonl({"messages": [{"role": "", "content": "a"}]}))


def test_advice_on_missing_choices_names_no_key_of_a_spec(read):
    cases = read("a.jsonl", jsonl({"prompt": "a", "choices": ["x", "y"]}, {"prompt": "b"}))
    with pytest.raises(ValueError, match=r"case-2 has no `choices`\. Give each case two or more\.$"):
        right_answers(cases)


def test_a_negative_answer_is_never_an_index(read):
    for cases in both_formats(read, ["-1", "0", "1"], [-1, 1]):
        assert right_answers(cases) == [["-1"], ["1"]]
    with pytest.raises(ValueError, match="none of its choices"):
        right_answers(both_formats(read, ["x", "y"], [-1])[1])


def test_remarks_beside_a_sheets_table_are_passed_over_with_a_note(tmp_path, notes):
    workbook = openpyxl.Workbook()
    for row in (["prompt", "expected"], ["a", "x"], ["b", None, "check this"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert read_cases(tmp_path / "a.xlsx", note=notes.append) == TWO
    assert notes == [f"{tmp_path}/a.xlsx:3: no use is made of the cells to the right of the header."]
