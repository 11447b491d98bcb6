"""A spec file, checked as far as that can be done without the network."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.errors import InputError, unknown
from lora_parity.ladder import LADDER, greedy_settings
from lora_parity.spec.cases import Case, read_cases, sample
from lora_parity.spec.document import Document, Place, read_yaml
from lora_parity.spec.locations import Location, beside, locate, not_found
from lora_parity.spec.schema import DEVICES, RUNTIMES, Adapter, Entry, SpecFile, validate
from lora_parity.spec.versions import is_range

#: The engines' own defaults differ, so a length is always passed.
DEFAULT_GENERATION = {"max_new_tokens": 32}
HF_CALLS = ("keywords", "config")


@dataclass(frozen=True)
class Synthetic:
    kind: str
    seed: int


@dataclass(frozen=True)
class Subject:
    """What is run: the spec's own values, or an entry's with its overrides."""

    model: Location
    tokenizer: Location
    adapters: dict[str, Location | Synthetic]
    generation: dict[str, Any]


@dataclass(frozen=True)
class Side:
    """The reference, or one entry of the matrix."""

    entry: Entry
    place: Place
    subject: Subject


@dataclass(frozen=True)
class Spec:
    file: SpecFile
    document: Document
    subject: Subject
    cases: list[Case]
    checks: list[str]
    #: Default checks that would apply, but can't be made.
    left_out: list[str]
    reference: Side | None
    matrix: list[Side]


def load_spec(path: Path, *, device: str | None = None, runtime: str | None = None, checks: Sequence[str] = ()) -> Spec:
    """`device`, `runtime` and `checks` take the place of the spec's own."""
    if not os.path.isfile(path):
        raise InputError(f"{path}: there is no such spec file. `lora-parity init` writes one to start from.")
    document = read_yaml(path)
    file = validate(document)
    for name, value, valid in (("device", device, DEVICES), ("runtime", runtime, RUNTIMES)):
        if value is not None:
            if value not in valid:
                raise InputError(unknown(name, value, valid))
            file = file.model_copy(update={name: value})
    for check in checks:
        if check not in LADDER:
            raise InputError(unknown("check", check, LADDER))
    file = file.model_copy(update={"checks": list(checks) or file.checks})
    subject = _subject(document, file, (), None)
    reference = _side(document, file.reference, ("reference",), subject) if file.reference else None
    matrix = [_side(document, entry, ("matrix", index), subject) for index, entry in enumerate(file.matrix)]
    if reference:
        _check_single(document, reference.entry)
    cases = beside(path, file.cases)
    if not os.path.isfile(cases):
        raise document.error(("cases",), not_found(cases, file.cases, "file"))
    settings = [side.subject.generation for side in ([reference] if reference else []) + matrix]
    chosen, left_out = _checks(document, file, settings or [subject.generation])
    return Spec(file, document, subject, sample(read_cases(cases), file.max_cases), chosen, left_out, reference, matrix)


def _subject(document: Document, given: SpecFile | Entry, place: Place, outer: Subject | None) -> Subject:
    def located(text: str, kind: str, *key: str) -> Location:
        return locate(document.path, text, document.where((*place, *key)), kind)

    def adapter(name: str, value: Adapter) -> Location | Synthetic:
        if outer and name not in outer.adapters:
            raise document.error((*place, "adapters", name), unknown("adapter", name, outer.adapters))
        if value.synthetic:
            return Synthetic(value.synthetic, value.seed)
        return located(str(value.path), "adapter", "adapters", name)

    model = outer.model if outer and not given.model else located(str(given.model), "model", "model")
    if given.tokenizer:
        tokenizer = located(given.tokenizer, "tokenizer", "tokenizer")
    else:
        tokenizer = outer.tokenizer if outer and outer.tokenizer != outer.model else model
    return Subject(
        model,
        tokenizer,
        (outer.adapters if outer else {}) | {name: adapter(name, value) for name, value in given.adapters.items()},
        (outer.generation if outer else DEFAULT_GENERATION) | (given.generation.settings() if given.generation else {}),
    )


def _side(document: Document, entry: Entry, place: Place, outer: Subject) -> Side:
    for engine, options in entry.options.items():
        if engine not in entry.engine:
            cause = f"these options are for {engine}, but this entry runs {' and '.join(entry.engine)}."
            raise document.error((*place, "options", engine), cause)
        try:
            json.dumps(options, allow_nan=False)
        except ValueError as error:
            raise document.error((*place, "options", engine), "an option can't be NaN or infinite.") from error
    for call in entry.options.get("hf", {}).get("call", []):
        if call not in HF_CALLS:
            raise document.error((*place, "options", "hf", "call"), unknown("call", str(call), HF_CALLS))
    for name in entry.force:
        if name not in entry.packages:
            cause = f"`force` takes packages that this entry pins: {unknown('package', name, entry.packages)}"
            raise document.error((*place, "force"), cause)
    return Side(entry, place, _subject(document, entry, place, outer))


def _check_single(document: Document, reference: Entry) -> None:
    for name, values in {"engine": reference.engine, **reference.named()}.items():
        if len(values) > 1 or (name.startswith("packages.") and is_range(values[0])):
            cause = f"the reference is one run, so `{name}` takes one exact value. Put the others under `matrix`."
            raise document.error(("reference", *name.split(".")), cause)


def _checks(document: Document, file: SpecFile, settings: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    samples = any(generation.get("do_sample") for generation in settings)
    if "adapter" in file.checks and not file.adapters:
        raise document.error(("checks",), "the `adapter` check needs at least one adapter under `adapters`.")
    if "generation" in file.checks and samples:
        raise document.error(("checks",), "the `generation` check compares ids, so it can't be made with `do_sample`.")
    if file.checks:
        return [check for check in LADDER if check in file.checks], []
    greedy = greedy_settings(settings[0])
    applies = {"adapter": bool(file.adapters), "generation": not samples and any(s != greedy for s in settings)}
    return [check for check in LADDER if applies.get(check, True)], ["generation"] if samples else []
