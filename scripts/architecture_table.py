"""Runs a miniature of each family of models in the newest releases of vLLM and SGLang, and publishes the table.

What has been measured is in the cache, so a run that was stopped goes on where it was.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uv
from tabulate import tabulate

from lora_parity import api
from lora_parity.core.cache import Cache
from lora_parity.core.resources import SPECS
from lora_parity.reports.markdown import escape
from lora_parity.reports.tables import LEGEND, STATUS_MARKS
from lora_parity_harness.model_files import EXPERT_COUNTS, model_config

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = {"torch": "2.13.0", "transformers": "5.19.0", "peft": "0.22.0"}
RELEASES = ["vllm==0.34.0", "vllm==0.35.0", "vllm==0.36.0", "sglang==0.5.23", "sglang==1.0.1"]
#: Families are measured side by side, and a miniature gains nothing from more.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
#: It holds each layer's experts in one tensor, so no adapter can be on one of them alone.
ONLY_FUSED = ("gpt_oss",)
#: SGLang doesn't start if it is to make room for an adapter on its lm_head, so the other adapters would go unmeasured.
NO_HEAD = ("gemma3",)
#: What a release's source shows of a regression in it, by the family, the package and the release.
WHY_IT_BROKE = {
    ("phi3", "vllm", "0.35.0"): "That release moved Phi-3 from vLLM's own code to its Transformers back end.",
}
INTRODUCTION = """\
# Which engine applies an adapter to which architecture?

Each row is a [miniature](../../docs/miniatures.md) of a family, with one kind of adapter, against transformers
{transformers} and peft {peft}. All ran on the CPU: vLLM with its GPU LoRA kernels in Triton's interpreter, and SGLang
too where the model has experts. `./nox -s tables` makes it anew. Each family's link leads to its figures.
"""


def write_families(folder, names):
    """Only once, since all that is made of them is keyed by their bytes."""
    if not folder.exists() or names:
        pins = [f"--with={name}=={version}" for name, version in REFERENCE.items()]
        command = [uv.find_uv_bin(), "run", "-q", "--no-project", *pins, ROOT / "scripts/family_configs.py", folder]
        subprocess.run(
            [*command, *names], check=True, env={"UV_CACHE_DIR": str(Cache.default().root / "uv"), **os.environ}
        )
    return [folder / name for name in names] or sorted(folder.iterdir())


def write_spec(family, releases):
    config, kinds = model_config(str(family / family.name)), ["plain"]
    if any(map(config.get, EXPERT_COUNTS)):
        kinds += ["fused_experts"] if config["model_type"] in ONLY_FUSED else ["experts", "fused_experts"]
    elif family.name not in NO_HEAD:
        kinds += ["lm_head"]
    own = {adapter.name: f"./adapters/{adapter.name}" for adapter in sorted(family.glob("adapters/*"))}
    pins = defaultdict(list)
    for engine, version in (release.split("==") for release in releases):
        pins[engine].append(version)
    spec = {
        "model": f"./{family.name}",
        "miniature": True,
        "adapters": {kind: {"synthetic": kind} for kind in kinds} | own,
        "cases": str(SPECS / "ticket-router/four-cases.jsonl"),
        "generation": {"max_new_tokens": 4},
        "checks": ["tokens", "base", "adapter"],
        "stress": "none",
        "reference": {"engine": "hf", "packages": REFERENCE, "env": ONE_THREAD},
        "matrix": [
            {"engine": engine, "packages": {engine: versions}, "env": ONE_THREAD} for engine, versions in pins.items()
        ],
    }
    (family / "matrix.yaml").write_text(json.dumps(spec, indent=1))


def measure(family):
    command = [
        sys.executable,
        "-m",
        "lora_parity",
        "run",
        "--out=results",
        "--device=cpu",
        "--runtime=venv",
        "--jobs=1",
    ]
    with (family / "log.txt").open("w") as log:
        failed = subprocess.run(command, cwd=family, stdout=log, stderr=log, check=False).returncode
    print(f"{family.name}: {'failed' if failed else 'done'}; see {family / 'log.txt'}", file=sys.stderr)
    return failed


def overview(written, out):
    rows, findings, regressions = [], {}, []
    for folder, matrix in written.items():
        family = Path(matrix.subject["model"]["name"]).name
        link = f"[{family}]({(folder / 'matrix.md').relative_to(out).as_posix()})"
        for boundary in matrix.boundaries:
            if boundary.change == "breaks" and boundary.exact:
                step = f"{boundary.package} {boundary.before} → {boundary.after}"
                why = WHY_IT_BROKE.get((family, boundary.package, boundary.after), "")
                regressions.append(
                    f"- {family}, `{boundary.adapter}`: {step} breaks `{boundary.check}`. {why}".rstrip()
                )
        for adapter in matrix.subject["adapters"]:
            row = {"family": link, "adapter": f"`{adapter}`"}
            for cell in (cell for cell in matrix.cells if cell.adapter == adapter):
                known = cell.cause and cell.cause.kind != "unknown"
                said = cell.cause.text if known else cell.reason
                row[cell.label] = STATUS_MARKS[cell.status]
                if cell.status != "agree":
                    row[cell.label] += f" {findings.setdefault((cell.status, said), len(findings) + 1)}"
            rows.append(row)
    used = {STATUS_MARKS[cell.status] for matrix in written.values() for cell in matrix.cells}
    parts = [
        INTRODUCTION.format(**REFERENCE).rstrip(),
        tabulate(rows, "keys", "github", missingval=STATUS_MARKS["not_run"]),
        " · ".join(f"{mark} {words}" for mark, words in LEGEND.items() if mark in used),
        "\n".join(f"{at}. {status}: {escape(said)}" for (status, said), at in findings.items()),
    ]
    if regressions:
        parts.append("Regressions, each between two neighbouring releases:\n\n" + "\n".join(regressions))
    return "\n\n".join(parts) + "\n"


def publish(families, out):
    written = api.report([family / "results" for family in families], out, keep="locks", formats=["markdown"])
    (out / "README.md").write_text(overview(written, out), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", action="append", default=[], help="measure only this one, and publish nothing")
    parser.add_argument("--release", action="append", help="such as vllm==0.29.0, in place of the newest ones")
    parser.add_argument("--scratch", type=Path, default=ROOT / "results/scratch/architectures")
    parser.add_argument("--out", type=Path, default=ROOT / "results/architectures")
    given = parser.parse_args()
    families = write_families(given.scratch.resolve(), given.family)
    for family in families:
        write_spec(family, given.release or RELEASES)
    with ThreadPoolExecutor(2) as pool:
        if any(list(pool.map(measure, families))):
            sys.exit(1)
    if not (given.family or given.release):
        publish(families, given.out)


if __name__ == "__main__":
    main()
