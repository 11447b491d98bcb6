"""Results with a check, a cause and keys that this release doesn't know."""

import dataclasses
import json

import pytest

from lora_parity.results.model import Boundary
from support.matrices import cell, matrix, written

PRIVATE = "a private prompt"
CAUSE = {
    "kind": "new_kind",
    "text": f"it quotes {PRIVATE}",
    "advice": PRIVATE,
    "code": "new",
    "fields": {"new": PRIVATE},
}
FINDING = {
    "status": "differs",
    "reason": PRIVATE,
    "cause": CAUSE | {"later": PRIVATE},
    "ids": 12345,
    "later": [PRIVATE],
}


@pytest.fixture
def later(tmp_path):
    """Returns a result folder as a later release might write it, with a private text under each new key."""
    file = written(tmp_path / "later", matrix(cell("0.1"), cell("0.2", 0.5))) / "matrix.json"
    document = json.loads(file.read_text())
    document["subject"]["checks"].insert(1, "future")
    for stored_cell in document["cells"]:
        stored_cell["checks"]["future"] = {"status": "agree"}
    failing = document["cells"][-1]
    failing["checks"]["future"] = FINDING
    failing["cause"] = CAUSE
    failing["reason"] = PRIVATE
    failing["failed_checks"].insert(0, "future")
    for part in (document, document["subject"], failing, failing["profile"], document["boundaries"][0]):
        part["later"] = PRIVATE
    file.write_text(json.dumps(document))
    return file.parent


def test_they_open_and_keep_it_all_when_merged(later, command, tmp_path):
    code, out, _ = command("report", written(tmp_path / "ours", matrix(cell("0.3"))), later, "--json", "--out=site")
    merged = json.loads(out)
    cells = {stored_cell["label"]: stored_cell for stored_cell in merged["cells"]}
    failing = cells["vllm 0.2"]
    assert (code, failing["checks"]["future"], failing["cause"]) == (0, FINDING, CAUSE)
    parts = (merged, merged["subject"], failing, failing["profile"], merged["boundaries"][0])
    assert {part["later"] for part in parts} == {PRIVATE}
    assert cells["vllm 0.3"]["checks"]["future"] == {"status": "not_run"}
    assert "vllm 0.2 differs at `future`" in command("report", "site", "--out=again")[1]
    assert "it quotes" in command("explain", "site", failing["id"])[1]


def test_redacting_keeps_nothing_that_is_not_known_to_be_safe(later, command, tmp_path):
    code, out, _ = command("report", later, "--redact", "--out=site")
    text = out + "".join(path.read_text() for path in (tmp_path / "site").rglob("*") if path.is_file())
    assert (code, PRIVATE in text, "12345" in text, "new_kind" in text) == (0, False, False, True)


def test_a_new_key_may_be_named_like_an_attribute_and_outlives_a_copy():
    (boundary,) = matrix(cell("0.1"), cell("0.2", 0.5)).boundaries
    document = boundary.to_json() | {"before": "new", "extra": "new too"}
    copy = dataclasses.replace(Boundary.from_json(document))
    assert (copy.before, copy.extra) == ("0.1", {"before": "new", "extra": "new too"})
    assert list(copy.to_json().items()) == list(document.items())
