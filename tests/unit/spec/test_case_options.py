"""The flags with which `check` is told how to read its cases."""

import pytest
import yaml

from lora_parity.core.errors import InputError
from lora_parity.spec.cases import Case
from lora_parity.spec.load import load_spec
from lora_parity.workflows.check.case_options import CaseOptions

EXCEL_CSV = 'No,Ticket,Queue\r\n7,"café\u2019s order",x\r\n'.encode("cp1252")


@pytest.mark.parametrize(
    ("flags", "case"),
    [
        ({"columns": ("Ticket",)}, Case("case-1", "café\u2019s order")),
        ({"columns": ("prompt=ticket", "id=No", "Expected = Queue")}, Case("7", "café\u2019s order", "x")),
        ({"template": "{No}: {Ticket}\n"}, Case("case-1", "7: café\u2019s order\n")),
    ],
)
def test_the_flags_and_the_spec_that_they_give_read_the_same_cases(project, flags, case):
    (project.folder / "a.csv").write_bytes(EXCEL_CSV)
    options = CaseOptions(project.folder / "a.csv", encoding="cp1252", **flags)
    spec = project.spec("")
    spec.write_text(yaml.safe_dump({"model": "./model", "cases": options.spec_value}))
    assert options.read(str) == load_spec(spec).cases == [case]


def test_a_path_alone_is_absolute_and_keeps_the_name_of_a_link(tmp_path, monkeypatch):
    (tmp_path / "blob").write_text("prompt\nhi\n")
    (tmp_path / "a.csv").symlink_to("blob")
    monkeypatch.chdir(tmp_path)
    assert CaseOptions((tmp_path / "a.csv").relative_to(tmp_path)).spec_value == str(tmp_path.resolve() / "a.csv")


@pytest.mark.parametrize(
    ("name", "content", "flags", "advice"),
    [
        ("a.csv", EXCEL_CSV, {}, "as in `--encoding cp1252`"),
        ("a.csv", b"ticket\nx", {}, "name your column with `--column NAME`"),
        ("a.jsonl", b'{"body": "x"}', {}, "has `body`. Name the prompt's column with `--column NAME`, or join"),
        ("a.jsonl", b'{"body": "x"}', {"template": "body"}, "--template names no column"),
        ("a.jsonl", b'{"body": "x"}', {"template": "{bdy}"}, "--template: unknown column `bdy`"),
        ("a.dat", b"x", {}, "Give it a name that ends in .jsonl"),
        ("a.parquet", b"x", {"encoding": "cp1252"}, "Leave --encoding out"),
        ("a.txt", b"x", {"encoding": "ansi-ish"}, "--encoding: unknown encoding `ansi-ish`"),
        ("a.txt", b"x", {"columns": ("promt=a",)}, "unknown part `promt`. Did you mean `prompt`?"),
        ("a.txt", b"x", {"columns": ("id=",)}, "the name for `id` must be text"),
        ("a.txt", b"x", {"columns": ("a", "prompt=b")}, "`prompt` is given twice"),
        ("a.txt", b"x", {"columns": ("a",), "template": "{a}"}, "give only one of --template"),
        ("a.txt", b"x", {"template": ""}, "--template must be text"),
    ],
)
def test_advice_names_only_the_flags(tmp_path, name, content, flags, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError) as raised:
        CaseOptions(tmp_path / name, **flags).read(str)
    message = str(raised.value).replace(str(tmp_path), "")
    assert advice in message
    assert not any(word in message for word in ("spec", "cases:", "`template`", "`columns`", "format:"))


def test_a_note_names_the_flag(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,source\nhi,mail\n")
    notes = []
    CaseOptions(tmp_path / "a.csv").read(notes.append)
    assert notes == [f"{tmp_path}/a.csv: no use is made of `source`. --template can put a column into the prompt."]


def test_what_is_no_file_is_named(tmp_path):
    (tmp_path / "cases.csv").touch()
    with pytest.raises(InputError, match="is a folder"):
        CaseOptions(tmp_path).read(str)
    with pytest.raises(InputError, match=r"Did you mean `cases\.csv`"):
        CaseOptions(tmp_path / "case.csv").read(str)
