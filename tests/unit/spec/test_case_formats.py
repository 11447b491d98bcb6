"""Cases as people have them."""

import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lora_parity.core.errors import InputError
from lora_parity.spec.case_file import read_cases
from lora_parity.spec.cases import Case
from lora_parity.spec.load import load_spec
from lora_parity.spec.schema import CasesSection

CLEAN = [Case("a", ' Late, "again"; \t', "shipping"), Case("b", "Café", None)]
ROWS = [{"id": "a", "prompt": CLEAN[0].prompt, "expected": "shipping"}, {"id": "b", "prompt": "Café"}]
CSV = 'id,prompt,expected\na," Late, ""again""; \t",shipping\nb,Café,\n'
ASKED = [{"role": "user", "content": "Translate.\n\nchat"}]


@pytest.fixture
def read(tmp_path):
    def call(name, text, encoding="utf-8", targets=False, note=str, **section):
        (tmp_path / name).write_bytes(text.encode(encoding) if isinstance(text, str) else text)
        return read_cases(tmp_path / name, CasesSection(path=name, **section), targets=targets, note=note)

    return call


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.replace("\n", "\r\n")),
        ("a.csv", 'sep=;\nID ; Prompt;"EXPECTED";\n;;;\na;" Late, ""again""; \t";shipping;\n\nb;Café\n'),
        ("a.csv", f'"Prompts, of March",,\n\n{CSV}id,prompt,expected\n'),
        ("a.tsv", 'expected\tprompt\tid\nshipping\t" Late, ""again""; \t"\ta\n\tCafé\tb\n'),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", json.dumps([{f" {key.title()}": value for key, value in row.items()} for row in ROWS])),
        ("cases", "\n".join(map(json.dumps, ROWS))),
    ],
)
def test_every_form_gives_the_same_cases(read, name, text, encoding):
    assert read(name, text, encoding) == CLEAN


def test_plain_text_and_unquoted_tsv_keep_their_spaces_and_quotes(read):
    assert [case.prompt for case in read("a.txt", " one \r\n\r\n[two],\t\r\n")] == [" one ", "[two],\t"]
    assert [case.prompt for case in read("a.tsv", 'prompt\n"Hi" he said \n')] == ['"Hi" he said ']
    assert [case.prompt for case in read("a.json", '["one", " two"]')] == ["one", " two"]


def test_white_space_that_may_be_the_files_own_is_kept_and_named(read):
    notes = []
    assert read("a.csv", 'prompt\r\n"one\r\ntwo"\r\n', note=notes.append)[0].prompt == "one\r\ntwo"
    assert notes[0].endswith("a.csv:2: a value holds Windows line ends. They are kept, and change its tokens.")
    assert read("a.csv", "id, prompt\n1, one", note=notes.append)[0].prompt == " one"
    assert "a.csv:1: a space follows each ','" in notes[1]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Translate.", "input": "chat", "output": "cat"},
        {"conversations": [{"from": "human", "value": ASKED[0]["content"]}, {"from": "gpt", "value": "cat"}]},
        {"messages": [*ASKED, {"role": "assistant", "content": "cat"}]},
        {"prompt": ASKED, "completion": "cat"},
    ],
)
def test_training_data_is_asked_without_its_answer(read, row):
    assert read("a.json", json.dumps([row])) == [Case("case-1", ASKED)]
    assert read("a.json", json.dumps([row]), targets=True) == [Case("case-1", ASKED, "cat")]


def test_the_spec_names_columns_and_a_template(project):
    (project.folder / "a.csv").write_text("No.;Ticket text;Queue;prompt\n7; late ;post;unused\n")
    spec = project.spec("")
    columns = "id: no., expected: queue"
    for keys, prompt in [
        ('template: "{{{Ticket text}}}\\n", columns: {%s}', "{ late }\n"),
        ("columns: {%s, prompt: ticket_text}", " late "),
    ]:
        spec.write_text(f"model: ./model\ncases: {{path: a.csv, {keys % columns}}}")
        assert load_spec(spec).cases == [Case("7", prompt, "post")]


