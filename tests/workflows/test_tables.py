"""An engine, a check and a runtime are each added by one row, as docs/architecture.md says."""

import json
from types import ModuleType

from lora_parity.analysis.checks import LADDER, Check
from lora_parity.core.checks import CHECKS, CheckType
from lora_parity.core.engines import ENGINES, Engine
from lora_parity.core.packages import Packages
from lora_parity.core.runtimes import RUNTIMES, RuntimeType
from lora_parity.envs.runtimes.table import RUNTIME_CLASSES
from support import additions

SPEC = """
runtime: marked
adapters: {a: good}
reference: {engine: hf, packages: {peft: 0.5.0}}
matrix: [{engine: new, packages: {lib: ['1.0', '1.1']}, env: {FAULTS: adapter if lib > 1.0}}]
"""


def test_an_engine_a_check_and_a_runtime_are_added_through_their_tables_alone(monkeypatch, command, project, tmp_path):
    monkeypatch.setitem(
        ENGINES, "new", Engine(ModuleType("fake_engine"), Packages("lib", ("lib", "transformers", "torch")))
    )
    monkeypatch.setitem(CHECKS, "backwards", CheckType(("backwards",), follows=("adapter",)))
    monkeypatch.setitem(LADDER, "backwards", Check(additions.questions, additions.check))
    monkeypatch.setitem(RUNTIMES, "marked", RuntimeType("venvs", "here", "session"))
    monkeypatch.setitem(RUNTIME_CLASSES, "marked", lambda: additions.MarkedVenvs)

    found = json.loads(command("run", project.spec(SPEC), "--out=out", "--json")[1])
    _, sound, faulty = found["cells"]
    assert [(cell["label"], cell["checks"]["backwards"]["status"]) for cell in (sound, faulty)] == [
        ("new 1.0", "agree"),
        ("new 1.1", "differs"),
    ]
    assert faulty["checks"]["backwards"]["cause"]["text"] == "it follows from `adapter`"
    assert [(b["package"], b["to"], b["change"]) for b in found["boundaries"]] == [("lib", "1.1", "breaks")]
    assert faulty["settings"]["runtime"] == "marked"
    assert " MARKED " in (tmp_path / "out" / faulty["evidence"]["log"]).read_text()
    assert (
        "backwards" in command("explain", "out")[1] and "checks.backwards" in (tmp_path / "out/matrix.csv").read_text()
    )
    assert {"new", "marked"} <= json.loads(command("doctor", "--json")[1])["can"].keys()
    assert len(json.loads(command("cache", "prune", "--all", "--json")[1])["removed"]) == 3
