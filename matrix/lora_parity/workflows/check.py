"""A verdict on one adapter, with no spec: first from its files and the published tables, and then measured."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import InvalidRequirement, Requirement

from lora_parity.core.cache import Cache
from lora_parity.core.engines import ENGINES, families, family, serving_packages
from lora_parity.core.errors import HubError, InputError, unknown
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.features import FEATURES, features_of
from lora_parity.core.files import PathArgument, user_path, write_text
from lora_parity.envs.index import Index
from lora_parity.envs.runtimes.existing import look_into
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.fetch import Sources
from lora_parity.models.inspection import Inspection, inspect
from lora_parity.reports.checking import SPEC_NAME
from lora_parity.results.folder import check_writable
from lora_parity.results.known import known_faults
from lora_parity.results.model import FORMAT
from lora_parity.runner.subjects.miniature import NeedsMiniature
from lora_parity.spec.cases import varied_texts
from lora_parity.spec.environments import Environment, environment_at
from lora_parity.spec.load import load_spec
from lora_parity.spec.locations import ADAPTER_CONFIG, Location, chat_template, locate
from lora_parity.workflows.run import run
from lora_parity_harness.model_files import json_in

CASES_NAME = "check-cases.jsonl"
HEADER = "# Written by `lora-parity check`, which replaces this file unless you remove this line.\n"
#: So many of the built-in texts, each cut to so many words.
CASES, WORDS = 6, 14


def check(
    adapter: PathArgument,
    *,
    quick: bool = False,
    model: PathArgument | None = None,
    engines: Sequence[str] = (),
    pythons: Sequence[PathArgument] = (),
    images: Sequence[str] = (),
    cases: PathArgument | None = None,
    out: PathArgument = "lora-parity-results/check",
    device: str | None = None,
    runtime: str | None = None,
    miniature: bool = False,
    listener: Listener | None = None,
) -> Any:
    """Writes a spec into `out`, and returns its Matrix. With `quick`, a dict of what is known without a run."""
    listener, cache, out = listener or LogListener(), Cache.default(), user_path(out)
    sources, given = Sources(cache, listener), _located(os.fspath(adapter), "ADAPTER", "adapter")
    folder = sources.get(given, "adapter").folder()
    config = json_in(str(folder), ADAPTER_CONFIG)
    if quick:
        return _quick(given, folder, model, sources)
    base = _model(model, config, folder)
    check_writable(out)
    environments = [environment_at("python", os.fspath(path), Path(), "--python") for path in pythons]
    environments += [environment_at("image", name, Path(), "--image") for name in images]
    spec = {
        "model": _written(base),
        "adapters": {_name(given): _written(given)},
        "cases": str(user_path(cases).resolve()) if cases else CASES_NAME,
        "generation": {"max_new_tokens": 8},
        "checks": ["tokens", "base", "adapter", "greedy"],
        "stress": "none",
        **{
            key: value for key, value in {"device": device, "runtime": runtime, "miniature": miniature}.items() if value
        },
        "reference": _reference(config, Index(cache), listener),
        "matrix": list(_entries(engines, environments, cache, listener)),
    }
    own_cases = None if cases else _builtin_cases(chats=bool(chat_template(sources.get(base, "tokenizer").folder())))
    try:
        return run(load_spec(_write(out, spec, own_cases)), out, listener=listener)
    except NeedsMiniature:
        listener.note(f"{base.text} can't be run on this machine, so a miniature of it is.")
    return run(load_spec(_write(out, spec | {"miniature": True}, own_cases)), out, listener=listener)


def _located(text: str, where: str, kind: str) -> Location:
    return locate(Path.cwd() / SPEC_NAME, text, where, kind, in_spec=False)


def _written(location: Location) -> str:
    return str(location.folder or location.text)


def _name(adapter: Location) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(_written(adapter)).name) or "adapter"


def _model(given: PathArgument | None, config: dict[str, Any], adapter: Path) -> Location:
    if given:
        return _located(os.fspath(given), "--model", "model")
    if not isinstance(named := config.get("base_model_name_or_path"), str) or not named:
        raise InputError("The adapter's config names no base model. Give it with --model.")
    # A relative path was the trainer's, who may have stood where the adapter is or above it.
    nearby = (folder / named for folder in (Path.cwd(), adapter, adapter.parent) if os.path.isdir(folder / named))
    try:
        found = _located(str(next(nearby, named)), "the adapter's base_model_name_or_path", "model")
    except InputError as error:
        raise InputError(f"{error} Give the model with --model.") from error
    revision = config.get("revision")
    return dataclasses.replace(found, text=f"{named}@{revision}") if revision and not found.folder else found


def _quick(given: Location, adapter: Path, model: PathArgument | None, sources: Sources) -> dict[str, Any]:
    """A model on the hub is asked only for its config."""
    base, about, notes = None, {}, [given.note] * bool(given.note)
    try:
        base = _model(model, json_in(str(adapter), ADAPTER_CONFIG), adapter)
        about = sources.get(base, "config").config()
    except (InputError, HubError) as error:
        if model and not isinstance(error, HubError):
            raise
        notes.append(f"Nothing is known of its model: {error}")
    hub_id = base.text.partition("@")[0] if base and not base.folder else None
    found = inspect(adapter, base.folder if base else None, hub_id)
    architecture, kinds = next(iter(about.get("architectures") or ()), None), _kinds(adapter, found, about)
    in_tables, faults = known_faults(architecture, kinds)
    return {
        "format": FORMAT,
        "measured": False,
        "adapter": _name(given),
        "model": base and base.text,
        "architecture": architecture,
        "architecture_in_tables": in_tables,
        "features": kinds,
        "problems": found["problems"],
        "notes": [*notes, *found["notes"]],
        "known": faults,
    }


def _kinds(adapter: Path, found: Inspection, model: dict[str, Any]) -> list[str]:
    """Those of the tables' adapters that this one is like."""
    features, names = features_of(found["config"]), {name for name, _, _ in found["places"]}
    keys = " ".join(key.text for key in AdapterFiles.read(adapter).shapes) if names else ""
    has = {kind: feature in features for kind, feature in FEATURES.items() if kind != "embeddings"}
    has |= {"embeddings": "embed_tokens" in names, "lm_head": "lm_head" in names, "fused_experts": "experts" in names}
    has["experts"] = any(name.startswith("experts.") for name in names)
    has["text_class"] = "vision_config" in model and bool(keys) and "language_model" not in keys
    has["qkv_without_z"] = "in_proj_qkv" in names and "in_proj_z" not in names
    return ["plain", *(kind for kind, present in has.items() if present)]