@pytest.mark.parametrize(
    ("name", "text", "section", "cause"),
    [
        ("a.csv", "ticket,queue\nx,y", {}, ":1: no header names one of the columns prompt, "),
        ("a.csv", "prompt\n\nlate, again", {}, ":3: this row has more values than the header"),
        ("a.csv", 'Title\nprompt\n"late\nagain', {}, ":3: not valid CSV"),
        ("a.csv", "prompt,Prompt\na,b", {}, ":1: two columns are called `prompt`"),
        ("a.csv", "prompt,id\n,1", {}, ":2: the prompt is empty in every row"),
        ("a.csv", "messages\nhello", {}, ":2: `messages` must be written as a JSON list"),
        ("a.csv", "text,label\na,b", {"columns": {"expected": "lable"}}, "Did you mean `label`?"),
        ("a.csv", "text\na", {"template": "{text} {txet}"}, ":2: `template`: unknown column `txet`"),
        ("a.csv", "prompt\na\0", {}, "it holds NUL bytes"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"]', {}, ":2: not valid JSON"),
        ("a.json", '[{"prompt": "a"}, 3]', {}, ": item 2: a case is one object"),
        ("a.json", '{"prompt": "a", "prompt": "b"}', {}, "`prompt` is given twice"),
        ("a.json", "[" * 40 + "]" * 40, {}, "may be nested 30 deep"),
        ("a.json", "[" * 100_000, {}, "may be nested 30 deep"),
        ("a.xlsx", b"PK", {}, "not a valid xlsx file"),
        ("a.parquet", b"PAR1", {}, "not a valid parquet file"),
        ("a.xls", b"", {}, "Save it as CSV, JSONL"),
        ("a.json", '{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}', {}, "this tool sends only text"),
        ("a.dat", "hello", {}, "doesn't tell its format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_is_named(read, name, text, section, cause):
    with pytest.raises(InputError) as raised:
        read(name, text, **section)
    assert cause in str(raised.value)


KEYS = st.sampled_from(
    ["prompt", "messages", "conversations", "instruction", "input", "id", "choices", "role", "from"]
) | st.sampled_from(["tools", "tool_calls", "content", "history", "system", "function", "completion"])
KEYS |= st.sampled_from(["chat_template_kwargs", "question", "stem", "text", "label", "answerKey", "columns", "data"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
PIECES = st.lists(KEYS | st.sampled_from([*',;\t|"\n\r []{}:\ufeff', "a", "1"]), max_size=14).map("".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.sampled_from(["a.json", "a.csv", "a.tsv", "a.txt"]), VALUES.map(json.dumps) | PIECES | st.binary(max_size=9))
def test_any_file_gives_cases_or_an_error_with_its_place(read, name, text):
    try:
        assert all(case.prompt for case in read(name, text, targets=True))
    except InputError as error:
        assert f"{name}:" in str(error)


def turns(**contents):
    return [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]


TOOLS = [{"type": "function", "function": {"name": "w"}}]
CALL = {"type": "function", "function": {"name": "w", "arguments": '{"city": "Oslo"}'}}
CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [CALL | {"function": {"name": "w", "arguments": {"city": "Oslo"}}}],
}
HI = turns(user="hi")


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"messages": HI, "tools": TOOLS}, {"messages": HI, "tools": TOOLS}, None),
        ({"prompt": "hi", "tools": '[{"name": "w"}]'}, {"messages": HI, "tools": TOOLS}, None),
        (
            {"messages": [*HI, {"role": "assistant", "content": None, "tool_calls": [CALL]}], "tools": TOOLS},
            {"messages": HI, "tools": TOOLS},
            None,
        ),
        (
            {"messages": [*HI, {"role": "assistant", "tool_calls": [CALL]}, *turns(tool="9")]},
            [*HI, CALLED, *turns(tool="9")],
            None,
        ),
        (
            {
                "conversations": [
                    {"from": "function_call", "value": json.dumps(CALL["function"])},
                    {"from": "observation", "value": "9"},
                ]
            },
            [CALLED, *turns(tool="9")],
            None,
        ),
        (
            {"system": "s", "conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "arr"}]},
            turns(system="s", user="hi"),
            "arr",
        ),
        ({"system": "s", "messages": turns(system="s", user="hi")}, turns(system="s", user="hi"), None),
        (
            {"instruction": "hi", "history": [["a", "b"]], "system": "s"},
            turns(system="s", user="a", assistant="b", user_="hi"),
            None,
        ),
        ({"instruction": "Sum up.", "context": "c", "response": "r"}, turns(user="Sum up.\n\nc"), "r"),
        ({"question": "Who?", "context": "c", "answer": "a"}, "c\n\nWho?", "a"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}, HI, None),
        ({"prompt": HI, "completion": turns(assistant="yo")}, HI, "yo"),
        ({"prompt": "hi", "messages": turns(user="hi", assistant="yo")}, HI, "yo"),
    ],
)
def test_no_part_of_a_case_is_dropped(read, row, prompt, expected):
    notes = []
    assert (read("a.jsonl", json.dumps(row), targets=True, note=notes.append), notes) == (
        [Case("case-1", prompt, expected)],
        [],
    )


def test_unused_keys_get_one_note(read):
    notes = []
    read(
        "a.jsonl",
        '{"prompt": "a", "source": "x", "blank": ""}\n{"prompt": "b", "messages": [{"role": "user", "content": "c"}]}',
        note=notes.append,
    )
    (note,) = notes
    assert "no use is made of `source` and `prompt`." in note


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.tsv", 'prompt\texpected\n"Open quote\tx\nmiddle\ty\nsize 5"\tz\n', ['"Open quote', "middle", 'size 5"']),
        ("a.tsv", 'prompt\texpected\n"two\nlines"\tx\n', ["two\nlines"]),
        ("a.txt", "prompt\tid\r\nhé\t1\r\n".encode("utf-16"), ["hé"]),
        ("a.csv", "Prompt,,\nid,question,answer\n1,hello,x\n", ["hello"]),
        ("a.csv", "Prompt\n\nid;question\n1;hello\n", ["hello"]),
        ("a.csv", 'prompt\n"text, prompt"\n', ["text, prompt"]),
    ],
)
def test_tables_that_could_be_misread(read, name, text, prompts):
    assert [case.prompt for case in read(name, text)] == prompts


def test_workbooks_and_parquet_files_give_the_same_cases(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("cases")
    for row in (["Prompt"], [], ["ID", "Prompt", "Expected"], *(list(row.values()) for row in ROWS)):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read_cases(tmp_path / "a.xlsx") == read_cases(tmp_path / "a.parquet") == CLEAN
