"""Drafts the spec and the cases that `check` runs."""

import json
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener
from lora_parity.envs.index import Index
from lora_parity.spec.cases import varied_texts
from lora_parity.spec.environments import environment_at
from lora_parity.spec.locations import Location, chat_template
from lora_parity.workflows.check.adapter import GivenAdapter, as_in_spec
from lora_parity.workflows.check.entries import engine_entries, reference_entry
from lora_parity.workflows.check.options import CheckOptions
from lora_parity.workflows.check.own_files import CASES_NAME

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
