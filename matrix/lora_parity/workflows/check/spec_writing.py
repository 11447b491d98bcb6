"""Drafts the spec and the cases that `check` runs, and writes them into its result folder."""

import json
from collections.abc import Mapping
from pathlib import Path

import yaml

from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener
from lora_parity.core.files import write_text
from lora_parity.envs.index import Index
from lora_parity.reports.checking import SPEC_NAME
from lora_parity.spec.cases import varied_texts
from lora_parity.spec.environments import environment_at
from lora_parity.spec.locations import Location, chat_template
from lora_parity.workflows.check.adapter import GivenAdapter, as_in_spec
from lora_parity.workflows.check.entries import engine_entries, reference_entry
from lora_parity.workflows.check.options import CheckOptions

CASES_NAME = "check-cases.jsonl"
HEADER = "# Written by `lora-parity check`, which replaces this file unless you remove this line.\n"
BUILT_IN_CASES = 6
WORDS_IN_A_CASE = 14


def draft_spec(
    options: CheckOptions, adapter: GivenAdapter, model: Location, cache: Cache, listener: Listener
) -> dict[str, object]:
    """Returns the spec's content, with its keys in the order in which they are written."""
    environments = [environment_at("python", path, Path(), "--python") for path in options.pythons]
    environments += [environment_at("image", name, Path(), "--image") for name in options.images]
    spec: dict[str, object] = {
        "model": as_in_spec(model),
        "adapters": {adapter.name: as_in_spec(adapter.location)},
        "cases": str(options.cases.resolve()) if options.cases else CASES_NAME,
        "generation": {"max_new_tokens": 8},
        "checks": ["tokens", "base", "adapter", "greedy"],
        "stress": "none",
    }
    if options.device:
        spec["device"] = options.device
    if options.runtime:
        spec["runtime"] = options.runtime
    spec.update(options.subject.spec_keys)
    spec["reference"] = reference_entry(adapter.files, Index(cache), listener)
    spec["matrix"] = engine_entries(options.asked_engines(), environments, cache, listener)
    return spec


def built_in_cases(tokenizer: Path) -> str:
    """Returns a few short prompts as JSON lines. The last is a chat, if the tokenizer has a chat template."""
    prompts = [" ".join(text.split()[:WORDS_IN_A_CASE]) for text in varied_texts()[:BUILT_IN_CASES]]
    lines = [json.dumps({"prompt": prompt}) for prompt in prompts]
    if chat_template(tokenizer):
        lines[-1] = json.dumps({"messages": [{"role": "user", "content": prompts[-1]}]})
    return "".join(f"{line}\n" for line in lines)


def write_spec(out: Path, spec: Mapping[str, object], cases: str | None) -> Path:
    """Writes the spec and any cases, and returns the spec's path. A spec that the user took over is not replaced."""
    path = out / SPEC_NAME
    if path.exists() and not path.read_bytes().startswith(HEADER.encode()):
        raise InputError(f"{path} is now yours, and is not replaced. Use `lora-parity run` on it, or another --out.")
    if cases:
        write_text(out / CASES_NAME, cases)
    write_text(path, HEADER + yaml.safe_dump(spec, sort_keys=False, allow_unicode=True))
    return path
