"""The workflow that users copy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.matrices import cell, matrix, written

WORKFLOW = Path(__file__).parents[2] / "examples/lora-parity.yml"
#: Stands in for the published page.
CURL = '#!/bin/sh\nif cp "$PAGE/matrix.json" old.json; then printf 200; else printf 404; fi\n'


def test_actionlint_accepts_it():
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize(("before", "broke"), [(None, 0), (0.5, 0), (0, 1)])
def test_its_report_step_writes_the_site_and_tells_a_new_break(tmp_path, before, broke):
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["measure"]["steps"]
    script = next(step["run"] for step in steps if step.get("id") == "report")
    written(tmp_path / "now", matrix(cell("0.1", 0.5)))
    if before is not None:
        written(tmp_path / "page", matrix(cell("0.1", before)))
    (tmp_path / "curl").write_text(CURL)
    (tmp_path / "curl").chmod(0o755)
    places = {"RUNNER_TEMP": "", "PAGE": "page", "GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary"}
    env = {name: str(tmp_path / place) for name, place in places.items()}
    env["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["bash", "-e", "-c", script], env=env, check=True)
    assert (tmp_path / "output").read_text() == f"broke={broke}\n"
    assert "vllm 0.1" in (tmp_path / "summary").read_text() and (tmp_path / "site/index.html").exists()
