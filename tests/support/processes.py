"""The command line in a process of its own, and what it leaves behind."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "lora_parity"]


def signalled(signal, point, *arguments):
    command = [sys.executable, Path(__file__).with_name("signalled.py"), signal, *map(str, point), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def logged(cache, pattern):
    return re.findall(pattern, "".join(log.read_text() for log in cache.root.glob("logs/*")))


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found
