"""What `fix` did, and what it left."""

from typing import Any

from lora_parity.core.text import counted, printable, some
from lora_parity.reports.sentences import alike_runs, runs_claim
from lora_parity.reports.tables import grid, name_of
from lora_parity.results.model import Matrix

MOST_NAMED = 6
CHANGES = {
    "keys": "{count} keys are renamed, such as {actual} to {expected}",
    "pissa": "PiSSA's change to the model is now part of the adapter, which doubles its rank",
    "olora": "OLoRA's change to the model is now part of the adapter, which doubles its rank",
    "experts": "the experts' matrices are laid out as the checkpoint's weights are: {layout}",
    "partners": "{modules} get matrices of zeros, since engines join them with modules that have an update",
    "rslora": "rsLoRA's scale is folded into lora_B",
    "alpha_pattern": "alpha_pattern is folded into lora_B",
    "rank_pattern": "every module is padded with zeros to rank {rank}, and rank_pattern's scale is folded into lora_B",
    "targets": "target_modules is spelled out as {modules}",
    "config_keys": "{keys} are dropped from the config, where they change nothing and an old peft refuses them",
    "merge": "the adapter is merged into the model, in float32",
}
LAYOUTS = {"each": "one module for each expert", "fused": "all of a layer's experts in one tensor"}


def left_by(proof: Matrix, *, servers: int) -> list[str]:
    """Why it is no proof, in sentences. Empty if it is one."""
    left = []
    for runs in alike_runs(proof.cells, lambda cell: cell.cause.text if cell.cause else cell.reason):
        cell = runs[0][0]
        known = cell.cause and cell.cause.kind != "unknown" and cell.cause.text
        left.append(f"{runs_claim(runs)}: {(known or cell.reason).rstrip('.')}.")
    if servers:
        left.append(
            f"{counted(servers, 'running server')} can't be given the new files. Load them there, and use `run`."
        )
    return left


def _change(change: dict[str, Any]) -> str:
    values = {name: some(value, MOST_NAMED) if isinstance(value, list) else value for name, value in change.items()}
    text = CHANGES[change["kind"]].format_map(values | {"layout": LAYOUTS.get(change.get("layout", ""))})
    return f"- {text}{'; lm_head gets weights of its own' * change.get('untied', False)}."


def fix_text(found: dict[str, Any]) -> str:
    if found["folder"] is None:
        return "\n".join(map(printable, [*found["left"], "Nothing was written."]))
    changes = list(map(_change, found["changes"])) or ["- It needs no change, so this is a copy."]
    rows = [
        [name_of(cell["label"], cell["reference"]), "original" if cell["reference"] else "new", cell["status"]]
        for cell in found["cells"]
    ]
    ending = ["Proved: with the new files, every run agrees with the reference on the original."]
    if not found["proved"]:
        ending = ["Not proved, so don't rely on the new files. What is left:", *(f"- {line}" for line in found["left"])]
    for engine, options in found["options"].items():
        given = ", ".join(f"{name}={value}" for name, value in options.items())
        ending.append(f"Start {engine} with the option {given}, or it silently runs these files wrongly.")
    if found["keys_mended_in_reference"]:
        ending.append("peft applies nothing under a wrong key, so the reference had the original with its keys mended.")
    if found["miniature"]:
        ending.append("The runs had a miniature of the model, and the same repair of its adapter: no real weights.")
    head = [f"Wrote {found['folder']}, from adapter {found['adapter']}:", *changes]
    parts = "\n".join(map(printable, head)), grid(["run", "files", "status"], rows), "\n".join(map(printable, ending))
    return "\n\n".join(parts)
