"""Environments as a user makes them, from the test index."""

import hashlib
import subprocess
import sys

from uv import find_uv_bin


def install(python, *arguments):
    subprocess.run(
        [find_uv_bin(), "pip", "install", "-q", "--link-mode=copy", "--python", python, *arguments], check=True
    )


def venv(folder, *packages):
    subprocess.run([find_uv_bin(), "venv", "-q", "--python", sys.executable, folder], check=True)
    install(folder / "bin/python", *packages)
    return folder / "bin/python"


def snapshot(folder):
    """Each path in it, with its time and its content."""
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in folder.rglob("*")
    }
