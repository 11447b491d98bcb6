"""Runs a miniature of each family of models in the newest releases of vLLM and SGLang, and publishes the table.

What has been measured is in the cache, so a run that was stopped goes on where it was.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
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
from lora_parity.results.folder import Results
from lora_parity_harness.model_files import EXPERT_COUNTS, model_config

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = {"torch": "2.13.0", "transformers": "5.19.0", "peft": "0.22.0"}
RELEASES = ["vllm==0.34.0", "vllm==0.35.0", "vllm==0.36.0", "sglang==0.5.22", "sglang==0.5.23", "sglang==1.0.1"]
IMAGE_RELEASES = ["vllm==0.32.0", "vllm==0.36.0", "sglang==1.0.1"]
#: These have only the rows with images.
ONLY_WITH_IMAGES = ("qwen2.5-vl", "llava")
#: Families are measured side by side, and a miniature gains nothing from more.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
#: The rows on text judge the kernels that vLLM has for a GPU, since some faults are only there.
GPU_KERNELS = {"vllm": {"settings": {"kernels": "triton"}}}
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
WITH_IMAGES = """\
## With images

These rows are judged on [the built-in images](../../docs/images.md) and one text. The adapter is on the
`language` model, the vision `tower` or the `projector`, as peft saves it today. vLLM has
`--enable-tower-connector-lora` for the last two.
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
    adapters = {kind: {"synthetic": kind} for kind in kinds} | own
    cases = str(SPECS / "ticket-router/four-cases.jsonl")
    return _write(family / "matrix.yaml", adapters, releases, GPU_KERNELS, cases=cases)


def write_image_spec(family, releases):
    adapters = {adapter.name: f"./image-adapters/{adapter.name}" for adapter in sorted(family.glob("image-adapters/*"))}
    cases = {"path": str(SPECS / "ticket-router/four-cases.jsonl"), "images": "drawn"}
    return _write(family / "images.yaml", adapters, releases, {}, cases=cases, max_cases=1)


def _write(file, adapters, releases, keys_by_engine, **keys):
    pins = defaultdict(list)
    for engine, version in (release.split("==") for release in releases):
        pins[engine].append(version)
    spec = {
        "model": f"./{file.parent.name}",
        "miniature": True,
        "adapters": adapters,
        **keys,
        "generation": {"max_new_tokens": 4},
        "checks": ["tokens", "base", "adapter"],
        "stress": "none",
        "reference": {"engine": "hf", "packages": REFERENCE, "env": ONE_THREAD},
        "matrix": [
            {"engine": engine, "packages": {engine: versions}, "env": ONE_THREAD, **keys_by_engine.get(engine, {})}
            for engine, versions in pins.items()
        ],
    }
    file.write_text(json.dumps(spec, indent=1))
    return file


def results_of(spec):
    return spec.with_name(f"{spec.stem}-results")


def measure(spec):
    options = [f"--out={results_of(spec).name}", "--device=cpu", "--runtime=venv", "--jobs=1"]
    command = [sys.executable, "-m", "lora_parity", "run", spec.name, *options]
    log_file = spec.with_suffix(".log")
    with log_file.open("w") as log:
        failed = subprocess.run(command, cwd=spec.parent, stdout=log, stderr=log, check=False).returncode
    print(f"{spec.parent.name}: {'failed' if failed else 'done'}; see {log_file}", file=sys.stderr)
    return failed


def has_images(matrix):
    return "image" in matrix.subject["checks"]


def overview(written, out):
    on_text = {folder: matrix for folder, matrix in written.items() if not has_images(matrix)}
    on_images = {folder: matrix for folder, matrix in written.items() if has_images(matrix)}
    parts = [
        INTRODUCTION.format(**REFERENCE).rstrip(),
        *table(on_text, out),
        WITH_IMAGES.rstrip(),
        *table(on_images, out),
    ]
    return "\n\n".join(parts) + "\n"


def table(written, out):
    """The paragraphs of one table: its rows, its marks, its notes and its regressions."""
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
        tabulate(rows, "keys", "github", missingval=STATUS_MARKS["not_run"]),
        " · ".join(f"{mark} {words}" for mark, words in LEGEND.items() if mark in used),
        "\n".join(f"{at}. {status}: {escape(said)}" for (status, said), at in findings.items()),
    ]
    if regressions:
        parts.append("Regressions, each between two neighbouring releases:\n\n" + "\n".join(regressions))
    return parts


def publish(folders, out):
    written = api.report(folders, out, keep="locks", formats=["markdown"])
    (out / "README.md").write_text(overview(written, out), "utf-8")


def published_on_text(out, scratch):
    """A copy of each published result without images. Each stands alone, so that those with images don't come along."""
    copies = []
    for number, results in enumerate(Results.read(out).with_those_apart()):
        if not has_images(results.matrix):
            copies.append(
                shutil.copytree(results.folder, scratch / str(number), ignore=shutil.ignore_patterns("apart"))
            )
    return copies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", action="append", default=[], help="measure only this one, and publish nothing")
    parser.add_argument("--release", action="append", help="such as vllm==0.29.0, in place of the newest ones")
    parser.add_argument("--images", action="store_true", help="measure only the rows with images, and keep the others")
    parser.add_argument("--scratch", type=Path, default=ROOT / "results/scratch/architectures")
    parser.add_argument("--out", type=Path, default=ROOT / "results/architectures")
    given = parser.parse_args()
    families = write_families(given.scratch.resolve(), given.family)
    specs = []
    for family in families:
        if family.name not in ONLY_WITH_IMAGES and not given.images:
            specs.append(write_spec(family, given.release or RELEASES))
    for family in families:
        if (family / "image-adapters").is_dir():
            specs.append(write_image_spec(family, given.release or IMAGE_RELEASES))
    with ThreadPoolExecutor(2) as pool:
        if any(list(pool.map(measure, specs))):
            sys.exit(1)
    if not (given.family or given.release):
        with tempfile.TemporaryDirectory() as scratch:
            kept = published_on_text(given.out, Path(scratch)) if given.images else []
            publish([*kept, *map(results_of, specs)], given.out)


if __name__ == "__main__":
    main()
