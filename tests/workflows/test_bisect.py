"""Whole searches, with real uv, venvs and processes, and with a fake engine whose faults each test plants."""

import json
import shlex

import pytest

from lora_parity.runner.scheduler import Scheduler
from support.fixtures import REFERENCE


@pytest.fixture
def bisect(command, project):
    def call(faults, *arguments, good="1.0", bad="1.9", package="lib", more="", code=0):
        spec = project.spec(
            "adapters: {a: good}\ngeneration: {max_new_tokens: 2, num_beams: 2}\n"
            f"matrix: [{{engine: hf, packages: {{transformers: 5.0.0}}, env: {{FAULTS: '{faults}'}}}}]\n{more}"
        )
        ended, out, err = command(
            "bisect", spec, "--package", package, "--good", good, "--bad", bad, "--json", *arguments
        )
        assert ended == code, err
        return json.loads(out) if code == 0 else err

    return call


def steps(result):
    return [(b["from"], b["to"], b["change"], b["check"], b["exact"]) for b in result["boundaries"]]


def test_the_boundary_its_size_the_pin_and_a_command_that_shows_it_again(bisect, command, tmp_path, index_server):
    result = bisect("adapter if lib >= 1.8")
    (boundary,) = result["boundaries"]
    assert steps(result) == [("1.7", "1.8", "breaks", "adapter", True)]
    assert result["probes"] == ["1.0", "1.9", "1.4", "1.6", "1.7", "1.8"]
    assert [probe["measured"] for probe in result["search"]["tried"]] == [2, 1, 1, 1, 2, 2]
    assert (boundary["figures"]["mean_abs"], boundary["also_moved"], result["search"]["pin"]) == (1, [], ["lib==1.7"])
    cells = {cell["id"]: cell for cell in result["cells"]}
    assert [cells[name]["status"] for name in boundary["cells"]] == ["agree", "differs"]
    assert "generation" in next(cell for cell in result["cells"] if cell["label"] == "lib 1.4")["not_measured"]
    out = tmp_path / "lora-parity-results/matrix-bisect"
    # As of its own date, 1.8 would get base 2.0.
    assert "base==1.0" in (out / cells[boundary["cells"][1]]["evidence"]["lock"]).read_text()
    assert "lib 1.7 → 1.8 breaks `adapter` for adapter a" in (out / "matrix.md").read_text("utf-8")

    index_server.asked.clear()
    resumed = bisect("adapter if lib >= 1.8")
    assert (resumed["runs"]["executed"], resumed["boundaries"]) == (0, result["boundaries"])
    # A release may have come out between the ends.
    assert index_server.asked == ["/simple/lib/"]
    code, text, _ = command(*shlex.split(boundary["command"])[1:])
    assert code == 0 and "lib 1.7 → 1.8 breaks `adapter`" in text and text.endswith("pip install lib==1.7\n")


def test_backwards_it_finds_a_fix_and_a_hidden_boundary_is_a_range(bisect):
    result = bisect("base if lib < 1.4; KeyError if lib == 1.2", good="1.5", bad="1.0")
    assert steps(result) == [("1.1", "1.4", "fixes", "base", False)]
    hidden = result["boundaries"][0]["hidden_by"]
    assert hidden["1.2"] == "crashed: KeyError: 'planted'" and hidden["1.3"].startswith("unresolvable: ")


def test_all_finds_every_boundary_against_the_specs_reference(bisect):
    faults = "base if 0 < lib < 1.2; generation if lib >= 1.5"
    result = bisect(faults, "--all", more="reference: {engine: hf, packages: {transformers: 5.0.0}}")
    assert steps(result) == [("1.1", "1.2", "fixes", "base", True), ("1.4", "1.5", "breaks", "generation", True)]
    assert "came and went" in result["search"]["notes"][-1]
    one = bisect(faults)
    assert steps(one) == [("1.1", "1.2", "breaks", "base", True)]
    assert "lib 1.2 still differs from the bad end at `generation`" in one["search"]["notes"][0]


def test_only_the_exhaustive_search_sees_what_came_and_went(bisect):
    ends = {"good": "1.6", "bad": "1.9"}
    assert "The ends don't differ" in bisect("base if lib == 1.7", "--all", code=3, **ends)
    result = bisect("base if lib == 1.7", "--all", "--exhaustive", **ends)
    assert steps(result) == [("1.6", "1.7", "breaks", "base", True), ("1.7", "1.8", "fixes", "base", True)]
    assert sorted(result["probes"]) == ["1.6", "1.7", "1.8", "1.9"]


