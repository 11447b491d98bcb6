"""Several runs at once, and shards."""

import json
import sys

from lora_parity.core.cache import Cache
from lora_parity.core.threads import side_by_side
from lora_parity.envs.lock import Target
from lora_parity.envs.uv import Uv
from lora_parity.runner.locking import LINUX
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


def test_installs_at_once_fetch_a_wheel_as_often_as_one_does(monkeypatch, index_server, tmp_path):
    wheel, target = "/files/lib-1.0-py3-none-any.whl", Target("3.11", LINUX)
    monkeypatch.delenv("UV_CACHE_DIR")
    monkeypatch.setitem(index_server.slow, wheel, 0.2)
    monkeypatch.setattr(index_server, "caching", "max-age=0")

    def requests_for(count):
        def install(at):
            uv.install({"lib": "1.0"}, target, "--target", tmp_path / f"{count}-{at}", "--python", sys.executable)

        uv, before = Uv(Cache(tmp_path / f"cache-{count}")), index_server.asked.count(wheel)
        side_by_side(install, list(range(count)), count)
        return index_server.asked.count(wheel) - before

    assert requests_for(3) == requests_for(1) > 0
