"""Runs lora-parity as a user does, and names what the integration tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

ROOT = Path(__file__).resolve().parents[2]
SPECS = ROOT / "matrix/specs"
ON_THE_CPU = ("--device=cpu", "--runtime=venv")


class Tool:
    """The command line, with one cache for all tests."""

    def __init__(self, cache):
        self.cache = cache
        #: With these, venvs that tests and repro folders make are links into the tool's own downloads.
        self.env = os.environ | {
            "LORA_PARITY_CACHE": str(cache),
            "UV_CACHE_DIR": str(cache / "uv"),
            "PATH": f"{Path(find_uv_bin()).parent}{os.pathsep}{os.environ['PATH']}",
        }

    def call(self, *arguments, cwd=None):
        """Returns the finished process, and raises unless it exits with 0. pytest shows its stderr on a failure."""
        command = [sys.executable, "-m", "lora_parity", *arguments]
        done = subprocess.run(command, cwd=cwd, env=self.env, capture_output=True, text=True, check=False)
        sys.stderr.write(done.stderr)
        if done.returncode:
            sys.stderr.write(done.stdout[:5000])
        done.check_returncode()
        return done

    def json(self, *arguments, cwd=None):
        """Returns what the command prints with --json."""
        return json.loads(self.call(*arguments, "--json", cwd=cwd).stdout)

    def run_repro(self, folder, **variables):
        """Runs a repro folder's script. Returns its exit code and its last line."""
        env = self.env | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(["sh", folder / "run.sh"], env=env, stdout=subprocess.PIPE, text=True, check=False)
        return done.returncode, done.stdout.splitlines()[-1]

    def uv(self, *arguments):
        subprocess.run([find_uv_bin(), "--quiet", *arguments], env=self.env, check=True)
