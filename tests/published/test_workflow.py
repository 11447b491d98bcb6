"""The workflow that users copy."""

import os
import shutil
import subprocess
from pathlib import Path

import typer
import yaml

from lora_parity.cli import app

WORKFLOW = Path(__file__).parents[2] / "examples/lora-parity.yml"
#: Stands in for `lora-parity watch`. It adds a line to the site, keeps its arguments, and says that something broke.
WATCH = '#!/bin/sh\necho run >> "$4/matrix.json"\necho "$@" > "$RUNNER_TEMP/arguments"\necho news\nexit 1\n'


def script(job, step_id):
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"][job]["steps"]
    return next(step["run"] for step in steps if step.get("id") == step_id)


def test_actionlint_accepts_it():
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "")


def test_each_run_gets_the_site_that_the_last_one_left(tmp_path):
    origin, temp = tmp_path / "origin", tmp_path / "temp"
    subprocess.run(["git", "init", "--quiet", "--bare", origin], check=True)
    (tmp_path / "lora-parity").write_text(WATCH)
    (tmp_path / "lora-parity").chmod(0o755)
    env = yaml.safe_load(WORKFLOW.read_text())["env"] | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    env |= {"RUNNER_TEMP": temp, "GITHUB_OUTPUT": temp / "output", "GITHUB_STEP_SUMMARY": temp / "summary"}
    for week in (1, 2):
        shutil.rmtree(temp, ignore_errors=True)
        subprocess.run(["git", "clone", "--quiet", origin, temp / "clone"], check=True)
        for step in (script("watch", "watch"), script("publish", "keep")):
            subprocess.run(["bash", "-e", "-c", step], cwd=temp / "clone", env=env, check=True)
        assert (temp / "site/matrix.json").read_text() == "run\n" * week
        assert ((temp / "output").read_text(), (temp / "summary").read_text()) == ("code=1\n", "news\n")

    name, *arguments = (temp / "arguments").read_text().split()
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert (given["redact"], given["strict"]) == (True, True)
