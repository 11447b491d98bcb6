"""The commands around one real run, from the spec that `init` writes to its report. They share that run's engines."""

import csv

from integration.tool import ON_THE_CPU


def test_doctor_says_that_every_run_of_the_starter_spec_can_be_made(tool, specs):
    diagnosis = tool.json("doctor", specs / "matrix.yaml")
    for name in ("index", "venv", "docker", "hf", "vllm", "sglang"):
        assert diagnosis["can"][name]["ok"], diagnosis["can"][name]
    assert [run["ok"] for run in diagnosis["runs"].values()] == [True] * 5


def test_build_makes_the_environments_that_an_offline_run_then_uses(built, default):
    assert [run["status"] for run in built["runs"]] == ["built"] * 3
    assert ["vllm" in run["imported"] for run in built["runs"]] == [False, True, True]
    assert {run["lock"] for run in built["runs"]} == {cell["lock"] for cell in default["cells"]}


def test_plan_names_the_cells_of_the_run_and_knows_that_the_reference_is_cached(tool, default_spec, default):
    plan = tool.json("plan", default_spec, *ON_THE_CPU)
    assert [cell["id"] for cell in plan["cells"]] == [cell["id"] for cell in default["cells"]]
    assert [cell["lock"] for cell in plan["cells"]] == [cell["lock"] for cell in default["cells"]]
    # vLLM crashes on a stress case with this spec's tokenizer. A crash is not cached, so its runs are planned again.
    assert {cell["status"] for cell in plan["cells"] if cell["reference"]} == {"cached"}


def test_explain_shows_the_cause_and_the_worst_cases(tool, default):
    explanation = tool.json("explain", default["out"], "vllm-0.31.0-alpha")
    assert explanation["cell"] == default["cells"][5]
    assert explanation["worst_cases"][0]["check"] == "adapter"
    assert "ignores alpha_pattern" in tool.call("explain", default["out"], "vllm-0.31.0-alpha").stdout


def test_report_writes_the_same_verdicts_in_every_format(tool, default, tmp_path):
    report = tool.json("report", default["out"], "--against", default["out"], "--strict", "--out", tmp_path)
    statuses = {cell["id"]: cell["status"] for cell in default["cells"]}
    assert {cell["id"]: cell["status"] for cell in report["cells"]} == statuses
    assert report["since"]["news"] == []
    written = {path.name for path in tmp_path.iterdir()}
    assert written >= {"index.html", "matrix.md", "table.md", "junit.xml", "badge.svg", "constraints"}
    with (tmp_path / "matrix.csv").open(encoding="utf-8") as table:
        assert sorted(row["status"] for row in csv.DictReader(table)) == sorted(statuses.values())


def test_cache_lists_the_environments_and_a_prune_keeps_those_just_used(tool, default):
    listing = tool.json("cache")
    assert listing["path"] == str(tool.cache.resolve())
    assert listing["bytes"]["packages"] > 1e9
    for environments in (listing["environments"], tool.json("cache", "prune")["environments"]):
        assert {"0.31.0", "0.32.0"} <= {environment["packages"].get("vllm") for environment in environments}
