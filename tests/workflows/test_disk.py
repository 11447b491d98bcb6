"""The estimate, the limit, and the `cache` command."""

import json
import shutil
from types import SimpleNamespace

import pytest

from lora_parity.core.errors import JobError
from lora_parity.envs.runtimes.ledger import entries, use_lock

LIGHT = "checks: [base]\nstress: none\njobs: 1\n"
LIBS = LIGHT + "matrix: [{engine: hf, packages: {lib: '%s'}}]\n"


@pytest.fixture(autouse=True)
def own_uv_cache(cache, monkeypatch):
    monkeypatch.delenv("UV_CACHE_DIR")


def libs(cache):
    return [entry.pins.get("lib") for entry in entries(cache)]


def test_prune_takes_the_least_recently_used_and_nothing_else(run_spec, command, cache):
    for version in ("1.0", "1.1"):
        run_spec(LIBS % version)
    (cache.root / "venvs/mine").mkdir()
    records = set(cache.root.glob("records/*"))
    listed = json.loads(command("cache", "--json")[1])
    assert (libs(cache), len(listed["environments"])) == ([None, "1.0", "1.1"], 3)
    assert "Removed 0 environments." in command("cache", "prune")[1]

    with cache.shared(use_lock(entries(cache)[0].key)):
        assert " now" in command("cache")[1]
        command("cache", "prune", f"--limit={(listed['bytes']['packages'] - 1) / 1000}kB")
        assert libs(cache) == [None, "1.1"]
        assert [path.name for path in cache.root.glob("uv/archive-*/*/lib-*")] == ["lib-1.1.dist-info"]
        command("cache", "prune", "--all")
        assert libs(cache) == [None]
    command("cache", "prune", "--all")
    assert [path.name for path in cache.root.glob("venvs/*")] == ["mine"]
    assert (set(cache.root.glob("records/*")), list(cache.root.glob("homes/*"))) == (records, [])
    assert run_spec(LIBS % "1.0").runs == {"executed": 0, "cached": 2}
    again = run_spec(LIBS % "1.0" + "generation: {max_new_tokens: 1}")
    assert [cell.status for cell in again.cells] == ["agree", "agree"]


def test_a_matrix_runs_within_a_limit_that_no_environment_fits(run_spec, cache):
    matrix = run_spec(LIGHT + "cache_limit: 1kB\nmatrix: [{engine: hf, packages: {lib: ['1.0', '1.1', '1.2']}}]")
    assert ([cell.status for cell in matrix.cells], libs(cache)) == (["agree"] * 4, [])


def test_a_run_that_will_not_fit_says_so_before_it_builds(run_spec, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(JobError, match=r"The environments need about .* GB more, and .* free"):
        run_spec(LIGHT)
    assert not (cache.root / "venvs").exists()
