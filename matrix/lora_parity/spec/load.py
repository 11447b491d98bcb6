"""Loads a spec file, and checks it as far as that can be done without the network."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.checks import CHECKS
from lora_parity.core.engines import engine_type
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.files import PathArgument, user_path
from lora_parity.spec.case_file import read_cases, sample
from lora_parity.spec.case_images import drawn_cases, have_images, read_images
from lora_parity.spec.cases import Case, Stress, Task, stress_cases
from lora_parity.spec.check_choice import choose_checks
from lora_parity.spec.document import Document, KeyPath, read_yaml
from lora_parity.spec.entries import check_entry, check_is_one_run, find_environments, find_files, read_deployment
from lora_parity.spec.environments import Environment
from lora_parity.spec.gguf.deployment import GgufDeployment
from lora_parity.spec.gguf.entries import own_deployment, without_exports
from lora_parity.spec.locations import Location, beside, locate, not_found
from lora_parity.spec.schema import Entry, SpecFile, TaskSection
from lora_parity.spec.serving.deployment import Deployment
from lora_parity.spec.serving.template_options import with_template_options
from lora_parity.spec.tasks import make_task
from lora_parity.spec.validation import validate

#: The engines' own defaults differ, so a length is always passed.
DEFAULT_GENERATION = {"max_new_tokens": 32}


@dataclass(frozen=True)
class Synthetic:
    """An adapter that the tool makes itself, with random weights."""

    kind: str
    seed: int


@dataclass(frozen=True)
class SubjectSpec:
    """What is run, and with which generation settings. An entry's is the spec's, with the entry's overrides."""

    model: Location
    #: It is None unless the spec, or a server's command, names one.
    tokenizer: Location | None
    adapters: dict[str, Location | Synthetic]
    generation: dict[str, Any]
    #: The checkpoints that stand for the model with one of the spec's adapters, which is then not among `adapters`.
    merged: dict[str, Location] = dataclasses.field(default_factory=dict)

    @property
    def real_adapters(self) -> dict[str, Location | None]:
        """Each adapter's location, or None for a synthetic one."""
        return {name: given if isinstance(given, Location) else None for name, given in self.adapters.items()}


@dataclass(frozen=True)
class LoadedEntry:
    """The reference or one entry of the matrix, with all that it names on this machine found."""

    entry: Entry
    #: Where the entry is in the spec's document.
    place: KeyPath
    subject: SubjectSpec
    #: The path of each engine and each option's value that is a file, and as `--flag` of each that `serve` names.
    files: dict[str, Path]
    #: The existing environments, by their values on the axis `environment`.
    environments: dict[str, Environment] = dataclasses.field(default_factory=dict)
    #: What the entry's `serve` starts.
    deployment: Deployment | None = None
    #: The user's own files and settings for a server of GGUF files. Without them, the tool arranges that server.
    gguf: GgufDeployment | None = None

    @property
    def is_users_server(self) -> bool:
        """Whether it is a server that gets only what the user's own command and requests give it."""
        return bool(self.deployment or self.gguf or self.entry.url)

    def with_gguf(self, deployment: GgufDeployment) -> LoadedEntry:
        """Returns the entry with these files and settings. Its engine is given no adapter that is merged already."""
        adapters = {name: given for name, given in self.subject.adapters.items() if name not in deployment.merged}
        return dataclasses.replace(self, subject=dataclasses.replace(self.subject, adapters=adapters), gguf=deployment)

    def deployed(self, deployment: Deployment, trained: SubjectSpec) -> LoadedEntry:
        """Returns the entry with this command in the place of its engine, model, tokenizer and adapters."""
        command = deployment.command
        assignments = [f"{name}={value}" for name, value in command.source.variables.items()]
        engine = command.server.engine
        options = [values for name, values in self.entry.options.items() if engine_type(name).server is command.server]
        keys = {
            "engine": [engine],
            "serve": shlex.join([*assignments, *command.words]),
            "served_as": dict(deployment.served_as),
            "options": {engine: options[0]} if options else {},
            "model": None,
            "tokenizer": None,
            "adapters": {},
        }
        adapters = {**trained.adapters, **deployment.other_files}
        subject = SubjectSpec(deployment.model, deployment.tokenizer, adapters, self.subject.generation)
        if deployment.serves_merged:
            merged = dict.fromkeys(adapters, deployment.model)
            subject = dataclasses.replace(subject, model=trained.model, adapters={}, merged=merged)
        files = {text: path for text, path in self.files.items() if not text.startswith("--")}
        files |= {f"--{flag}": path for flag, path in deployment.files.items()}
        entry = self.entry.model_copy(update=keys)
        return dataclasses.replace(self, entry=entry, subject=subject, files=files, deployment=deployment)


