"""The spec whose run proves a repair."""

import dataclasses

from lora_parity.core.checks import in_ladder_order
from lora_parity.spec.load import LoadedEntry, Spec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.spec.schema import AdapterSection


def _given(side: LoadedEntry, name: str, files: Location | Synthetic) -> LoadedEntry:
    return dataclasses.replace(side, subject=dataclasses.replace(side.subject, adapters={name: files}, merged={}))


def with_only(spec: Spec, name: str) -> Spec:
    """Every run has the reference's adapter of that name, and the checks that show whether it is applied."""
    original = (spec.reference or spec).subject.adapters[name]
    return dataclasses.replace(
        spec,
        subject=dataclasses.replace(spec.subject, adapters={name: original}),
        reference=spec.reference and _given(spec.reference, name, original),
        matrix=[_given(side, name, original) for side in spec.matrix],
        checks=in_ladder_order({*spec.checks, "base", "adapter"}),
    )


def proof_of(
    spec: Spec, name: str, original: Location | None, new: Location, needed: dict[str, dict[str, str]], *, merge: bool
) -> Spec:
    """The reference's own stack is among the engines, which shows that the meaning in peft is the same.

    Each engine gets the options that it has in `needed`, except where its entry sets them.
    """
    assert spec.reference
    section = AdapterSection.model_validate({"merged" if merge else "path": new.text})

    def with_new(side: LoadedEntry) -> LoadedEntry:
        merged = dataclasses.replace(side.subject, adapters={}, merged={name: new})
        subject = merged if merge else _given(side, name, new).subject
        options = dict(side.entry.options)
        for engine in needed.keys() & side.entry.engine:
            options[engine] = {key: [value] for key, value in needed[engine].items()} | options.get(engine, {})
        entry = side.entry.model_copy(update={"adapters": {name: section}, "options": options})
        return dataclasses.replace(side, subject=subject, entry=entry)

    return dataclasses.replace(
        spec,
        reference=_given(spec.reference, name, original) if original else spec.reference,
        matrix=[with_new(side) for side in (spec.reference, *spec.matrix) if not side.entry.url],
    )
