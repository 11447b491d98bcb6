"""Whole isolations, with real uv, venvs and processes, and with a fake engine whose faults each test plants."""

import json
import shlex

import pytest

GOOD, BAD = "lib==1.0 other==1.0 idle==1.0", "lib==1.9 other==1.2 idle==2.0"


@pytest.fixture
def isolate(command, project, tmp_path):
    def call(faults, *arguments, good=GOOD, bad=BAD, code=0):
        entry = f"{{engine: hf, packages: {{transformers: 5.0.0}}, env: {{FAULTS: '{faults}'}}}}"
        (tmp_path / "good.txt").write_text(good)
        (tmp_path / "bad.txt").write_text(bad)
        spec = project.spec(f"checks: [tokens, base]\nmatrix: [{entry}]")
        ended, out, err = command("isolate", spec, "--good", "good.txt", "--bad", "bad.txt", "--json", *arguments)
        assert ended == code, err
        return json.loads(out) if code == 0 else err

    return call


def verdicts(result):
    return {c["package"]: c["verdict"] for c in result["search"]["changes"] if c["verdict"] != "assumed"}


def steps(result):
    return [(b["package"], b["from"], b["to"], b["check"]) for b in result["boundaries"]]


def test_one_culprit_is_narrowed_to_every_boundary_and_the_rest_is_accounted_for(isolate, command):
    result = isolate("base if lib >= 1.2; base if lib >= 1.8")
    assert result["culprits"] == [{"package": "lib", "from": "1.0", "to": "1.9"}]
    assert verdicts(result) == {"lib": "culprit", "other": "cleared", "idle": "not exercised"}
    assert steps(result) == [("lib", "1.1", "1.2", "base"), ("lib", "1.7", "1.8", "base")]
    assumed = {c["package"]: (c["good"], c["bad"]) for c in result["search"]["changes"] if c["verdict"] == "assumed"}
    assert (assumed["base"], assumed["helper"]) == (("1.0", "1.0"), ("1.0", "2.0"))
    # idle 2.0 doesn't resolve with the old lib.
    assert result["search"]["pin"] == ["lib==1.0", "idle==1.0"]
    assert len(set(result["probes"])) == len(result["probes"]) and len({c["id"] for c in result["cells"]}) == len(
        result["cells"]
    )
    code, text, _ = command(*shlex.split(result["boundaries"][1]["command"])[1:], "--out", "again")
    assert code == 0 and "The culprit is lib 1.7 → 1.8, which is enough to break `base`" in text


def test_a_pair_is_narrowed_with_the_other_half_held(isolate):
    result = isolate("base if lib >= 1.5 and other >= 1.1", good="lib==1.4 other==1.0", bad="lib==1.5 other==1.2")
    assert [(cause["culprits"], cause["each_needed"]) for cause in result["search"]["causes"]] == [
        (["lib", "other"], True)
    ]
    assert steps(result) == [("lib", "1.4", "1.5", "base"), ("other", "1.0", "1.1", "base")]
    assert len(result["search"]["pin"]) == 1


def test_two_causes_are_both_found(isolate):
    result = isolate("base if lib >= 1.5; tokens if other >= 1.1", "--no-bisect")
    assert [cause["culprits"] for cause in result["search"]["causes"]] == [["lib"], ["other"]]
    assert result["boundaries"] == []


def test_what_only_resolves_together_moves_together_and_narrowing_tells_it_apart(isolate):
    result = isolate("base if lib >= 1.8", good="lib==1.5 helper==1.0", bad="lib==1.8 helper==2.0")
    (cause,) = result["search"]["causes"]
    assert (cause["culprits"], cause["moved_with"]) == (["lib"], ["helper"])
    assert steps(result) == [("lib", "1.7", "1.8", "base")]


def test_an_added_package_can_be_the_culprit(isolate):
    result = isolate("base if other", good="lib==1.0", bad="lib==1.1 other==1.0")
    assert result["culprits"] == [{"package": "other", "from": None, "to": "1.0"}]
    assert (result["search"]["pin"], result["search"]["remove"]) == ([], ["other"])


def test_a_list_is_installed_as_it_is_as_far_as_that_can_be_done(isolate):
    both = "lib==1.0 helper==2.0 private==1.0 hub==1.0\n-e .\n"
    result = isolate("base if other >= 1.1", "--no-bisect", good=f"{both}other==1.0", bad=f"{both}other==1.2")
    notes = "\n".join(result["search"]["notes"])
    assert verdicts(result) == {"other": "culprit"}
    assert all(
        words in notes for words in ("skipped `-e .`", "doesn't have: private 1.0", "keeps helper 2.0, although")
    )


def test_the_culprit_of_a_crash(isolate):
    assert verdicts(isolate("KeyError if other >= 1.1", "--on", "crash", "--no-bisect"))["other"] == "culprit"


def test_ends_that_dont_differ_or_cant_be_installed_end_the_job(isolate):
    assert "come to the same packages" in isolate("", good="lib==1.0+cu117", bad="lib==1.0+cu121", code=3)
    assert "The ends don't differ" in isolate("", code=3)
    assert "The bad end can't be installed: transformers has no release 9" in isolate("", bad="transformers==9", code=3)