@dataclass(frozen=True)
class Spec:
    """A spec that has been read and checked, with its cases. `load_spec` makes one."""

    file: SpecFile
    document: Document
    subject: SubjectSpec
    #: The case file's cases, or a sample of them if it has more than `max_cases`. Those with images are first.
    cases: list[Case]
    checks: list[str]
    #: The checks that would apply, but are too slow on the device, mean nothing on a miniature, or lack images.
    left_out: list[str]
    reference: LoadedEntry | None
    matrix: list[LoadedEntry]
    #: It is None unless `task` is among the checks.
    task: Task | None
    stress: Stress
    #: These tell the user what was not taken quite as written.
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def has_images(self) -> bool:
        """Whether any case that it measures has an image."""
        return have_images(self.cases) or have_images(self.task.cases if self.task else ())

    @property
    def servers(self) -> list[str]:
        """The addresses of the running servers that the spec names."""
        entries = [loaded.entry for loaded in (self.reference, *self.matrix) if loaded]
        return [entry.url for entry in entries if entry.url]

    @property
    def is_for_gguf(self) -> bool:
        """Whether its matrix has servers, and all of them take GGUF files."""
        engines = [engine_type(name) for loaded in self.matrix for name in loaded.entry.engine]
        servers = [engine for engine in engines if not engine.training_library]
        return bool(servers) and all(engine.gguf_served_by for engine in servers)

    def with_matrix(self, matrix: list[LoadedEntry]) -> Spec:
        """Returns the spec with these entries in the place of its own. None of them is excluded."""
        return dataclasses.replace(self, file=self.file.model_copy(update={"exclude": []}), matrix=matrix, notes=[])

    def on_device(self, device: str) -> Spec:
        """Returns the spec for a device. On the CPU, what is slow there is left out unless the spec asks for it."""
        if device != "cpu":
            return self
        slow_checks = []
        if not self.file.checks and not self.file.samples:
            slow_checks = [name for name in self.checks if CHECKS[name].slow_on_cpu]
        stress = self.stress
        if self.file.stress.cases == "auto":
            stress = dataclasses.replace(stress, long={})
        checks = [name for name in self.checks if name not in slow_checks]
        return dataclasses.replace(self, checks=checks, left_out=self.left_out + slow_checks, stress=stress)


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
    """Reads a spec and its cases, or raises InputError. The keywords replace the spec's keys of those names."""
    path = user_path(path)
    if not os.path.isfile(path):
        raise InputError(f"{path}: there is no such spec file. `lora-parity init` writes one to start from.")
    document = read_yaml(path)
    overrides = {
        "device": device,
        "runtime": runtime,
        "executor": executor,
        "jobs": jobs,
        "cache_limit": cache_limit,
        "checks": list(checks) or None,
        "miniature": miniature,
    }
    return _load(document, validate(document, overrides))


def _load(document: Document, file: SpecFile) -> Spec:
    """Finds and reads all that a valid spec file names."""
    _check_adapters(document, file, (), None)
    subject = _load_subject(document, file, (), None)
    notes: list[str] = []

    reference = None
    if file.reference:
        reference = _load_entry(document, file.reference, ("reference",), subject)
    matrix = [_load_entry(document, entry, ("matrix", index), subject) for index, entry in enumerate(file.matrix)]
    entries = matrix
    if reference:
        check_is_one_run(document, reference.entry, reference.place)
        entries = [reference, *matrix]
    _check_remote_code(document, file, entries)
    entry_subjects = [loaded.subject for loaded in entries]
    notes += _notes_on_adapters([subject, *entry_subjects])
    if subject.adapters:
        notes += _notes_on_empty_adapters(document, matrix)

    case_file = beside(document.path, file.cases.path)
    if not os.path.isfile(case_file):
        raise document.error(("cases",), not_found(case_file, file.cases.path, "file"))
    asks_for_task = bool(file.task) or "task" in file.checks
    all_cases = read_cases(case_file, file.cases, targets=asks_for_task, note=notes.append)

    all_cases = with_template_options(all_cases, file.template_options)
    # Those with images come first, since trials and slow engines take only the first cases.
    cases = sorted(sample(all_cases, file.max_cases), key=lambda case: not case.images)
    if file.cases.images == "drawn" and not have_images(cases):
        cases = with_template_options(drawn_cases(), file.template_options) + cases
    read_images(cases)

    generations = [entry_subject.generation for entry_subject in entry_subjects]
    checks = choose_checks(
        document, file, generations or [subject.generation], all_cases, with_images=have_images(cases)
    )
    left_out = []
    if file.miniature and "task" in checks:
        checks = [name for name in checks if name != "task"]
        left_out = ["task"]
        if not checks:
            raise document.error(("checks",), "a miniature has random weights, so `task` can't be measured on it.")
    task = None
    if "task" in checks:
        try:
            task = make_task(file.task or TaskSection(), all_cases)
        except ValueError as error:
            raise InputError(f"{case_file}: {error}") from error
        read_images(task.cases)

    return Spec(
        file=file,
        document=document,
        subject=subject,
        cases=cases,
        checks=checks,
        left_out=left_out,
        reference=reference,
        matrix=matrix,
        task=task,
        stress=stress_cases("all" if file.stress.cases == "auto" else file.stress.cases),
        notes=notes,
    )


