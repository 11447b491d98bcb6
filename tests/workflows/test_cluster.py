"""A real Ray cluster of three nodes on loopback, each with a cache of its own. The engine is the fake one."""

import contextlib
import re

import psutil
import pytest

from lora_parity import api
from lora_parity.core.cache import Cache
from lora_parity.core.events import LogListener
from lora_parity.envs.runtimes.ledger import sweep
from lora_parity.runner.cluster import set_up_ray
from support.fixtures import REFERENCE

SPEC = """
adapters: {a: good, refused: refused}
checks: [tokens, base, adapter, greedy]
stress: none
matrix:
  - engine: hf
    packages: {peft: 0.5.0, lib: ['1.1', '1.2', '1.3', '1.4']}
    env: {FAKE: any, FAULTS: adapter if lib > 1.1}
  - {engine: hf, env: {FAKE: no-start}}
  - {engine: ./mine.py}
"""
OWN_ENGINE = """
from beside import answer
class start:
    def __init__(self, setup): pass
    def generate(self, ids, settings): return answer
"""


@pytest.fixture
def nodes(tmp_path, monkeypatch, cache):
    """The function that kills a node, by the start of its id."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    set_up_ray()
    from ray.cluster_utils import Cluster

    checks = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 500}
    cluster = Cluster()

    def kill(name):
        """With its workers, as when a machine fails. They would outlive their raylet for a moment."""
        node = next(node for node in cluster.worker_nodes if node.node_id.startswith(name))
        workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True)
        cluster.remove_node(node, allow_graceful=False)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()

    try:
        cluster.add_node(num_cpus=0, include_dashboard=False, object_store_memory=80 << 20, _system_config=checks)
        for number in range(3):
            monkeypatch.setenv("LORA_PARITY_CACHE", str(tmp_path / f"node-{number}"))
            cluster.add_node(num_cpus=1, object_store_memory=80 << 20)
        monkeypatch.setenv("LORA_PARITY_CACHE", str(cache.root))
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        assert cluster.address.startswith("127.")
        yield kill
    finally:
        cluster.shutdown()
        for root in tmp_path.glob("node-*"):
            sweep(Cache(root))


class Killer(LogListener):
    """Kills the node of one run, once that run has some of its records."""

    def __init__(self, kill):
        self.kill, self.nodes, self.notes, self.steps = kill, [], [], []

    def note(self, text):
        self.notes.append(text)

    @contextlib.contextmanager
    def step(self, title):
        if "lib=1.2" in title:
            self.steps.append(title.partition(": ")[2])
            self.nodes += re.findall(r"on node (\w+)", title)
            if self.steps[-1] == "greedy (a)" and len(self.nodes) == 1:
                self.kill(self.nodes[0])
        yield lambda _: None


def test_a_matrix_has_the_statuses_of_a_local_run_though_a_node_is_killed(nodes, project, cache, tmp_path, monkeypatch):
    project.adapter("refused", behaviour="refuse")
    (project.folder / "mine.py").write_text(OWN_ENGINE)
    (project.folder / "beside.py").write_text("answer = [65]")
    spec, killer = project.spec(REFERENCE + SPEC), Killer(nodes)
    spread = api.run(api.load_spec(spec, executor="ray", runtime="venv"), tmp_path / "spread", listener=killer)

    assert "Nodes: 3. Runs at once: 3." in killer.notes
    assert len(set(killer.nodes)) == 2 and any("was lost" in note for note in killer.notes), killer.steps
    assert (killer.steps.count("adapter scores (a)"), killer.steps.count("greedy (a)")) == (1, 2)
    assert "variables:" in (tmp_path / "spread" / spread.cells[0].evidence["log"]).read_text()
    assert not (cache.root / "venvs").exists() and not list(tmp_path.glob("node-*/records"))
    assert len(list(tmp_path.glob("node-*/venvs"))) == len(list(tmp_path.glob("node-*/received"))) == 3

    monkeypatch.setenv("LORA_PARITY_CACHE", str(tmp_path / "local"))
    local = api.run(api.load_spec(spec, runtime="venv"), tmp_path / "here")
    assert [(c.id, c.status, c.checks) for c in spread.cells] == [(c.id, c.status, c.checks) for c in local.cells]
    assert {cell.status for cell in local.cells} == {"agree", "differs", "unsupported", "unresolvable", "crashed"}
    assert spread.boundaries == local.boundaries
