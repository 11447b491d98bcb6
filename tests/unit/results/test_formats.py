"""What users stored must open in every later release. Never edit a sample: add one for each new format."""

import json
import shutil
from pathlib import Path

import pytest

from lora_parity import api
from lora_parity.runner.store import Store

SAMPLES = Path(__file__).parents[2] / "samples"


def holds(new, old):
    """Returns whether `new` has everything that `old` has. It may have more, since later releases may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_results_of_format_1_open_whole(command):
    folder = SAMPLES / "format-1"
    assert holds(api.read_results(folder).to_json(), json.loads((folder / "matrix.json").read_text()))
    assert "'billing' → 'technical'" in command("explain", folder)[1]
    assert "4.35.2 → 4.36.2 fixes `generation`" in command("report", folder, "--out=site")[1]


@pytest.mark.parametrize("folder", [path.parent for path in SAMPLES.glob("*/matrix.json")], ids=lambda path: path.name)
def test_every_sample_opens_whole_and_is_published_whole(folder, tmp_path):
    stored = json.loads((folder / "matrix.json").read_text())
    assert holds(api.read_results(folder).to_json(), stored)
    for cell in stored["cells"]:
        assert holds(api.explain(folder, cell["id"])["cell"], cell)
    api.report([folder], tmp_path / "site")
    assert holds(json.loads((tmp_path / "site/matrix.json").read_text()), stored)
    for record in folder.glob("evidence/records/*"):
        assert json.loads((tmp_path / "site" / record.relative_to(folder)).read_text()) == json.loads(
            record.read_text()
        )


def test_a_stored_miniature_keeps_its_modules_and_its_existing_environment(command):
    folder = SAMPLES / "miniature-in-existing-environment"
    matrix = api.read_results(folder)
    cell = matrix.cells[1]
    assert matrix.subject["miniature"]["architecture"] == "LlamaForCausalLM"
    assert cell.checks["adapter"].figures["modules"]["wrong"] == ["down_proj", "v_proj"]
    assert "/srv/serve/.venv" in cell.axes["environment"]
    assert "down_proj and v_proj" in command("explain", folder)[1]
    assert "This is a miniature" in command("report", folder, "--out=site")[1]


def test_a_stored_record_of_format_1_opens_whole(cache):
    (cache.root / "records").mkdir(parents=True)
    file = shutil.copy(SAMPLES / "stored-record-1.json", cache.root / "records/key.json")
    stored = json.loads(file.read_text())
    del stored["sha256"]
    assert holds(vars(Store(cache).get("key")), stored)


@pytest.mark.parametrize("files", ["matrix.json", "evidence/records/*"])
def test_a_newer_format_is_refused(command, tmp_path, files):
    folder = shutil.copytree(SAMPLES / "format-1", tmp_path / "newer")
    for file in folder.glob(files):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    code, _, error = command("explain", folder)
    assert (code, "has format 2, and this release reads 1. Upgrade it." in error) == (2, True)
