"""A spec file, checked as far as that can be done without the network."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.checks import CHECKS, greedy_settings, in_ladder_order
from lora_parity.core.engines import engine_type, is_script
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.files import PathArgument, user_path
from lora_parity.spec.cases import Case, Stress, Task, make_task, read_cases, sample, stress_cases
from lora_parity.spec.document import Document, KeyPath, read_yaml
from lora_parity.spec.environments import Environment, environment_at
from lora_parity.spec.locations import Location, beside, locate, not_found, own_tokenizer
from lora_parity.spec.schema import AdapterSection, Entry, SpecFile, TaskSection
from lora_parity.spec.validation import validate
from lora_parity.spec.versions import is_range

#: The engines' own defaults differ, so a length is always passed.
DEFAULT_GENERATION = {"max_new_tokens": 32}


@dataclass(frozen=True)
class Synthetic:
    kind: str
    seed: int


@dataclass(frozen=True)
class SubjectSpec:
    """What is run: the spec's own values, or an entry's with its overrides."""

    model: Location
    tokenizer: Location
    adapters: dict[str, Location | Synthetic]
    generation: dict[str, Any]
    #: The checkpoints that stand for the model with one of the spec's adapters, which is then not among `adapters`.
    merged: dict[str, Location] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class LoadedEntry:
    """The reference, or one entry of the matrix."""

    entry: Entry
    place: KeyPath
    subject: SubjectSpec
    #: The engines and the options' values that are files, each with its path.
    files: dict[str, Path]
    #: By their values on the axis `environment`.
    environments: dict[str, Environment] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Spec:
    file: SpecFile
    document: Document
    subject: SubjectSpec
    cases: list[Case]
    checks: list[str]
    #: Checks that would apply, but are too slow on the device or mean nothing on a miniature.
    left_out: list[str]
    reference: LoadedEntry | None
    matrix: list[LoadedEntry]
    #: None unless `task` is among the checks.
    task: Task | None
    stress: Stress
    #: What was not taken quite as written.
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def servers(self) -> list[str]:
        """The addresses of the running servers that it names."""
        return [side.entry.url for side in (self.reference, *self.matrix) if side and side.entry.url]

    def on(self, device: str) -> Spec:
        """On the CPU, what is slow there is left out unless the spec asks for it."""
        if device != "cpu":
            return self
        slow = [
            name for name in self.checks if CHECKS[name].slow_on_cpu and not (self.file.checks or self.file.samples)
        ]
        return dataclasses.replace(
            self,
            checks=[name for name in self.checks if name not in slow],
            left_out=self.left_out + slow,
            stress=dataclasses.replace(self.stress, long={}) if self.file.stress.cases == "auto" else self.stress,
        )


def load_spec(
    path: PathArgument,
    *,
    device: str | None = None,
    runtime: str | None = None,
    checks: Sequence[str] = (),
    executor: str | None = None,
    jobs: int | str | None = None,
    cache_limit: str | None = None,
    miniature: bool | None = None,
) -> Spec:
    """The keywords take the place of the spec's keys of those names. Raises InputError."""
    path = user_path(path)
    if not os.path.isfile(path):
        raise InputError(f"{path}: there is no such spec file. `lora-parity init` writes one to start from.")
    document = read_yaml(path)
    given = {"device": device, "runtime": runtime, "executor": executor, "jobs": jobs, "cache_limit": cache_limit}
    file = validate(document, given | {"checks": list(checks) or None, "miniature": miniature})
    subject, notes = _with_own_tokenizer(_subject(document, file, (), None), file)
    reference = _side(document, file.reference, ("reference",), subject) if file.reference else None
    matrix = [_side(document, entry, ("matrix", index), subject) for index, entry in enumerate(file.matrix)]
    if reference:
        _check_single(document, reference.entry)
    subjects = [subject, *(side.subject for side in filter(None, [reference, *matrix]))]
    adapters = (given for found in subjects for given in found.adapters.values() if isinstance(given, Location))
    notes += dict.fromkeys(given.note for given in adapters if given.note)
    notes += [_no_adapters(document, side) for side in matrix if _has_empty_adapters(side) and subject.adapters]
    cases = beside(path, file.cases.path)
    if not os.path.isfile(cases):
        raise document.error(("cases",), not_found(cases, file.cases.path, "file"))
    settings = [side.subject.generation for side in ([reference] if reference else []) + matrix]
    every = read_cases(cases, file.cases, targets=bool(file.task) or "task" in file.checks, note=notes.append)
    chosen = _checks(document, file, settings or [subject.generation], every)
    left_out = ["task"] if file.miniature and "task" in chosen else []
    if chosen == left_out:
        raise document.error(("checks",), "a miniature has random weights, so `task` can't be measured on it.")
    chosen = [name for name in chosen if name not in left_out]
    try:
        task = make_task(file.task or TaskSection(), every) if "task" in chosen else None
    except ValueError as error:
        raise InputError(f"{cases}: {error}") from error
    stress = stress_cases(file.stress.cases.replace("auto", "all"))
    sampled = sample(every, file.max_cases)
    return Spec(file, document, subject, sampled, chosen, left_out, reference, matrix, task, stress, notes)


