import os
import threading

import pytest

from lora_parity_harness import signals


@pytest.fixture(autouse=True)
def no_look_without_a_wake(monkeypatch):
    monkeypatch.setattr(signals, "LONGEST_WAIT_SECONDS", 3600)


def waiting(waiter):
    thread = threading.Thread(target=waiter.wait, daemon=True)
    thread.start()
    return thread


def test_a_wait_ends_at_a_wake_also_at_one_that_came_before_it(tmp_path):
    waiter = signals.Waiter(tmp_path / "pipe")
    for _ in range(3):
        signals.wake(tmp_path / "pipe")
    waiter.wait()

    thread = waiting(waiter)
    thread.join(0.05)
    assert thread.is_alive()
    signals.wake(tmp_path / "pipe")
    thread.join(60)
    assert not thread.is_alive()


def test_waking_nobody_does_nothing(tmp_path):
    signals.wake(tmp_path / "absent")
    signals.Waiter(tmp_path / "left").close()
    signals.wake(tmp_path / "left")
    assert [path.name for path in tmp_path.iterdir()] == ["left"]


def test_without_named_pipes_a_wait_is_a_pause(tmp_path, monkeypatch):
    def refuse(_path):
        raise PermissionError

    monkeypatch.setattr(os, "mkfifo", refuse)
    thread = waiting(signals.Waiter(tmp_path / "pipe"))
    thread.join(60)
    assert not thread.is_alive()
