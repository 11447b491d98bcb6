"""Images in results, from a sample that real engines gave."""

import base64
import json
from pathlib import Path

import pytest

from lora_parity import api
from lora_parity.reports.repro import write_repro
from lora_parity.results.folder import Results

SAMPLE = Path(__file__).parents[2] / "samples/with-images"


def files_with_images(folder):
    return sorted(file.name for file in folder.rglob("*") if file.is_file() and b"data:image/" in file.read_bytes())


def test_a_report_keeps_the_images_and_redacting_leaves_every_one_out(tmp_path):
    api.report([SAMPLE], tmp_path / "whole")
    assert files_with_images(tmp_path / "whole") == ["images.json", "index.html", "matrix.json"]
    api.report([SAMPLE], tmp_path / "public", redact=True)
    assert files_with_images(tmp_path / "public") == []
    assert "on white" in (tmp_path / "public/matrix.md").read_text()


def test_explain_lists_what_each_side_made_of_the_images(command):
    assert "24 tokens at 112x168  24 tokens at 168x112" in command("explain", SAMPLE, "sglang")[1]


@pytest.mark.parametrize(("engine", "check", "case"), [("vllm", "base", "logo.png"), ("sglang", "image", "photo.jpg")])
def test_a_repro_has_the_one_image_that_shows_the_fault(tmp_path, engine, check, case):
    written = write_repro(Results.read(SAMPLE), engine, tmp_path / "repro", lambda _: [], lambda _: {})
    assert (written["check"], written["cases"], written["limit"]) == (check, [case], None)
    ((path,),) = (case["images"] for case in json.loads((tmp_path / "repro/cases.json").read_text()))
    address = json.loads((SAMPLE / "evidence/images.json").read_text())[Path(path).stem]
    assert (tmp_path / "repro" / path).read_bytes() == base64.b64decode(address.partition(",")[2])
    for script in ("reference.py", "candidate.py", "compare.py"):
        compile((tmp_path / "repro" / script).read_text(), script, "exec")
