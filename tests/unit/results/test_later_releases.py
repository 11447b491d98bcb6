"""Results with a check, a cause and keys that this release doesn't know."""

import json

import pytest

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
    file = written(tmp_path / "later", matrix(cell("0.1"), cell("0.2", 0.5))) / "matrix.json"
    document = json.loads(file.read_text())
    document["subject"]["checks"].insert(1, "future")
    for own in document["cells"]:
        own["checks"]["future"] = {"status": "agree"}
    own["checks"]["future"], own["cause"], own["reason"] = FINDING, CAUSE, PRIVATE
    own["failed_checks"].insert(0, "future")
    for part in (document, document["subject"], own, own["profile"], document["boundaries"][0]):
        part["later"] = PRIVATE
    file.write_text(json.dumps(document))
    return file.parent


def test_they_open_and_keep_it_all_when_merged(later, command, tmp_path):
    code, out, _ = command("report", written(tmp_path / "ours", matrix(cell("0.3"))), later, "--json", "--out=site")
    merged = json.loads(out)
    cells = {own["label"]: own for own in merged["cells"]}
    own = cells["vllm 0.2"]
    assert (code, own["checks"]["future"], own["cause"]) == (0, FINDING, CAUSE)
    assert {part["later"] for part in (merged, merged["subject"], own, own["profile"], merged["boundaries"][0])} == {
        PRIVATE
    }
    assert cells["vllm 0.3"]["checks"]["future"] == {"status": "not_run"}
    assert "vllm 0.2 differs at `future`" in command("report", "site", "--out=again")[1]
    assert "it quotes" in command("explain", "site", own["id"])[1]


def test_redacting_keeps_nothing_that_is_not_known_to_be_safe(later, command, tmp_path):
    code, out, _ = command("report", later, "--redact", "--out=site")
    text = out + "".join(path.read_text() for path in (tmp_path / "site").rglob("*") if path.is_file())
    assert (code, PRIVATE in text, "12345" in text, "new_kind" in text) == (0, False, False, True)
