"""A result folder changes whole or not at all, and what is the user's in it stays."""

import itertools
import shutil
import subprocess
import sys

import pytest

from lora_parity.core.errors import InputError, JobError
from lora_parity.core.events import LogListener
from lora_parity.results.folder import Results, check_writable
from lora_parity.workflows.publish import report
from lora_parity.workflows.result_writing import write_results
from support.file_faults import contents, fail_at_each_step, files_in, killed_at
from support.matrices import MODEL, cell, matrix, written

USERS_FILES = ["notes.md", "evidence/logs/mine.log", "constraints/mine.txt", "remedy/matrix.json", "repaired/a.bin"]
OTHER_MODEL = MODEL | {"name": "org/other", "digest": "o"}
PINS = "constraints/vllm-0.1-a-0000abcd.txt"


@pytest.fixture
def earlier(tmp_path):
    return [
        written(tmp_path / "a", matrix(cell("0.1"))),
        written(tmp_path / "b", matrix(cell("0.1"), model=OTHER_MODEL)),
    ]


@pytest.fixture
def out(tmp_path, earlier):
    """A folder with results, others that are kept apart, and files of the user's."""
    folder = tmp_path / "out"
    report(earlier, folder)
    for name in USERS_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    return folder


def write_new_results(folder):
    write_results(folder, matrix(cell("0.2", 0.5)), {"logs/0.2.log": "the end"}, LogListener())


def assert_holds_just(out, fresh):
    assert files_in(out) == files_in(fresh) | dict.fromkeys(USERS_FILES, b"mine")


def test_a_full_disk_at_any_step_of_a_job_changes_nothing(out, tmp_path):
    errors = fail_at_each_step(lambda: write_new_results(out), out)
    assert {type(error) for error in errors} == {JobError}
    assert {str(error) for error in errors} == {
        f"{out} can't be written to: No space left on device. Nothing in it was changed. "
        "Free some space on its disk and run the same command again, or name another folder."
    }
    write_new_results(tmp_path / "fresh")
    assert_holds_just(out, tmp_path / "fresh")
    assert not (out / "apart").exists()


def test_a_full_disk_at_any_step_of_a_report_changes_nothing(out, earlier, tmp_path):
    folders = earlier[::-1]
    fail_at_each_step(lambda: report(folders, out, formats=["csv"]), out)
    report(folders, tmp_path / "fresh", formats=["csv"])
    assert_holds_just(out, tmp_path / "fresh")


def test_after_a_kill_a_reader_gets_whole_results_or_none_and_a_writer_makes_them_whole(out, tmp_path):
    folder = shutil.copytree(out, tmp_path / "copy")
    write_new_results(folder)
    whole_states = [files_in(out), files_in(folder)]
    refusals = 0
    for number in itertools.count(0, 3):
        shutil.rmtree(folder)
        shutil.copytree(out, folder)
        if not killed_at(number, lambda: write_new_results(folder)):
            break
        if files_in(folder) not in whole_states:
            refusals += 1
            for path in (folder, folder / "matrix.json"):
                with pytest.raises(InputError, match="are incomplete"):
                    Results.read(path)
        check_writable(folder)
        assert files_in(folder) in whole_states
        assert Results.read(folder).with_those_apart()
    assert refusals > 5


def test_a_disk_that_is_really_full(tmp_path, earlier):
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = "mount -t tmpfs -o size=1m none disk"
    if not shutil.which("unshare") or subprocess.run([*mounted, mount], cwd=tmp_path, check=False).returncode:
        pytest.skip("this machine can't mount a small disk")
    # There is room left for matrix.json and the evidence, but not for the page.
    script = f"""{mount}
        "$0" -m lora_parity report a --out disk/out
        cp -r disk/out before
        head -c 45000 /dev/zero > disk/room
        cat /dev/zero > disk/filler 2> /dev/null || rm disk/room
        "$0" -m lora_parity report b --out disk/out || echo "exit code $?"
        cp -r disk/out after
    """
    ended = subprocess.run([*mounted, script, sys.executable], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ended.stdout.endswith("exit code 3\n")
    assert "disk/out can't be written to: No space left on device. Nothing in it was changed." in ended.stderr
    assert contents(tmp_path / "after") == contents(tmp_path / "before") != {}


@pytest.mark.parametrize("name", ["matrix.md", PINS, "apart/2-other/matrix.md"])
def test_an_edited_report_is_kept_under_another_name(command, out, earlier, name):
    report_file = out / name
    original = report_file.read_text()
    for number in (1, 2):
        report_file.write_text(f"{original}remark {number}\n")
        code, _, said = command("report", *earlier, "--out", out)
        assert (code, report_file.read_text()) == (0, original)
        assert f"was edited, so it is kept as {report_file.stem}.edited-{number}" in said
    write_new_results(out)
    copies = sorted(out.rglob("*.edited-*"))
    assert [copy.read_text() for copy in copies] == [f"{original}remark 1\n", f"{original}remark 2\n"]


def test_a_users_copy_of_a_report_stays(out):
    copy = shutil.copyfile(out / PINS, out / "constraints/production.txt")
    write_new_results(out)
    assert (copy.exists(), (out / PINS).exists()) == (True, False)


def test_reports_without_digests_are_known_by_their_text(out, tmp_path):
    for file in list(out.rglob("reports.json")):
        file.unlink()
    write_new_results(out)
    write_new_results(tmp_path / "fresh")
    assert_holds_just(out, tmp_path / "fresh")


@pytest.mark.parametrize("kind", ["file", "link"])
@pytest.mark.parametrize("name", ["constraints", "index.html"])
def test_a_users_file_or_link_in_a_reports_place_stays(command, earlier, tmp_path, name, kind):
    folder, elsewhere = earlier[0], tmp_path / "elsewhere"
    report(earlier[1:], elsewhere)
    if kind == "file":
        (folder / name).write_text("mine")
    else:
        (folder / name).symlink_to(elsewhere / "constraints")
    before = (contents(folder)[name], contents(elsewhere))
    code, _, said = command("report", folder, "--out", folder)
    assert (code, contents(folder)[name], contents(elsewhere)) == (0, *before)
    assert said.count(f"{name} is not from lora-parity, so it is kept") == 1


def test_results_that_the_user_put_where_others_are_set_apart_stay(earlier, tmp_path):
    written(earlier[0] / "apart/2-other", matrix(cell("0.3")))
    before = contents(earlier[0])
    with pytest.raises(InputError, match=r"2-other/matrix\.json is not from lora-parity"):
        report(earlier, earlier[0])
    assert contents(earlier[0]) == before
