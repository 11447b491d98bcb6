import pytest

from lora_parity.core.errors import InputError
from lora_parity.spec.case_file import read_cases, sample
from lora_parity.spec.cases import Case

LINES = '{"id": 7, "prompt": " é\u2028\\n", "expected": "x"}\n\n{"messages": [{"role": "user", "content": "hi"}]}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_cases_are_the_same_however_the_file_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "cases.jsonl"
    path.write_bytes(LINES.replace("\n", newline).encode(encoding))
    assert read_cases(path) == [Case("7", " é\u2028\n", "x"), Case("case-2", [{"role": "user", "content": "hi"}])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"plain text", "not valid JSON"),
        (b'["a"]', "a case is one object"),
        (b'{"promt": "a"}', "Did you mean `prompt` for `promt`?"),
        (b'{"prompt": 7}', "must be text"),
        (b'{"instruction": "a", "chat_template_kwargs": [1]}', "`chat_template_kwargs` must be an object"),
        (b'{"prompt": "a", "choices": {"text": ["x", "y"], "label": ["A"]}}', "one `label` for each `text`"),
        (b'{"prompt": "a", "tools": "none"}', "`tools` must be a list of JSON objects"),
        (b'{"messages": [{"role": "user"}]}', "`role` and `content`"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_wrong_case_gets_its_line(tmp_path, line, cause):
    path = tmp_path / "cases.jsonl"
    path.write_bytes(b'{"id": "a", "prompt": "fine"}\n' + line)
    with pytest.raises(InputError) as raised:
        read_cases(path)
    assert str(raised.value).startswith(f"{path}:2: ")
    assert cause in str(raised.value)


def test_the_sample_is_fixed_and_keeps_the_order():
    cases = [Case(str(number), "x") for number in range(10)]
    assert [case.id for case in sample(cases, 3)] == ["3", "5", "7"]
    assert sample(cases, 10) == cases
