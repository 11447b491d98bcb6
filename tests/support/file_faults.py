"""Makes one write or rename fail, or kills the process at one, for the tests that a folder stays whole."""

import contextlib
import errno
import io
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest


def contents(folder):
    """Returns all that is in a folder: each file's bytes, each link's target, and None for each sub-folder."""
    tree = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            tree[name] = os.readlink(path)
        else:
            tree[name] = path.read_bytes() if path.is_file() else None
    return tree


def files_in(folder):
    """Returns the contents without sub-folders and drafts."""
    return {name: data for name, data in contents(folder).items() if data is not None and "-draft." not in name}


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interrupt():
    raise KeyboardInterrupt


@contextlib.contextmanager
def faulty(numbers, fault, *, removals=False):
    """Calls `fault` before the changes to the disk that have these numbers. Yields the list of those that it hit."""
    counter = itertools.count()
    hits = []

    def counted(function, is_change=lambda *arguments, **keywords: True):
        def call(*arguments, **keywords):
            if is_change(*arguments, **keywords) and next(counter) in numbers:
                hits.append(function.__name__)
                fault()
            return function(*arguments, **keywords)

        return call

    def writes(path, mode="r", *arguments, **keywords):
        return "w" in mode

    def is_new(path, *arguments, **keywords):
        return not path.is_dir()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", counted(io.open, writes))
        patch.setattr(Path, "mkdir", counted(Path.mkdir, is_new))
        patch.setattr(shutil, "copyfile", counted(shutil.copyfile))
        patch.setattr(os, "rename", counted(os.rename))
        if removals:
            patch.setattr(os, "unlink", counted(os.unlink))
            patch.setattr(os, "rmdir", counted(os.rmdir))
        yield hits


def fail_at_each_step(action, folder, fault=full_disk):
    """Runs the action with each step failing in turn, and checks that the folder stays as it was. Returns the errors.

    The last run has no step left to fail, so the action is done when this returns.
    """
    before = (folder.exists(), contents(folder))
    errors = []
    for number in itertools.count():
        with faulty([number], fault) as hits:
            try:
                action()
            except (Exception, KeyboardInterrupt) as error:
                errors.append(error)
        if not hits:
            break
        assert (folder.exists(), contents(folder)) == before, (number, hits)
    assert len(errors) == number > 0
    return errors


def killed_at(number, action):
    """Runs the action in a child that is killed at this step. Returns whether it got that far."""
    child = os.fork()
    if child == 0:
        exit_code = 1
        try:
            with faulty([number], lambda: os.kill(os.getpid(), signal.SIGKILL), removals=True):
                action()
            exit_code = 0
        finally:
            os._exit(exit_code)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0