def _has_empty_adapters(side: LoadedEntry) -> bool:
    return "adapters" in side.entry.model_fields_set and not side.entry.adapters


def _no_adapters(document: Document, side: LoadedEntry) -> str:
    """With a model of its own, the entry would apply the adapter to what is likely an export that has it already."""
    told = (
        "`adapters: {}` takes no adapter away. For a checkpoint that has it merged in, "
        "write `adapters: {NAME: {merged: FOLDER}}`"
    )
    if side.entry.model:
        raise document.error((*side.place, "adapters"), f"{told} in place of `model`.")
    return f"{document.where((*side.place, 'adapters'))}: {told}."


def _with_own_tokenizer(subject: SubjectSpec, file: SpecFile) -> tuple[SubjectSpec, list[str]]:
    """A run has one tokenizer, so the adapters' own is taken only if all of them have the same."""
    folders = [given for given in subject.adapters.values() if isinstance(given, Location) and given.folder]
    own = [(given, files) for given in folders if given.folder and (files := own_tokenizer(given.folder))]
    if file.tokenizer or not own:
        return subject, []
    first, files = own[0]
    if len(own) == len(subject.adapters) and all(other == files for _, other in own):
        note = f"{first.where}: the tokenizer saved in {first.text} is used. Set `tokenizer` for the model's own."
        return dataclasses.replace(subject, tokenizer=first), [note]
    note = f"{first.where}: {first.text} has a tokenizer that not all adapters share, so the model's is used."
    return subject, [f"{note} Set `tokenizer` for another."]


def _subject(document: Document, given: SpecFile | Entry, place: KeyPath, outer: SubjectSpec | None) -> SubjectSpec:
    def located(text: str, kind: str, *key: str) -> Location:
        return locate(document.path, text, document.where((*place, *key)), kind)

    def adapter(name: str, value: AdapterSection) -> Location | Synthetic:
        if value.synthetic:
            return Synthetic(value.synthetic, value.seed)
        return located(str(value.path), "adapter", "adapters", name)

    for name, value in given.adapters.items():
        if outer and name not in outer.adapters:
            raise document.error((*place, "adapters", name), unknown("adapter", name, outer.adapters))
        if value.merged and (place[:1] != ("matrix",) or getattr(given, "url", None)):
            cause = "`merged` is for an entry of `matrix` that starts its own engine. The reference loads the adapter."
            raise document.error((*place, "adapters", name), cause)
    merged = {n: located(own.merged, "model", "adapters", n) for n, own in given.adapters.items() if own.merged}
    own = {name: adapter(name, value) for name, value in given.adapters.items() if name not in merged}
    model = outer.model if outer and not given.model else located(str(given.model), "model", "model")
    if given.tokenizer:
        tokenizer = located(given.tokenizer, "tokenizer", "tokenizer")
    else:
        tokenizer = outer.tokenizer if outer and outer.tokenizer != outer.model else model
    return SubjectSpec(
        model,
        tokenizer,
        {name: value for name, value in (outer.adapters if outer else {}).items() if name not in merged} | own,
        (outer.generation if outer else DEFAULT_GENERATION) | (given.generation.settings() if given.generation else {}),
        merged,
    )


