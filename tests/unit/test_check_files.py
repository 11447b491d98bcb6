"""`check` replaces its spec and its cases only while they are as it wrote them."""

import pytest
import yaml

from lora_parity.core.errors import InputError
from lora_parity.workflows.check.own_files import MARKER, refuse_users_files, write_spec
from support.file_faults import contents, fail_at_each_step

SPEC, CASES = "check.yaml", "check-cases.jsonl"
FIRST, SECOND = '{"prompt": "first"}\n', '{"prompt": "second"}\n'


@pytest.fixture
def out(tmp_path):
    write_spec(tmp_path / "my out", {"model": "first"}, FIRST)
    return tmp_path / "my out"


def check_again(out, cases=SECOND):
    refuse_users_files(out, writes_cases=cases is not None)
    assert yaml.safe_load(write_spec(out, {"model": "zweites Modell ä"}, cases).read_bytes()) == {
        "model": "zweites Modell ä"
    }


def refusal(out):
    """Returns the message, which is the same at the start of `check` and when it writes. Neither changes a file."""
    before = contents(out.parent)
    with pytest.raises(InputError) as early:
        refuse_users_files(out, writes_cases=True)
    with pytest.raises(InputError) as late:
        write_spec(out, {"model": "second"}, SECOND)
    assert (str(early.value), contents(out.parent)) == (str(late.value), before)
    return str(early.value)


def test_unedited_files_are_replaced_together_or_not_at_all(out):
    fail_at_each_step(lambda: check_again(out), out)
    assert (out / CASES).read_text() == SECOND


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + b"# a remark\n",
        lambda text: text.replace(b"first", b"fir5t"),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.decode().encode("utf-16"),
        lambda text: b"",
    ],
)
@pytest.mark.parametrize("name", [SPEC, CASES])
def test_an_edited_file_stays(out, name, edit):
    (out / name).write_bytes(edit((out / name).read_bytes()))
    message = refusal(out)
    assert message.startswith(f"{out / name} may hold your own work")
    assert f"lora-parity run '{out / SPEC}'" in message and "another --out" in message
    assert ("--cases" in message) == (name == CASES)


@pytest.mark.parametrize("name", [SPEC, CASES])
@pytest.mark.parametrize("kind", ["file", "folder", "dangling link", "link"])
def test_whatever_the_user_has_under_either_name_stays(out, tmp_path, name, kind):
    moved = (out / name).rename(tmp_path / "moved")
    if kind == "file":
        (out / MARKER).unlink()
        (out / name).write_text("mine")
    elif kind == "folder":
        (out / name).mkdir()
    else:
        (out / name).symlink_to(moved if kind == "link" else tmp_path / "nothing")
    assert str(out / name) in refusal(out)


def test_the_users_cases_alone_get_no_advice_to_run_a_spec(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / CASES).write_text("mine")
    assert "lora-parity run" not in refusal(tmp_path / "out")


def test_edited_cases_can_be_given_with_the_option_and_stay_the_users(out):
    (out / CASES).write_text("mine")
    check_again(out, cases=None)
    assert (out / CASES).read_text() == "mine"
    assert refusal(out).startswith(f"{out / CASES} may")


def test_unedited_cases_are_still_known_after_other_cases_or_a_removed_spec(out):
    check_again(out, cases=None)
    (out / SPEC).unlink()
    check_again(out)
    assert (out / CASES).read_text() == SECOND


@pytest.mark.parametrize("marker", [None, "{", "[1]"])
def test_files_that_nothing_shows_to_be_unedited_stay(out, marker):
    header = "# Written by `lora-parity check`, which replaces this file unless you remove this line.\n"
    (out / SPEC).write_text(f"{header}model: first\n")
    (out / MARKER).unlink()
    if marker:
        (out / MARKER).write_text(marker)
    assert refusal(out).startswith(f"{out / SPEC} and {out / CASES} may hold your own work")


def test_a_file_that_is_what_would_be_written_needs_no_marker(out):
    before = contents(out)
    (out / MARKER).unlink()
    write_spec(out, {"model": "first"}, FIRST)
    assert contents(out) == before