def test_ends_that_share_a_fault_are_not_just_said_to_agree(bisect):
    more = "reference: {engine: hf, packages: {transformers: 5.0.0}}"
    shared = "both differ from the reference at `adapter` with adapter a, so neither has a fix"
    assert shared in bisect("adapter if lib >= 1.0", more=more, code=3)
    assert "the reference" not in bisect("adapter if lib > 1.9", more=more, code=3).splitlines()[-1]


def test_another_failure_midway_is_not_taken_for_this_one(bisect):
    result = bisect("base if lib == 1.4; generation if lib >= 1.8")
    assert steps(result) == [("1.7", "1.8", "breaks", "generation", True)]
    assert "another failure, at `base`" in result["search"]["tried"][2]["reason"]


@pytest.mark.parametrize(
    ("faults", "cause", "pin"),
    [
        ("base if lib >= 1.6", "package", ["lib==1.5"]),
        ("base if helper >= 2", "others", ["lib==1.5", "helper==1.0"]),
        ("base if lib >= 1.6; OSError if (lib >= 1.6) != (helper >= 2)", "unknown", ["lib==1.5", "helper==1.0"]),
    ],
)
def test_a_package_that_had_to_move_is_tested(bisect, faults, cause, pin):
    result = bisect(faults, "--check", "base", good="1.5", bad="1.6")
    (boundary,) = result["boundaries"]
    assert (boundary["also_moved"], boundary["blame"]["cause"], result["search"]["pin"]) == (["helper"], cause, pin)


def test_a_release_that_fails_with_the_held_packages_gets_those_of_its_time(bisect):
    result = bisect("base if lib >= 1.9; OSError if lib >= 1.8 and base < 2", "--check", "base")
    assert steps(result) == [("1.8", "1.9", "breaks", "base", True)]
    assert "lib 1.9 fails with the good end's packages" in result["search"]["notes"][0]


def test_a_crash_is_followed_past_another_crash(bisect):
    faults = "KeyError if lib >= 1.8; OSError if lib == 1.4"
    assert "`--on crash` finds where" in bisect(faults, code=3)
    result = bisect(faults, "--on", "crash")
    assert steps(result) == [("1.7", "1.8", "breaks", "crash", True)]
    assert result["boundaries"][0]["reason"] == "KeyError: 'planted'"


def test_a_tokenizer_search_installs_no_torch(bisect, cache):
    result = bisect("tokens if transformers >= 5.1", package="transformers", good="4.40", bad="5.1.0")
    assert steps(result) == [("5.0.1", "5.1.0", "breaks", "tokens", True)]
    assert list(cache.root.glob("venvs/*")) and not list(cache.root.glob("venvs/*/lib/*/*/torch-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--package", "transformer"], "Did you mean `transformers`?"),
        (["--package", "vllm"], "matrix.yaml:5: a search varies this entry, which runs hf, not vllm"),
        (["--good", "1.4.5"], "--good: lib has no release 1.4.5. Nearest: 1.4 and 1.5."),
        (["--bad", "main"], "Commits need --repo"),
        (["--bad", "v1.0.0"], "are both 1.0"),
        (["--check", "token"], "Did you mean `tokens`?"),
        (["--adapter", "b"], "unknown adapter `b`"),
        (["--on", "crashes"], "Give `answers` or `crash`"),
        (["--repo", "nowhere"], "there is no folder `nowhere`"),
        (["--repo", "https://token@example.org/lib"], "holds a user name or token"),
        (["--wheel-url", "https://example.org/{commit}.whl"], "needs --repo"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_built(bisect, cache, arguments, message):
    assert message in bisect("", *arguments, code=2)
    assert not (cache.root / "venvs").exists()


def test_the_engine_that_measures_noise_gives_its_place_to_the_next_probe(command, project, monkeypatch):
    # With room for one engine and one probe at a time, a probe that had to wait would wait for ever.
    admitted = Scheduler.admitted

    def without_waiting(scheduler, needed):
        assert not any(host.running for host in scheduler.hosts)
        return admitted(scheduler, needed)

    monkeypatch.setattr(Scheduler, "admitted", without_waiting)
    entry = "{engine: hf, dtype: float16, packages: {transformers: 5.0.0}, env: {FAULTS: adapter if lib >= 1.2}}"
    spec = project.spec(f"{REFERENCE}adapters: {{a: good}}\nchecks: [base, adapter]\njobs: 1\nmatrix: [{entry}]")
    code, out, error = command("bisect", spec, "--package=lib", "--good=1.0", "--bad=1.2", "--json")
    assert code == 0, error
    assert steps(json.loads(out)) == [("1.1", "1.2", "breaks", "adapter", True)]
