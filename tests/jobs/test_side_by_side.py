"""Several runs at once, and shards."""

import json

from support.fixtures import REFERENCE

LIGHT = "adapters: {a: good}\nchecks: [base, adapter]\nstress: none\n"
LIBS = """
matrix:
  - engine: hf
    packages: {peft: 0.5.0, lib: ['1.0', '1.1', '1.3', '1.4', '1.5']}
    env: {FAULTS: adapter if lib > 1.1}
"""


def verdicts(found):
    cells = [(c["id"], c["label"], c["lock"], c["status"], c["checks"]) for c in found["cells"]]
    return cells, [(b["from"], b["to"], b["check"], b["change"]) for b in found["boundaries"]]


def test_verdicts_depend_on_neither_jobs_nor_shards(command, project, monkeypatch, tmp_path):
    spec = project.spec(REFERENCE + LIGHT + LIBS)

    def run(cache, *arguments):
        monkeypatch.setenv("LORA_PARITY_CACHE", str(tmp_path / cache))
        return json.loads(command("run", spec, "--json", *arguments)[1])

    alone = verdicts(run("one", "--jobs=1"))
    assert alone[1] == [("1.1", "1.4", "adapter", "breaks")]
    shards = [run("shards", "--jobs=4", f"--shard={number}/2") for number in (2, 1)]
    assert [len(shard["cells"]) for shard in shards] == [4, 3]
    folders = sorted(tmp_path.glob("lora-parity-results/*-of-2"))
    cells, steps = verdicts(json.loads(command("report", *folders, "--json")[1]))
    assert (sorted(cells), steps) == (sorted(alone[0]), alone[1])


def test_a_run_that_lacks_memory_beside_another_is_tried_alone(command, project):
    project.adapter("good", behaviour="crowded")
    spec = project.spec(REFERENCE + LIGHT + "matrix: [{engine: hf, packages: {peft: 0.5.0}, env: {FAKE: [1, 2]}}]")
    code, _, error = command("run", spec, "--jobs=2", "--strict")
    assert (code, error.count("so it is tried alone")) == (0, 2)


def test_a_search_probes_several_releases_at_once(command, project):
    spec = project.spec(LIGHT + "matrix: [{engine: hf, env: {FAULTS: adapter if lib >= 1.8}}]")
    found = json.loads(command("bisect", spec, "--package=lib", "--good=1.0", "--bad=1.9", "--jobs=3", "--json")[1])
    assert found["probes"] == ["1.0", "1.9", "1.2", "1.4", "1.6", "1.7", "1.8"]
    assert verdicts(found)[1] == [("1.7", "1.8", "adapter", "breaks")]


def test_environments_built_at_once_fetch_and_keep_each_wheel_once(command, project, monkeypatch, cache, index_server):
    monkeypatch.delenv("UV_CACHE_DIR")
    monkeypatch.setitem(index_server.slow, "/files/peft-0.5.0-py3-none-any.whl", 0.3)
    spec = project.spec(REFERENCE.replace("0.5.0", "0.4.0") + LIGHT + LIBS)
    assert command("run", spec, "--jobs=4")[0] == 0
    assert len(list(cache.root.glob("uv/archive-*/*/peft-0.5.0.dist-info"))) == 1
