"""Writes the specs of one seed, and has the command line run them."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import awkward
import inputs
from catalogue import CURRENT, Trial
from lora_parity.core.cache import Cache
from models import MODELS

NEW_TOKENS = 6
#: The spread of B in the random adapter that stands for a trained one.
STRONG = 0.08
SIDE_BY_SIDE = 2
THREADS = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // SIDE_BY_SIDE))}


@dataclass(frozen=True)
class Result:
    trial: Trial
    cell: dict
    reference: dict
    folder: Path

    def records(self, cell):
        paths = {name: self.folder / cell["evidence"][name] for name in ("adapter_scores", "greedy")}
        return {name: json.loads(path.read_text())["items"] for name, path in paths.items()}


def injector(folder):
    """A pin of the package that injects the faults. The same source makes the same commit, so records are reused."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(Path(__file__).with_name("injected"), folder, ignore=shutil.ignore_patterns("__pycache__"))
    who = {"NAME": "lora-parity", "EMAIL": "", "DATE": "2020-01-01T00:00:00Z"}
    env = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in who.items()}
    env |= {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Faults"], ["rev-parse", "HEAD"]):
        output = subprocess.check_output(["git", *command], cwd=folder, env=env, text=True)
    return f"git+{folder.as_uri()}@{output.strip()}"


def _entry(pin, dtype, inject="", **given):
    entry = {"engine": "hf", "dtype": dtype, "packages": CURRENT, "env": THREADS, **given}
    if entry["engine"] == "hf" or inject:
        entry["packages"] = entry["packages"] | {"injected-faults": pin}
        entry["env"] = THREADS | ({"EMULATE_HALF": "1"} if entry["engine"] == "hf" else {})
        entry["env"] |= {"INJECT": inject} if inject else {}
    return entry


def _cells(spec, out):
    command = [sys.executable, "-m", "lora_parity", "run", spec, "--out", out, "--json"]
    with spec.with_suffix(".log").open("w") as log:
        cells = json.loads(subprocess.check_output([*command, "--device=cpu", "--runtime=venv"], stderr=log))["cells"]
    if missed := [f"{cell['label']}: {cell['reason']}" for cell in cells if cell["status"] == "not_run"]:
        sys.exit("\n".join(["These were not measured, so no count would be right. Run it again.", *missed]))
    return [_without_vllms_own_fault(cell) for cell in cells]


def _without_vllms_own_fault(cell):
    """vLLM's CPU code really fails one way of `batch`. That is neither an injected fault caught nor a false alarm."""
    if (cell["cause"] or {}).get("code") != "neighbours_adapter_on_cpu":
        return cell
    others = [finding for check, finding in cell["checks"].items() if check != "batch"]
    for status in ("differs", "inconclusive"):
        for finding in others:
            if finding["status"] == status:
                return cell | {"status": status, "reason": finding["reason"], "cause": finding.get("cause")}
    return cell | {"status": "agree", "cause": None}


def measure_awkward(folder):
    """For each cell of those adapters: its name, what is true of it, and what was found."""
    shutil.rmtree(folder, ignore_errors=True)
    awkward.with_peft(awkward.MAKER, folder, env={"UV_CACHE_DIR": str(Cache.default().root / "uv"), **os.environ})
    for model, truths in awkward.TRUTH.items():
        found = awkward.outcomes(_cells(awkward.spec_of(folder, model), folder / f"{model}-results"))
        for adapter, truth in truths.items():
            names = (f"{adapter} on {model} in {engine}" for engine in ("hf", *awkward.ENGINES))
            yield from zip(names, truth, found[adapter], strict=False)


def _run(folder, pin, model, cases, trials, more):
    adapters = {"weak": "./weak", "trained": str(model.trained or "./strong")}
    names = [
        name
        for name in adapters
        if any(name in trial.adapters for trial in trials) and (name == "trained" or cases != "beams")
    ]
    spec = {
        "model": model.source if isinstance(model.source, str) else "./model",
        "adapters": {name: adapters[name] for name in names},
        "cases": f"{cases}.jsonl",
        "generation": {"max_new_tokens": NEW_TOKENS} | ({"num_beams": 4} if cases == "beams" else {}),
        "stress": "none",
        "reference": _entry(pin, "float32"),
        "matrix": [_entry(pin, trial.dtype, trial.inject, **trial.entry) for trial in trials],
    }
    (folder / f"{cases}.yaml").write_text(json.dumps(spec | more, indent=1))
    cells = _cells(folder / f"{cases}.yaml", folder / cases)
    references, *runs = (cells[at : at + len(names)] for at in range(0, len(cells), len(names)))
    return [
        Result(trial, cell, reference, folder / cases)
        for trial, run in zip(trials, runs, strict=True)
        for cell, reference in zip(run, references, strict=True)
        if cell["adapter"] in trial.adapters
    ]


def measure(name, trials, seed, out, **more):
    """`more` are further keys of the specs."""
    model, folder = MODELS[name], out / f"{name}-seed-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    files = model.folder(folder)
    inputs.write_cases(folder, seed, model.chats)
    inputs.write_random_adapter(files, folder / "weak", seed)
    if not model.trained:
        inputs.write_random_adapter(files, folder / "strong", seed + 1, STRONG)
    inputs.write_penalised_model(files, folder / "penalised")
    pin = injector(out / "injected")
    specs = {cases: [t for t in trials if t.cases == cases] for cases in dict.fromkeys(t.cases for t in trials)}
    print(f"Running {len(trials)} runs. Progress is in {folder}/*.log", file=sys.stderr)
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        return [
            result
            for results in pool.map(lambda spec: _run(folder, pin, model, *spec, more), specs.items())
            for result in results
        ]
