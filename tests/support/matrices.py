"""Small result folders, for the tests of merging and of reports."""

import dataclasses
import json
import shlex

from lora_parity.analysis.boundaries import with_boundaries
from lora_parity.core.cache import digest
from lora_parity.results.cells import Cell, Output, Profile
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.folder import write_folder
from lora_parity.results.model import Matrix

CHECKS = ["tokens", "base", "adapter"]
TOLERANCE = {"mean_abs": 0.0005, "max_abs": 0.005, "source": "measured"}
MODEL = {"name": "org/model", "revision": "c0ffee" * 6 + "c0ff", "digest": "m"}
#: Markup, a formula, and a terminal's escape.
HOSTILE = '=1+1 <script>alert(1)</script> | "a" </pre>]]> \x1b[31m [x](y)'


def cell(version, off=0.0, adapter="a", *, status=None, day=1, cpu="Xeon", reference=False, **changes):
    """vLLM with an adapter whose logprobs are `off`; or with a `status` that it has without any check."""
    figures = {"mean_abs": off, "max_abs": 4 * off, "tokens": 40, "tolerance": TOLERANCE}
    reason = f"logprobs with the adapter differ by {off}" if off else ""
    cause = Diagnosis("adapter_scaled", "it scales the adapter", "merge it") if off else None
    checks = {"tokens": Finding("agree"), "base": Finding("agree")}
    checks["adapter"] = Finding("differs" if off else "agree", reason, figures, cause)
    engine, package = ("hf", "transformers") if reference else ("vllm", "vllm")
    values = {
        "id": f"{engine}-{version}-{adapter if adapter.isalnum() else 'x'}-0000abcd",
        "label": f"{package} {version}",
        "engine": engine,
        "adapter": adapter,
        "reference": reference,
        "axes": {f"packages.{package}": version},
        "lock": f"lock-{version}",
        "hardware": {"cpu": cpu},
        "shims": [] if reference else ["a_shim"],
        "date": None if status == "skipped" else f"2026-01-{day:02}T00:00:00+00:00",
        "packages": {package: version, "torch": "2.0" if reference else "2.1"},
        "settings": {"dtype": "float32", "device": "cpu", "runtime": "venv", "python": "3.11"}
        | {"generation": {}, "options": {}, "env": {}},
        "status": status or ("differs" if off else "agree"),
        "failed_checks": ["adapter"] if off else [],
        "not_measured": CHECKS if status else [],
        "reason": reason or status or "every check agrees",
        "checks": dict.fromkeys(CHECKS, Finding("not_run")) if status else checks,
        "cause": cause,
        "evidence": {"lock": f"evidence/locks/{version}.txt", "log": f"evidence/logs/{version}.log"},
        "follows": {package: f"{version[:-1]}{int(version[-1]) - 1}"} if version[-1] != "0" else {},
        "profile": Profile("adapter", 1, [off, off], [off, 4 * off]),
        "outputs": [Output("greedy", "one", "billing", "bill" if off else "billing")],
    }
    return Cell(**values | changes)


def matrix(*cells, model=MODEL, **changes):
    adapters = dict.fromkeys(found.adapter for found in cells)
    cells = [*(cell("5.0", adapter=name, reference=True) for name in adapters), *cells]
    subject = {
        "model": model,
        "tokenizer": {"name": model["name"], "digest": model["digest"]},
        "cases": {"count": 2, "digest": "c"},
        "task": None,
        "settings": {"generation": {}, "digest": "s"},
        "adapters": {name: f"digest of {name}" for name in adapters},
        "checks": CHECKS,
    }
    reference = {"label": cells[0].label, "engine": "hf", "axes": cells[0].axes}
    plain = Matrix("0.1.0", subject, reference, {}, cells, [], [], {"executed": 1, "cached": 0})
    return dataclasses.replace(with_boundaries(plain, [], lambda found: found.packages), **changes)


def written(folder, found, log="the last line"):
    files = {"cases.json": json.dumps([{"id": "one", "prompt": "first"}, {"id": "two", "prompt": "second"}])}
    for own in found.measurements:
        paths = {name: path.removeprefix("evidence/") for name, path in own.evidence.items()}
        files[paths["lock"]] = "".join(f"{name}=={version}\n" for name, version in own.packages.items())
        files[paths["log"]] = log
    write_folder(folder, found, files)
    return folder


RANK = {"flag": "--max-lora-rank", "value": "32", "kind": "rank_limit"}


def served(version, *flags, off=0.0, **changes):
    """vLLM's server under the user's own command, which has these further words."""
    command = ["vllm", "serve", "org/model", "--lora-modules", "a=/home/ann/adapter", *flags]
    line = f"cd /home/ann && {shlex.join(command)}"
    values = {
        "id": f"vllm-server-{version}-a-{digest(line)[:8]}",
        "label": f"vllm-server {version}",
        "engine": "vllm-server",
        "axes": {"packages.vllm": version, "serve": line},
        "command": command,
    }
    return cell(version, off, **values | changes)


def hostile():
    """With the same text wherever a user's or a model's can stand."""
    named = {"label": HOSTILE, "reason": HOSTILE, "outputs": [Output("greedy", HOSTILE, HOSTILE, f"{HOSTILE}!")]}
    cells = cell("0.1", adapter=HOSTILE), cell("0.2", 0.5, HOSTILE, **named)
    return matrix(*cells, model=MODEL | {"name": HOSTILE})