def _load_entry(document: Document, entry: Entry, place: KeyPath, spec_subject: SubjectSpec) -> LoadedEntry:
    entry, gguf = own_deployment(document, entry, place, spec_subject.adapters)
    deployment = None
    if entry.serve and not gguf:
        deployment = read_deployment(document, entry, place, spec_subject.model, spec_subject.real_adapters)
        entry = entry.model_copy(update={"engine": [deployment.command.server.engine]})
    check_entry(document, entry, place, spec_subject.adapters)
    environments = find_environments(document, entry, place)
    _check_adapters(document, entry, place, spec_subject)
    subject = _load_subject(document, without_exports(entry, gguf), place, spec_subject)
    files = find_files(document, entry, place)
    loaded_entry = LoadedEntry(entry, place, subject, files, environments)
    if gguf:
        return loaded_entry.with_gguf(gguf)
    return loaded_entry.deployed(deployment, spec_subject) if deployment else loaded_entry


def _load_subject(
    document: Document, section: SpecFile | Entry, place: KeyPath, inherited: SubjectSpec | None
) -> SubjectSpec:
    """Returns the subject of the whole spec, or that of an entry, which inherits what it doesn't override."""

    def locate_at(keys: KeyPath, text: str, kind: str) -> Location:
        return locate(document.path, text, document.where((*place, *keys)), kind)

    merged = {}
    for name, adapter in section.adapters.items():
        if adapter.merged:
            merged[name] = locate_at(("adapters", name), adapter.merged, "model")

    adapters = dict(inherited.adapters) if inherited else {}
    for name, adapter in section.adapters.items():
        if adapter.merged:
            del adapters[name]
        elif adapter.synthetic:
            adapters[name] = Synthetic(adapter.synthetic, adapter.seed)
        else:
            adapters[name] = locate_at(("adapters", name), str(adapter.path), "adapter")

    model = inherited.model if inherited else None
    if section.model or model is None:
        model = locate_at(("model",), str(section.model), "model")

    tokenizer = inherited.tokenizer if inherited else None
    if section.tokenizer:
        tokenizer = locate_at(("tokenizer",), section.tokenizer, "tokenizer")

    generation = dict(inherited.generation if inherited else DEFAULT_GENERATION)
    if section.generation:
        generation |= section.generation.settings()
    return SubjectSpec(model, tokenizer, adapters, generation, merged)


def _check_adapters(
    document: Document, section: SpecFile | Entry, place: KeyPath, inherited: SubjectSpec | None
) -> None:
    """Checks that an entry overrides only adapters that the spec has, and that `merged` is where it may be."""
    may_be_merged = isinstance(section, Entry) and place[0] == "matrix" and not section.url
    for name, adapter in section.adapters.items():
        adapter_place = (*place, "adapters", name)
        if inherited and name not in inherited.adapters:
            raise document.error(adapter_place, unknown("adapter", name, inherited.adapters))
        if adapter.merged and not may_be_merged:
            cause = "`merged` is for an entry of `matrix` that starts its own engine. The reference loads the adapter."
            raise document.error(adapter_place, cause)


def _check_remote_code(document: Document, file: SpecFile, entries: list[LoadedEntry]) -> None:
    """Checks that no command runs a model's own code unless the spec says so, where a reader looks for it."""
    for loaded in entries:
        if loaded.deployment and loaded.deployment.command.has("trust-remote-code") and not file.trust_remote_code:
            cause = "this command runs a model's own code, so the spec needs `trust_remote_code: true`."
            raise document.error((*loaded.place, "serve"), cause)


def _notes_on_adapters(subjects: list[SubjectSpec]) -> list[str]:
    """Returns the notes on how the adapters were found, each of them once."""
    notes = []
    for subject in subjects:
        for adapter in subject.adapters.values():
            if isinstance(adapter, Location) and adapter.note:
                notes.append(adapter.note)
    return list(dict.fromkeys(notes))


def _notes_on_empty_adapters(document: Document, matrix: list[LoadedEntry]) -> list[str]:
    """Returns a note for each entry that has `adapters: {}`, which looks as if it took the spec's adapters away.

    If the entry also has a model of its own, that is an error. It would apply the adapter to what is likely an export
    that has it already.
    """
    advice = (
        "`adapters: {}` takes no adapter away. For a checkpoint that has it merged in, "
        "write `adapters: {NAME: {merged: FOLDER}}`"
    )
    notes = []
    for loaded in matrix:
        if loaded.deployment or loaded.entry.adapters or "adapters" not in loaded.entry.model_fields_set:
            continue
        place = (*loaded.place, "adapters")
        if loaded.entry.model:
            raise document.error(place, f"{advice} in place of `model`.")
        notes.append(f"{document.where(place)}: {advice}.")
    return notes
