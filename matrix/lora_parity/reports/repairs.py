"""Says what `fix` changed in an adapter, and what it left unproved."""

from collections.abc import Mapping
from typing import Any

from lora_parity.core.text import counted, some
from lora_parity.reports import verdict
from lora_parity.reports.commands import shell_text
from lora_parity.reports.statement import printable_lines
from lora_parity.reports.subjects import SUBJECT_CHANGES, repair_notes
from lora_parity.reports.tables import grid, name_of
from lora_parity.results.model import Matrix

#: A change names so many keys or modules, and counts the rest.
MOST_NAMES = 6
#: The words for each kind of change, which are filled in from the change's other keys.
CHANGES = {
    "dequantised": "the model has the weights that the trainer had in {actual}, dequantised to {expected}",
    "mlx": "MLX's matrices are transposed and get peft's keys, and its scale becomes lora_alpha / r",
    "unembed": "the LoRA under `unembed_tokens` is now lm_head's",
    "safetensors": "the pickled weights are saved as safetensors",
    "keys": "{count} keys are renamed, such as {actual} to {expected}",
    "pissa": "PiSSA's change to the model is now part of the adapter, which doubles its rank",
    "olora": "OLoRA's change to the model is now part of the adapter, which doubles its rank",
    "experts": "the experts' matrices are laid out as the checkpoint's weights are: {layout}",
    "partners": "{modules} get matrices of zeros, since engines join them with modules that have an update",
    "zeros": "{modules} get matrices of zeros in the layers that had none, since the new config covers those",
    "rslora": "rsLoRA's scale is folded into lora_B",
    "alpha_pattern": "alpha_pattern is folded into lora_B",
    "rank_pattern": "every module is padded with zeros to rank {rank}, and rank_pattern's scale is folded into lora_B",
    "targets": "target_modules is spelled out as {modules}",
    "config_keys": "{keys} are dropped from the config, where they change nothing and an old peft refuses them",
    "gguf_adapter": "adapter.gguf is the adapter, converted",
    "gguf_model": "model.gguf is the model, converted to {actual}",
    "export_template": "the server gets the trainer's chat template",
    "export_stop_token": "the server is told the trainer's stop tokens",
    "context_cut": "the context has room for the longest case",
    "export_defaults": "the server's defaults for generating are the trainer's",
    **SUBJECT_CHANGES,
}
#: These kinds of change take an adapter out of another trainer's layout.
CONVERSIONS = ("mlx", "unembed")
LAYOUTS = {"each": "one module for each expert", "fused": "all of a layer's experts in one tensor"}


def left_by(proof: Matrix, *, servers: int) -> list[str]:
    """Returns sentences on why the matrix doesn't prove the repair. There are none if it does.

    `servers` counts the running servers in the spec, which the matrix could not include.
    """
    left = verdict.in_one_sentence(proof.cells)
    if servers:
        running = counted(servers, "running server")
        left.append(f"{running} can't be given the new files. Load them there, and use `run`.")
    return left


def fix_text(repair: Mapping[str, Any]) -> str:
    """Returns what `fix` prints: the changes, the runs that tested them, and whether they are proved."""
    if repair["folder"] is None:
        return printable_lines([*repair["left"], "Nothing was written."])
    opening = [f"Wrote {repair['folder']}, from adapter {repair['adapter']}:"]
    opening += map(_change_line, repair["changes"])
    is_gguf = any("gguf" in cell["loaded"] for cell in repair["cells"][1:2])
    if not repair["changes"]:
        opening.append("- Your own files need no change." if is_gguf else "- It needs no change, so this is a copy.")
    kinds = [change["kind"] for change in repair["changes"]]
    if "dequantised" in kinds and "merge" not in kinds and not is_gguf:
        opening.append("The model is in its subfolder `model`, and the adapter to serve on it in `adapter`.")
    rows = []
    for cell in repair["cells"]:
        files = "original" if cell["reference"] else "new"
        rows.append([name_of(cell["label"], cell["reference"]), files, cell["status"]])
    table = grid(["run", "files", "status"], rows)
    return "\n\n".join([printable_lines(opening), table, printable_lines(_conclusion(repair))])


def _change_line(change: Mapping[str, Any]) -> str:
    values = {}
    for name, value in change.items():
        values[name] = some(value, MOST_NAMES) if isinstance(value, list) else value
    values["layout"] = LAYOUTS.get(change.get("layout", ""))
    text = CHANGES[change["kind"]].format_map(values)
    if change.get("untied"):
        text += "; lm_head gets weights of its own"
    if change.get("untried"):
        text += "; no case is a chat, so that is not proved"
    return f"- {text}."


def _conclusion(repair: Mapping[str, Any]) -> list[str]:
    """Returns whether the repair is proved, and what a user of the new files must know."""
    if repair["proved"]:
        lines = ["Proved: with the new files, every run agrees with the reference on the original."]
    else:
        lines = ["Not proved, so don't rely on the new files. What is left:"]
        lines += [f"- {sentence}" for sentence in repair["left"]]
    commands = [
        shell_text(cell["command"]) for cell in repair["cells"] if cell.get("command") and not cell["reference"]
    ]
    if commands:
        lines.append("It was proved with:" if repair["proved"] else "It was tried with:")
        lines += [f"  {command}" for command in dict.fromkeys(commands)]
    for engine, options in repair["options"].items():
        assignments = ", ".join(f"{name}={value}" for name, value in options.items())
        lines.append(f"Start {engine} with the option {assignments}, or it silently runs these files wrongly.")
    if any(change["kind"] in CONVERSIONS for change in repair["changes"]):
        lines.append(
            "peft can't load the original, so the reference had it converted and otherwise unchanged. "
            "The conversion follows its trainer's formula, and that trainer was not run."
        )
    elif repair["keys_mended_in_reference"]:
        lines.append("peft applies nothing under a wrong key, so the reference had the original with its keys mended.")
    return lines + repair_notes(repair)