def _side(document: Document, entry: Entry, place: KeyPath, outer: SubjectSpec) -> LoadedEntry:
    for engine, options in entry.options.items():
        if engine not in entry.engine:
            cause = f"these options are for {engine}, but this entry runs {' and '.join(entry.engine)}."
            raise document.error((*place, "options", engine), cause)
        try:
            json.dumps(options, allow_nan=False)
        except ValueError as error:
            raise document.error((*place, "options", engine), "an option can't be NaN or infinite.") from error
        for name, choices in engine_type(engine).option_choices.items():
            for value in (value for value in options.get(name, ()) if value not in choices):
                raise document.error((*place, "options", engine, name), unknown(name, str(value), choices))
    for name in entry.served_as.keys() - outer.adapters.keys():
        raise document.error((*place, "served_as", name), unknown("adapter", name, outer.adapters))
    for name in entry.force:
        if name not in entry.packages:
            cause = f"`force` takes packages that this entry pins: {unknown('package', name, entry.packages)}"
            raise document.error((*place, "force"), cause)
    given, where = (section.given for section in entry.environment), document.where((*place, "environment"))
    environments = {text: environment_at(kind, text, document.path.parent, where) for kind, text in given}
    subject = _subject(document, entry, place, outer)
    return LoadedEntry(entry, place, subject, _files(document, entry, place), environments)


def _files(document: Document, entry: Entry, place: KeyPath) -> dict[str, Path]:
    named = {engine: (*place, "engine") for engine in entry.engine if is_script(engine)}
    for engine, options in entry.options.items():
        for name, values in options.items():
            paths = (value for value in values if isinstance(value, str) and value.startswith(("./", "../")))
            named |= dict.fromkeys(paths, (*place, "options", engine, name))
    for text, where in named.items():
        if not os.path.isfile(path := beside(document.path, text)):
            raise document.error(where, not_found(path, text, "file"))
    return {text: beside(document.path, text) for text in named}


def _check_single(document: Document, reference: Entry) -> None:
    for name, values in {"engine": reference.engine, **reference.named()}.items():
        if len(values) > 1 or (name.startswith("packages.") and is_range(values[0])):
            cause = f"the reference is one run, so `{name}` takes one exact value. Put the others under `matrix`."
            raise document.error(("reference", *name.split(".")), cause)


def _checks(document: Document, file: SpecFile, settings: list[dict[str, Any]], cases: list[Case]) -> list[str]:
    samples = any(generation.get("do_sample") for generation in settings)
    if "adapter" in file.checks and not file.adapters:
        raise document.error(("checks",), "the `adapter` check needs at least one adapter under `adapters`.")
    if "generation" in file.checks and samples:
        cause = "the `generation` check compares ids, so it can't be made with `do_sample`. Use `sampling`."
        raise document.error(("checks",), cause)
    if file.checks:
        return in_ladder_order(file.checks)
    greedy = greedy_settings(settings[0])
    applies = {
        "anything": True,
        "adapters": bool(file.adapters),
        "settings": not samples and any(generation != greedy for generation in settings),
        "sampling": samples or bool(file.samples),
        "answers": bool(file.task) or any(case.expected is not None or case.choices for case in cases),
    }
    return [name for name, row in CHECKS.items() if applies[row.default_with]]
