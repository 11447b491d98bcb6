"""Several files of a folder change together, or none does."""

import itertools
import shutil
import threading

import pytest

from lora_parity.core.errors import InputError, JobError
from lora_parity.core.staging import DRAFT_PREFIX, is_unfinished, recover, staging
from support.file_faults import contents, fail_at_each_step, faulty, files_in, full_disk, interrupt, killed_at

OLD = {"key": b"old", "a": b"old", "sub/b": b"old", "gone/c": b"old"}
NEW = {"key": b"new", "z": b"new", "a": b"new", "sub/b": b"new", "more/d": b"new"}
USERS = {"sub/notes": b"mine"}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "out", OLD | USERS)
    return tmp_path / "out"


def change(folder):
    with staging(folder, ["key"]) as draft:
        write(draft.folder, NEW)
        draft.replaced.update(folder / name for name in OLD)


def reset(folder):
    shutil.rmtree(folder)
    write(folder, OLD | USERS)


def assert_no_mix(folder):
    files = files_in(folder)
    assert files.pop("sub/notes") == b"mine"
    assert len(set(files.values())) <= 1
    assert "key" not in files or files in (OLD, NEW)


@pytest.mark.parametrize(("fault", "error_class"), [(full_disk, JobError), (interrupt, KeyboardInterrupt)])
def test_a_failure_at_any_step_changes_nothing(folder, fault, error_class):
    errors = fail_at_each_step(lambda: change(folder), folder, fault)
    assert {type(error) for error in errors} == {error_class}
    assert contents(folder) == NEW | USERS | {"sub": None, "more": None}


def test_a_failure_leaves_no_new_folder(tmp_path):
    fail_at_each_step(lambda: change(tmp_path / "a/b"), tmp_path / "a")
    assert files_in(tmp_path / "a/b") == NEW


def test_a_kill_at_any_step_shows_no_mix_and_is_recovered_from_even_if_that_is_killed(folder):
    outcomes = []
    for number in itertools.count():
        reset(folder)
        if not killed_at(number, lambda: change(folder)):
            break
        assert_no_mix(folder)
        killed_at(1, lambda: recover(folder))
        assert_no_mix(folder)
        recover(folder)
        assert not is_unfinished(folder)
        outcomes.append([OLD | USERS, NEW | USERS].index(files_in(folder)))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_renames_that_cannot_be_undone_are_recovered_from(folder):
    messages = []
    for number in itertools.count():
        reset(folder)
        try:
            with faulty(range(number, 1000), full_disk):
                change(folder)
            break
        except JobError as error:
            messages.append(str(error))
        assert_no_mix(folder)
        assert "incomplete" in messages[-1] or files_in(folder) == OLD | USERS
        recover(folder)
        assert files_in(folder) in (OLD | USERS, NEW | USERS)
    assert "incomplete" in messages[-1] and "Nothing in it was changed" in messages[0]


def test_recovery_overwrites_nothing_that_the_user_wrote_since(folder):
    write(folder / f"{DRAFT_PREFIX}0/old", {"a": b"older", "e": b"older"})
    recover(folder)
    assert files_in(folder) == OLD | USERS | {"e": b"older"}


@pytest.mark.parametrize("link", ["", "/old", "/ready"])
def test_recovery_follows_no_link(folder, tmp_path, link):
    private = {"file": b"private", "old/file": b"private"}
    write(tmp_path / "home", private)
    path = folder / f"{DRAFT_PREFIX}0{link}"
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(tmp_path / "home")
    recover(folder)
    assert (files_in(tmp_path / "home"), files_in(folder)) == (private, OLD | USERS)


@pytest.mark.parametrize("name", ["z", "more", "z/inner"])
def test_a_file_that_is_not_named_as_replaced_is_never_overwritten(folder, name):
    write(folder, {name: b"mine"})
    before = contents(folder)
    with pytest.raises(InputError, match="is not from lora-parity"):
        change(folder)
    assert contents(folder) == before


def test_a_second_writer_waits_for_the_first(folder):
    second = threading.Thread(target=recover, args=[folder])
    with staging(folder) as draft:
        write(draft.folder, {"z": b"new"})
        second.start()
        second.join(0.1)
        assert (draft.folder / "z").exists()
    second.join()
    assert files_in(folder) == OLD | USERS | {"z": b"new"}
