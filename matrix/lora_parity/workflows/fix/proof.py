"""Makes the spec whose run proves a repair."""

import dataclasses

from lora_parity.core.checks import in_ladder_order
from lora_parity.spec.load import LoadedEntry, Spec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.spec.schema import AdapterSection


def with_only_adapter(spec: Spec, name: str) -> Spec:
    """Returns the spec with only the reference's adapter of that name, and with the checks that show it is applied."""
    original = (spec.reference or spec).subject.adapters[name]
    return dataclasses.replace(
        spec,
        subject=dataclasses.replace(spec.subject, adapters={name: original}),
        reference=_with_adapter(spec.reference, name, original) if spec.reference else None,
        matrix=[_with_adapter(loaded_entry, name, original) for loaded_entry in spec.matrix],
        checks=in_ladder_order({*spec.checks, "base", "adapter"}),
    )


def proof_spec(
    spec: Spec,
    name: str,
    mended_original: Location | None,
    new_files: Location,
    needed_options: dict[str, dict[str, str]],
    *,
    merge: bool,
) -> Spec:
    """Returns the spec in which the reference has the original adapter, and every engine has the new files.

    The reference's own stack is among those engines, which shows that the meaning in peft is the same. Running servers
    are left out, since they can't be given files. If there is a `mended_original`, the reference has that.
    """
    assert spec.reference
    reference = spec.reference
    if mended_original:
        reference = _with_adapter(reference, name, mended_original)
    matrix = []
    for loaded_entry in (spec.reference, *spec.matrix):
        if not loaded_entry.entry.url:
            with_files = _with_new_files(loaded_entry, name, new_files, merge=merge)
            matrix.append(_with_options(with_files, needed_options))
    return dataclasses.replace(spec, reference=reference, matrix=matrix)


def _with_adapter(loaded_entry: LoadedEntry, name: str, files: Location | Synthetic) -> LoadedEntry:
    """Returns the entry with these files as its only adapter."""
    subject = dataclasses.replace(loaded_entry.subject, adapters={name: files}, merged={})
    return dataclasses.replace(loaded_entry, subject=subject)


def _with_new_files(loaded_entry: LoadedEntry, name: str, files: Location, *, merge: bool) -> LoadedEntry:
    """Returns the entry as if the spec gave it these files: as its adapter, or with `merge` as a merged checkpoint."""
    if merge:
        section = AdapterSection.model_validate({"merged": files.text})
        subject = dataclasses.replace(loaded_entry.subject, adapters={}, merged={name: files})
    else:
        section = AdapterSection.model_validate({"path": files.text})
        subject = _with_adapter(loaded_entry, name, files).subject
    entry = loaded_entry.entry.model_copy(update={"adapters": {name: section}})
    return dataclasses.replace(loaded_entry, subject=subject, entry=entry)


def _with_options(loaded_entry: LoadedEntry, needed_options: dict[str, dict[str, str]]) -> LoadedEntry:
    """Returns the entry with the options that each of its engines needs, except those that it sets itself."""
    options = dict(loaded_entry.entry.options)
    for engine in needed_options.keys() & loaded_entry.entry.engine:
        # Each option of an entry is an axis, and so a list of values.
        defaults = {option: [value] for option, value in needed_options[engine].items()}
        options[engine] = defaults | options.get(engine, {})
    return dataclasses.replace(loaded_entry, entry=loaded_entry.entry.model_copy(update={"options": options}))
