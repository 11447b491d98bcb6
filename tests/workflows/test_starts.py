"""No engine is started more often than it must be, and none works out twice what its release settles."""

import contextlib
import threading

import pytest

from lora_parity.runner import local, measurer
from lora_parity.runner.process import LocalProcess
from support.fixtures import REFERENCE

#: Its cause is looked for by trials on the reference.
WRONG_SCALE = """
adapters: {a: scaled}
checks: [base, adapter]
stress: none
matrix: [{engine: hf, packages: {peft: 0.5.0}, env: {FAULTS: adapter if True}}]
"""


@pytest.fixture
def lives(project, monkeypatch):
    """Each start and end of an engine, in their order."""
    project.adapter("scaled", r=1, lora_alpha=16, use_rslora=True)
    monkeypatch.setattr(local, "usable_cores", lambda: 2)
    events = []
    start, stop = LocalProcess.start, LocalProcess.stop

    def name(process):
        return "cell" if process._run.env else "reference"

    def noted_start(process):
        events.append(f"{name(process)} starts")
        return start(process)

    def noted_stop(process):
        if process._conversation:
            events.append(f"{name(process)} ends")
        stop(process)

    monkeypatch.setattr(LocalProcess, "start", noted_start)
    monkeypatch.setattr(LocalProcess, "stop", noted_stop)
    return events


def test_the_reference_stays_alive_for_its_trials(run_spec, lives):
    assert run_spec(WRONG_SCALE).cells[1].status == "differs"
    assert lives == ["reference starts", "cell starts", "cell ends", "reference ends"]


def test_an_engine_starts_beside_the_reference_unless_its_records_may_be_there(run_spec, project, lives):
    run_spec(WRONG_SCALE)
    lives.clear()
    (project.folder / "cases.jsonl").write_text('{"prompt": "another"}\n')
    start = LocalProcess.start
    cell_is_starting = threading.Event()

    def start_once_the_cell_has(process):
        if process._run.env:
            cell_is_starting.set()
        assert cell_is_starting.wait(60)
        return start(process)

    with pytest.MonkeyPatch.context() as waiting:
        waiting.setattr(LocalProcess, "start", start_once_the_cell_has)
        assert run_spec(WRONG_SCALE).runs == {"executed": 2, "cached": 0}
    assert sorted(lives) == ["cell ends", "cell starts", "reference ends", "reference starts"]

    lives.clear()
    assert run_spec(WRONG_SCALE, REFERENCE.replace("0.5.0", "0.6.0")).runs == {"executed": 1, "cached": 1}
    assert "cell starts" not in lives


def test_a_run_with_only_another_adapter_than_the_reference_does_not_start_beside_it(run_spec, project, monkeypatch):
    monkeypatch.setattr(local, "usable_cores", lambda: 2)
    project.adapter("first")
    project.adapter("second", r=1, lora_alpha=16)
    entry = REFERENCE.removeprefix("reference: ").strip().replace("hf,", "hf, adapters: {a: second},")
    text = f"adapters: {{a: first}}\nchecks: [base, adapter]\nstress: none\nmatrix: [{entry}]\n"
    run_spec(text)
    (project.folder / "cases.jsonl").write_text('{"prompt": "another"}\n')
    monkeypatch.setattr(measurer, "EarlyStart", lambda *_: pytest.fail("It would take the reference's file lock."))
    assert run_spec(text).runs == {"executed": 2, "cached": 0}


def test_an_invocation_that_waits_for_another_ends_its_early_starts(run_spec, project, lives, monkeypatch):
    run_spec(WRONG_SCALE)
    (project.folder / "cases.jsonl").write_text('{"prompt": "another"}\n')
    held_while_waiting = []
    claim = measurer.Measurer._claim

    def claim_after_another(self, run, name, file_locks):
        if not self.early_starts:
            return claim(self, run, name, file_locks)
        with contextlib.ExitStack() as other_invocation:
            other_invocation.enter_context(self.plan.cache.exclusive(name))
            step = self.listener.step

            def waiting(title):
                if "waiting for the same run" in title:
                    held_while_waiting.append(len(self.early_starts))
                    other_invocation.close()
                return step(title)

            monkeypatch.setattr(self.listener, "step", waiting)
            return claim(self, run, name, file_locks)

    monkeypatch.setattr(measurer.Measurer, "_claim", claim_after_another)
    assert [cell.status for cell in run_spec(WRONG_SCALE).cells] == ["agree", "differs"]
    assert held_while_waiting == [0]


def test_an_early_start_that_fails_is_not_made_again(run_spec, project, lives):
    text = WRONG_SCALE.replace("FAULTS: adapter if True", "FAKE: no-start")
    for prompt in ("one", "two"):
        lives.clear()
        (project.folder / "cases.jsonl").write_text(f'{{"prompt": "{prompt}"}}\n')
        assert (run_spec(text).cells[1].status, lives.count("cell starts")) == ("crashed", 1)


@pytest.mark.parametrize("lacking", ["memory", "jobs: 1", "cache_limit: 100GB"])
def test_it_ends_before_another_run_that_needs_its_room(run_spec, lives, monkeypatch, lacking):
    if lacking == "memory":
        monkeypatch.setattr(local, "free_memory", lambda: 3 * 2**30)
    assert run_spec(WRONG_SCALE + (lacking if ":" in lacking else "")).cells[1].status == "differs"
    assert lives == [f"{name} {event}" for name in ("reference", "cell", "reference") for event in ("starts", "ends")]


def test_environments_with_one_release_share_what_vllm_knows_of_its_models(run_spec, cache):
    def homes_that_know_llama(*entries):
        run_spec(f"checks: [base]\nstress: none\nmatrix: [{', '.join(entries)}]", REFERENCE)
        return len(list(cache.root.glob("homes/*/.cache/vllm/modelinfos/llama.json")))

    first = "{engine: vllm, packages: {vllm: 1.0.0}%s}"
    assert homes_that_know_llama(first % "") == 0
    for home in cache.root.glob("homes/*"):
        (home / ".cache/vllm/modelinfos").mkdir(parents=True)
    (entry,) = [path for path in cache.root.glob("environments/*.json") if '"vllm"' in path.read_text()]
    (cache.root / "homes" / entry.stem / ".cache/vllm/modelinfos/llama.json").write_text("{}")
    assert homes_that_know_llama(first % ", env: {AGAIN: 1}") == 1
    assert homes_that_know_llama("{engine: vllm, packages: {vllm: 1.1.0}}") == 1
    assert homes_that_know_llama("{engine: vllm, packages: {vllm: 1.0.0, other: '1.0'}}") == 2