def _reference(config: dict[str, Any], index: Index, listener: Listener) -> dict[str, Any]:
    """peft's release settles the others, which are then those of its time."""
    recorded = str(config.get("peft_version") or "").partition("@")[0]
    released = bool(re.fullmatch(r"\d+\.\d+\.\d+", recorded)) and index.release("peft", recorded)
    if recorded and not released:
        listener.note(
            f"The adapter was saved by peft {recorded}, which is no release, so the reference has the newest."
        )
    engine = next(name for name, row in ENGINES.items() if row.training_library)
    return {"engine": engine, "packages": {"peft": recorded if released else str(index.stable("peft")[-1])}}


def _asked(text: str) -> tuple[str, str]:
    """An engine, and the value for its package. It is empty if any will do."""
    try:
        wanted = Requirement(text)
    except InvalidRequirement as error:
        raise InputError(f"--engine: `{text}` is not an engine. Give one like vllm or vllm==0.32.0.") from error
    if (name := wanted.name.lower()) not in (serving := [name for name, row in ENGINES.items() if row.serving]):
        raise InputError(f"--engine: {unknown('engine', name, serving)}")
    return name, str(wanted.specifier).removeprefix("==")


def _package(engine: str) -> str:
    return families()[family(engine, ())].package


def _active() -> Environment:
    home = next(filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))), "")
    python = os.path.join(home, "bin/python")
    return environment_at("python", python if home and os.path.exists(python) else sys.executable, Path(), "check")


def _entries(
    engines: Sequence[str], environments: list[Environment], cache: Cache, listener: Listener
) -> Iterator[dict[str, Any]]:
    """An engine without a version is looked for in the environments that are given."""
    asked, serving = list(map(_asked, engines)), serving_packages()
    open_choice = [name for name, value in asked if not value]
    found = [(environment, look_into(cache, environment, list(serving)).pins) for environment in environments]
    if not (asked or found) and (pins := look_into(cache, active := _active()).pins).keys() & serving.keys():
        listener.note(f"The engine is that of the active environment, {active.target}.")
        found = [(active, pins)]
    for environment, pins in found:
        if not (own := open_choice or [engine for package, engine in serving.items() if package in pins]):
            raise environment.error(f"has neither {' nor '.join(serving)}")
        yield from ({"engine": name, "environment": {environment.kind: environment.target}} for name in own)
    for name, value in asked or ([] if found else [(engine, "") for engine in serving.values()]):
        if value or not found:
            yield {"engine": name, "packages": {_package(name): value or str(Index(cache).stable(_package(name))[-1])}}


def _builtin_cases(*, chats: bool) -> str:
    prompts = [" ".join(text.split()[:WORDS]) for text in varied_texts()[:CASES]]
    cases: list[dict[str, Any]] = [{"prompt": prompt} for prompt in prompts]
    if chats:
        cases[-1] = {"messages": [{"role": "user", "content": prompts[-1]}]}
    return "".join(json.dumps(case) + "\n" for case in cases)


def _write(out: Path, spec: dict[str, Any], cases: str | None) -> Path:
    path = out / SPEC_NAME
    if path.exists() and not path.read_bytes().startswith(HEADER.encode()):
        raise InputError(f"{path} is now yours, and is not replaced. Use `lora-parity run` on it, or another --out.")
    if cases:
        write_text(out / CASES_NAME, cases)
    write_text(path, HEADER + yaml.safe_dump(spec, sort_keys=False, allow_unicode=True))
    return path
