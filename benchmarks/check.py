"""Times `check` in an environment that exists, beside a bare script that scores the same tokens: check.py PYTHON

PYTHON must have a vLLM before 0.32.0. The bare script is the two that `repro` writes, with every case.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lora_parity import api
from lora_parity.core.cache import Cache
from lora_parity.core.resources import SPECS
from lora_parity.envs.runtimes.ledger import entries

MODEL = SPECS / "embedded/model"


def seconds(*command, **more):
    began = time.monotonic()
    subprocess.run(command, check=True, capture_output=True, **more)
    return time.monotonic() - began


def bare_script(folder, python):
    """Both sides have their bytecode, and vLLM its kernels, as they do for `check`."""
    cache, out, bare = Cache.default(), folder / "differs", folder / "bare"
    api.repro(out, out=bare)
    reference, cell = api.read_results(out).cells
    scored = json.loads((out / reference.evidence["adapter_scores"]).read_bytes())["items"]
    (bare / "cases.json").write_text(json.dumps([{"prompt": None, "ids": item["ids"]} for item in scored]))
    shutil.copy(
        max(cache.root.glob(f"kernels/vllm-{cell.packages['vllm']}-*"), key=os.path.getmtime),
        bare / "candidate-kernels.so",
    )
    built = next(entry for entry in reversed(entries(cache)) if entry.pins.items() >= reference.packages.items())
    total = 0
    for side, own in (
        ("reference", cache.root / "venvs" / next(iter(built.parts)) / "bin/python"),
        ("candidate", python),
    ):
        env = os.environ | {"MODEL": str(MODEL), "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        total += min(seconds(own, f"{side}.py", f"{side}.json", cwd=bare, env=env) for _ in range(2))
    return total


def main(python):
    # With it, the bare script would compile every module at each start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def check(name, *flags, **config):
            """Each has another adapter and other cases, so that nothing is cached."""
            adapter = shutil.copytree(SPECS / "embedded/adapter", folder / f"{name}-adapter", dirs_exist_ok=True)
            file, cases = adapter / "adapter_config.json", folder / f"{name}.jsonl"
            file.write_text(json.dumps(json.loads(file.read_text()) | {"peft_version": "0.22.0"} | config))
            cases.write_text(
                "".join(json.dumps({"prompt": f"{n}: {folder.name} {name} is late."}) + "\n" for n in range(6))
            )
            measuring = ["--python", python, "--cases", cases, "--out", folder / name, "--runtime=venv", "--device=cpu"]
            given = [adapter, "--model", MODEL, *(flags or measuring)]
            return seconds(sys.executable, "-m", "lora_parity", "check", *given)

        check("warm")
        print(f"check --quick: {statistics.median(check('quick', '--quick') for _ in range(5)):.2f} s, the median of 5")
        found = {"agrees": check("agrees"), "differs": check("differs", alpha_pattern={"v_proj": 64})}
        bare = bare_script(folder, python)
    for name, own in found.items():
        print(f"check, where it {name}: {own:.0f} s, which is {own / bare:.2f} times the bare script's {bare:.0f} s")


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
