"""What users stored must open in every later release. Never edit a sample: add one for each new format."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from lora_parity import api
from lora_parity.runner.store import Store, StoredItems, evidence_json
from lora_parity_harness.protocol import Record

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


def plant_record(cache, text):
    (cache.root / "records").mkdir(parents=True, exist_ok=True)
    (cache.root / "records/key.json").write_text(text)


#: The same record as one line, as one object on two lines, and as three lines of JSON.
STORED_RECORDS = sorted(path.name for path in SAMPLES.glob("stored-record-*.json"))


@pytest.mark.parametrize("sample", STORED_RECORDS)
def test_a_stored_record_of_every_format_opens_whole(cache, sample):
    plant_record(cache, (SAMPLES / sample).read_text())
    stored = json.loads((SAMPLES / "stored-record-1.json").read_text())
    del stored["sha256"]
    assert holds(vars(Store(cache).get("key")), stored)


@pytest.mark.parametrize("sample", STORED_RECORDS)
def test_damage_to_a_stored_record_of_every_format_is_noticed(cache, sample):
    text = (SAMPLES / sample).read_text()
    changed = [text.replace("3757", "3758"), text.replace('"ok"', '"unsupported"'), text.replace("sha256", "sha")]
    for damaged in {*changed, text[:-2], text.partition("\n")[0], "", "{}", "[]\n"} - {text}:
        plant_record(cache, damaged)
        assert Store(cache).get("key") is None


def test_any_text_survives_the_store_and_the_joining_of_shards(cache):
    text = 'a lone \ud83d, a break\n\u2028 and "items": []}'
    record = Record("ok", items=[{"spell": text}] * 300, pieces={"1": text})
    store, keys = Store(cache), ["first", "second"]
    for key in keys:
        store.put(key, record)
    assert store.get("first") == record

    items = store.items_of(keys, [store.get_unparsed(key) for key in keys], 600)
    assert isinstance(items, StoredItems)
    assert json.loads(evidence_json(dataclasses.replace(record, items=items))) == vars(record) | {
        "items": record.items * 2
    }


@pytest.mark.parametrize("files", ["matrix.json", "evidence/records/*"])
def test_a_newer_format_is_refused(command, tmp_path, files):
    folder = shutil.copytree(SAMPLES / "format-1", tmp_path / "newer")
    for file in folder.glob(files):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    code, _, error = command("explain", folder)
    assert (code, "has format 2, and this release reads 1. Upgrade it." in error) == (2, True)


def test_a_stored_remedy_keeps_its_command(command):
    matrix = api.read_results(SAMPLES / "commands-and-remedies")
    assert (matrix.remedy["proved"], matrix.remedy["command"][-2:]) == (True, ["--max-lora-rank", "32"])
    assert [cell.cause.code for cell in matrix.cells[1:]] == ["rank_limit", "template_unused"]
