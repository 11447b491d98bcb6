"""Finds the model, tokenizer or adapter that a spec names, and checks that its folder has the right files."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.errors import InputError, nearest
from lora_parity.spec.document import read_text
from lora_parity.spec.layouts import layout_of_files
from lora_parity_harness.model_files import json_in

ADAPTER_CONFIG = "adapter_config.json"
#: An adapter's weights are in the first of these files that is there. The last is MLX's, which only `fix` can use.
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")

TOKENIZER_CONFIG = "tokenizer_config.json"
#: A tokenizer holds its vocabulary in any one of these.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = (TOKENIZER_CONFIG, *VOCABULARY_FILES, "added_tokens.json", CHAT_TEMPLATE)

_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")


@dataclass(frozen=True)
class Location:
    """Where a model, tokenizer or adapter is: in a folder, or on the hub under an id with an optional `@revision`."""

    #: The path or hub id, as the user knows it.
    text: str
    #: The line of the spec, or the flag, that names it. Errors start with this.
    where: str
    #: It is None for a hub id.
    folder: Path | None = None
    #: What the user should know of how it was found.
    note: str | None = None
    #: Whether it was made from the miniature of the spec's adapter, and so needs no shrinking.
    already_shrunk: bool = False


def beside(spec: Path, text: str) -> Path:
    """Returns the absolute form of a path that is relative to the spec's folder."""
    return Path(os.path.abspath(spec.parent / os.path.expanduser(text)))


def not_found(path: Path, text: str, kind: str, *, in_spec: bool = True) -> str:
    """Returns the message for a missing file or folder, which suggests a similar name if there is one."""
    message = f"there is no {kind} `{text}`"
    if in_spec:
        message += "; paths are relative to the spec"
    if os.path.isdir(path.parent):
        similar = nearest(path.name, os.listdir(path.parent))
        if similar and similar != path.name:
            return f"{message}. Did you mean `{similar}`?"
    return f"{message}."


def locate(spec: Path, text: str, where: str, kind: str, *, in_spec: bool = True) -> Location:
    """Returns the folder or hub id that `text` names, or raises InputError. A folder wins over a hub id.

    `kind` is model, tokenizer or adapter. With `in_spec` false, no error speaks of a spec.
    """
    path = beside(spec, text)
    if os.path.isdir(path):
        return _locate_folder(path, text, where, kind)
    if os.path.exists(path):
        is_part_of_adapter = path.name in ADAPTER_WEIGHTS and (path.parent / ADAPTER_CONFIG).is_file()
        if kind == "adapter" and not is_part_of_adapter and (layout := layout_of_files(path)):
            raise InputError(f"{where}: `{text}` {layout.refusal}.")
        raise InputError(f"{where}: `{text}` is a file. Give the folder that holds the {kind}.")
    if not is_hub_id(text, kind):
        raise InputError(f"{where}: {not_found(path, text, 'folder', in_spec=in_spec)}")
    return Location(text, where)


def is_hub_id(text: str, kind: str) -> bool:
    """Returns whether a text has the form of the id of a model, a tokenizer or an adapter on the hub."""
    match = _HUB_ID.fullmatch(text)
    if not match:
        return False
    # An adapter on the hub always has an owner; a few old models don't.
    return kind != "adapter" or match["owner"] is not None


def _locate_folder(path: Path, text: str, where: str, kind: str) -> Location:
    folder = _adapter_inside(path, text, where) if kind == "adapter" else path
    note = None
    if folder != path:
        text = os.path.join(text, folder.relative_to(path))
        note = f"{where}: the adapter is taken from {text}."
    if problem := folder_problem(folder, kind):
        raise InputError(f"{where}: the {kind} folder `{text}` {problem}.")
    return Location(text, where, folder, note)


def _adapter_inside(folder: Path, text: str, where: str) -> Path:
    """Returns the subfolder that holds the adapter, or the folder itself if it holds one or no subfolder does.

    Trainers write a checkpoint-N folder at each save, and peft writes a folder for each named adapter.
    """
    if (folder / ADAPTER_CONFIG).exists():
        return folder
    configs = [*folder.glob(f"*/{ADAPTER_CONFIG}"), *folder.glob(f"checkpoint-*/*/{ADAPTER_CONFIG}")]
    if not configs:
        return folder
    subfolders = _in_last_checkpoint([config.parent.relative_to(folder) for config in configs])
    if len(subfolders) > 1:
        names = ", ".join(sorted(str(subfolder) for subfolder in subfolders))
        raise InputError(f"{where}: `{text}` holds several adapters: {names}. Name one of them.")
    return folder / subfolders[0]


def _in_last_checkpoint(subfolders: list[Path]) -> list[Path]:
    """Returns those that are in the checkpoint with the highest step, or all of them if any is in no checkpoint."""
    by_step: dict[int, list[Path]] = {}
    for subfolder in subfolders:
        checkpoint = re.fullmatch(r"checkpoint-(\d+)", subfolder.parts[0])
        if not checkpoint:
            return subfolders
        by_step.setdefault(int(checkpoint[1]), []).append(subfolder)
    return by_step[max(by_step)]


def folder_problem(folder: Path, kind: str) -> str | None:
    """Returns why a folder is no model, tokenizer or adapter, in words that follow "the folder"; or else None."""
    if kind == "tokenizer":
        if any(folder.glob("tokenizer*")) or any(folder.glob("vocab*")):
            return None
        return "has no tokenizer files"
    if kind == "adapter" and not _has_adapters_files(folder) and (layout := layout_of_files(folder)):
        return layout.refusal
    config_name = ADAPTER_CONFIG if kind == "adapter" else "config.json"
    if not (folder / config_name).is_file():
        return f"has no {config_name}"
    try:
        config = json.loads(read_text(folder / config_name))
    except (ValueError, RecursionError) as error:
        return f"has a file {config_name} that is not valid JSON: {error}"
    if not isinstance(config, dict):
        return f"has a file {config_name} that is not a JSON object"
    if kind != "adapter":
        return None
    task = config.get("task_type")
    if task not in (None, "CAUSAL_LM"):
        return f"is for the task {task}, but this tool runs only a language model's own head, so it can't judge it"
    if not _has_adapters_files(folder):
        return f"has neither {ADAPTER_WEIGHTS[0]} nor {ADAPTER_WEIGHTS[1]}"
    return None


def _has_adapters_files(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and any((folder / name).is_file() for name in ADAPTER_WEIGHTS)


def chat_template(folder: Path) -> Any:
    """Returns a tokenizer's chat template: text without the space around it, a list of named templates, or None."""
    template: Any = None
    if (folder / CHAT_TEMPLATE).is_file():
        template = (folder / CHAT_TEMPLATE).read_text("utf-8", "replace")
    if not template:
        template = json_in(str(folder), TOKENIZER_CONFIG).get("chat_template")
    return template.strip() if isinstance(template, str) else template
