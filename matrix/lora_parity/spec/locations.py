"""Where a spec says that a model, tokenizer or adapter is."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.errors import InputError, nearest
from lora_parity.spec.document import read_text
from lora_parity_harness.model_files import json_in

ADAPTER_CONFIG = "adapter_config.json"
#: The settings, three ways to hold the vocabulary, and what else can come with them.
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "added_tokens.json",
    "chat_template.jinja",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Location:
    """A folder, or a hub id with an optional `@revision`."""

    text: str
    where: str
    folder: Path | None = None
    #: What the user should know of how it was found.
    note: str | None = None
    #: Whether it was made from the miniature of the spec's adapter, and so needs no shrinking.
    small: bool = False


def beside(spec: Path, text: str) -> Path:
    return Path(os.path.abspath(spec.parent / os.path.expanduser(text)))


def not_found(path: Path, text: str, kind: str, *, in_spec: bool = True) -> str:
    match = nearest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else None
    hint = f" Did you mean `{match}`?" if match and match != path.name else ""
    relative = "; paths are relative to the spec" if in_spec else ""
    return f"there is no {kind} `{text}`{relative}.{hint}"


def locate(spec: Path, text: str, where: str, kind: str, *, in_spec: bool = True) -> Location:
    """`kind` is model, tokenizer or adapter. With `in_spec` false, no error speaks of a spec."""
    path = beside(spec, text)
    if os.path.isdir(path):
        folder = _adapter_inside(path, text, where) if kind == "adapter" else path
        inside = os.path.join(text, folder.relative_to(path)) if folder != path else text
        if problem := folder_problem(folder, kind):
            raise InputError(f"{where}: the {kind} folder `{inside}` {problem}.")
        return Location(
            inside, where, folder, f"{where}: the adapter is taken from {inside}." if folder != path else None
        )
    if os.path.exists(path):
        raise InputError(f"{where}: `{text}` is a file. Give the folder that holds the {kind}.")
    # An adapter on the hub always has an owner; a few old models don't.
    hub_id = r"(\w[\w.-]*/)" + ("" if kind == "adapter" else "?") + r"\w[\w.-]*(@[\w./-]+)?"
    if not re.fullmatch(hub_id, text):
        raise InputError(f"{where}: {not_found(path, text, 'folder', in_spec=in_spec)}")
    return Location(text, where)


def _adapter_inside(folder: Path, text: str, where: str) -> Path:
    """Trainers write checkpoint-N folders, and peft one for each named adapter. The last checkpoint counts."""
    if (folder / ADAPTER_CONFIG).exists():
        return folder
    found = [config.parent for depth in ("*", "checkpoint-*/*") for config in folder.glob(f"{depth}/{ADAPTER_CONFIG}")]
    steps = {at: re.fullmatch(r"checkpoint-(\d+)", at.relative_to(folder).parts[0]) for at in found}
    if all(steps.values()):
        numbers = {at: int(step[1]) for at, step in steps.items() if step}
        found = [at for at in found if numbers[at] == max(numbers.values())]
    if found[1:]:
        names = ", ".join(sorted(str(at.relative_to(folder)) for at in found))
        raise InputError(f"{where}: `{text}` holds several adapters: {names}. Name one of them.")
    return found[0] if found else folder


def own_tokenizer(folder: Path) -> dict[str, bytes]:
    """The files of a tokenizer that was saved with an adapter; none unless there is a whole one."""
    files = {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).is_file()}
    return files if TOKENIZER_FILES[0] in files and files.keys() & set(TOKENIZER_FILES[1:4]) else {}


def folder_problem(folder: Path, kind: str) -> str | None:
    if kind == "tokenizer":
        return None if any(folder.glob("tokenizer*")) or any(folder.glob("vocab*")) else "has no tokenizer files"
    config = folder / (ADAPTER_CONFIG if kind == "adapter" else "config.json")
    if not config.is_file():
        return f"has no {config.name}"
    try:
        if not isinstance(content := json.loads(read_text(config)), dict):
            return f"has a file {config.name} that is not a JSON object"
    except (ValueError, RecursionError) as error:
        return f"has a file {config.name} that is not valid JSON: {error}"
    if kind == "adapter" and (task := content.get("task_type")) not in (None, "CAUSAL_LM"):
        return f"is for the task {task}, but this tool runs only a language model's own head, so it can't judge it"
    if kind == "adapter" and not any((folder / name).is_file() for name in ADAPTER_WEIGHTS):
        return f"has neither {' nor '.join(ADAPTER_WEIGHTS)}"
    return None


def chat_template(folder: Path) -> Any:
    file = folder / "chat_template.jinja"
    text = file.read_text("utf-8", "replace") if file.is_file() else None
    text = text or json_in(str(folder), "tokenizer_config.json").get("chat_template")
    return text.strip() if isinstance(text, str) else text
