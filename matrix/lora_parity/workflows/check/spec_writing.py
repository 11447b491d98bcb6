"""Drafts the spec and the cases that `check` runs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener
from lora_parity.envs.index import Index
from lora_parity.models.tokenizer_facts import TokenizerFacts, rendered
from lora_parity.spec.cases import varied_texts
from lora_parity.spec.commands.reading import command_text
from lora_parity.spec.environments import Environment
from lora_parity.spec.locations import Location
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.workflows.check.adapter import GivenAdapter, as_in_spec
from lora_parity.workflows.check.deployments import deployment_to_judge
from lora_parity.workflows.check.entries import (
    active_environment_with_torch,
    environment_keys,
    named_environments,
    reference_entry,
    server_places,
)
from lora_parity.workflows.check.gguf_entries import gguf_engines, gguf_entries, holds_gguf, is_only_for_gguf
from lora_parity.workflows.check.options import CheckOptions, refuse_unused
from lora_parity.workflows.check.own_files import CASES_NAME
from lora_parity.workflows.check.quantised_base import QuantisedBase

BUILT_IN_CASES = 6
WORDS_IN_A_CASE = 14
#: llama.cpp has its own code for cutting text into words. This has the things on which its kinds of that differ.
HARD_TO_SPLIT = "Order 1234567 isn't here... I'VE paid $89.50 (twice!)\n\n  - on 2024-03-15;\n  - e-mail: a_b@c.de?!"
#: Most short answers end within this many tokens, so the checks see whether the server stops there too.
NEW_TOKENS = 64


@dataclass(frozen=True)
class _Servers:
    """The servers that `check` is to judge."""

    entries: list[dict[str, object]]
    #: Whether an adapter may be replaced in any of them.
    can_swap: bool
    #: An environment of the user's whose torch the reference can take.
    with_torch: Environment | None = None


def draft_spec(
    options: CheckOptions,
    adapter: GivenAdapter,
    model: Location,
    quantised: QuantisedBase | None,
    command: ServerCommand | None,
    cache: Cache,
    listener: Listener,
) -> dict[str, object]:
    """Returns the spec's content, with its keys in the order in which they are written."""
    servers = _servers(options, adapter, model, command, cache, listener)
    checks = ["tokens", "base", "adapter", "greedy"]
    if servers.can_swap:
        checks.append("swap")
    else:
        refuse_unused(_why_no_swap(command), {"--swap": options.server.swap})
    spec: dict[str, object] = {
        "model": as_in_spec(model),
        "adapters": {adapter.name: as_in_spec(adapter.location)},
        "cases": options.cases.spec_value if options.cases else CASES_NAME,
        "generation": {"max_new_tokens": NEW_TOKENS},
        "checks": checks,
        "stress": "none",
    }
    optional_keys = {
        "template_options": dict(options.server.template_options),
        "trust_remote_code": command is not None and command.has("trust-remote-code"),
        "device": options.device,
        "runtime": options.runtime,
    }
    spec.update({key: value for key, value in optional_keys.items() if value})
    spec.update(options.subject.spec_keys)
    reference = reference_entry(adapter.files, Index(cache, listener), listener)
    if servers.with_torch:
        reference |= environment_keys(servers.with_torch)
    spec["reference"] = quantised.reference(reference) if quantised else reference
    spec["matrix"] = servers.entries
    return spec


def _why_no_swap(command: ServerCommand | None) -> str:
    if command is None:
        return "this server can't be given an adapter while it runs"
    needed = "--enable-lora"
    if variable := command.server.loading_variable:
        needed += f" and {variable}=1"
    return f"the command lets adapters be loaded while it runs only with {needed}"


def with_images(spec: Mapping[str, object], images: str) -> dict[str, object]:
    """Returns a spec's content with this value for `images` in its `cases`. The default is not written."""
    cases = spec["cases"]
    if images != "file":
        cases = {**(cases if isinstance(cases, dict) else {"path": cases}), "images": images}
    return {**spec, "cases": cases}


def _servers(
    options: CheckOptions,
    adapter: GivenAdapter,
    model: Location,
    command: ServerCommand | None,
    cache: Cache,
    listener: Listener,
) -> _Servers:
    """Returns the entry of the running server, or one for each place in which a command is to be started."""
    server = options.server
    asking: dict[str, object] = {}
    if server.served_as:
        asking["served_as"] = {adapter.name: server.served_as}
    if server.send_template_options:
        asking["send_template_options"] = True
    if server.url:
        key = {"api_key_variable": server.api_key_variable} if server.api_key_variable else {}
        entry = {"engine": "openai", "url": server.url, **key, **asking}
        return _Servers([entry], server.swap, active_environment_with_torch(cache))

    if command:
        # A mistake in it is told before any environment is looked into, and in terms of the flag.
        deployment_to_judge(options, adapter, model, command, None)
    entries = []
    if not command and gguf_engines(options):
        refuse_unused("these servers apply an adapter under any name", {"--served-as": server.served_as})
        entries = [{**keys, **asking} for keys in gguf_entries(options, adapter.name, cache, listener)]
        if is_only_for_gguf(options):
            return _Servers(entries, can_swap=False)
    if not entries:
        for_gguf = {"--programs": options.programs, "--quantization": options.quantizations}
        refuse_unused("the engine is neither llama.cpp nor Ollama", for_gguf)
    if options.export and holds_gguf(options.export):
        raise InputError("--export: only llama.cpp and Ollama are judged on a GGUF file. Name no other engine.")
    environments = named_environments(options)
    can_swap = False
    with_torch = None
    for place in server_places(options.asked_engines(), environments, command, cache, listener):
        deployment = deployment_to_judge(options, adapter, model, command or place.server, place.version)
        entries.append({"serve": command_text(deployment.command.written), **place.keys, **asking})
        can_swap |= deployment.can_swap
        with_torch = with_torch or place.with_torch
    return _Servers(entries, can_swap, with_torch)


def with_own_torch(spec: Mapping[str, object]) -> dict[str, object] | None:
    """Returns a spec's content with an environment to build for its reference, or None if it has that already."""
    reference = spec["reference"]
    if not isinstance(reference, dict) or "environment" not in reference:
        return None
    return {**spec, "reference": {key: value for key, value in reference.items() if key != "environment"}}


def built_in_cases(tokenizer: TokenizerFacts, *, for_gguf: bool) -> str:
    """Returns a few short prompts as JSON lines. They are chats if the trainer's tokenizer has a chat template.

    Templates often differ only in a system message or in earlier turns, so the first chats have those, if they can.
    """
    prompts = [" ".join(text.split()[:WORDS_IN_A_CASE]) for text in varied_texts()[:BUILT_IN_CASES]]
    if for_gguf:
        prompts.append(HARD_TO_SPLIT)
    if tokenizer.template is None:
        return "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    openings = {
        1: [{"role": "system", "content": "Be brief."}],
        2: [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}],
    }
    for number, opening in openings.items():
        if rendered(tokenizer.template, opening + chats[number], tokenizer.special_tokens) is not None:
            chats[number] = opening + chats[number]
    return "".join(json.dumps({"messages": chat}) + "\n" for chat in chats)
