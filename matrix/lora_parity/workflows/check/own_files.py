"""Writes the spec and the cases of `check` into its result folder, and never over a user's own or edited ones."""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import yaml

from lora_parity.core.errors import InputError
from lora_parity.core.files import file_digest, read_digests
from lora_parity.core.staging import recover, staging
from lora_parity.reports.checking import SPEC_NAME

CASES_NAME = "check-cases.jsonl"
#: This file holds the digest of the spec and of the cases as `check` wrote them.
MARKER = ".lora-parity-check"
HEADER = "# Written by `lora-parity check`. You may edit it for `lora-parity run`; `check` then won't replace it.\n"


def refuse_users_files(out: Path, *, writes_cases: bool) -> None:
    """Raises InputError if `check` would have to replace a file in `out` that it can't show to be its own, unedited.

    It reads only those files, so it can come before all that is slow. `writes_cases` is false if the user gave cases.
    """
    recover(out)
    names = [SPEC_NAME, CASES_NAME] if writes_cases else [SPEC_NAME]
    digests = read_digests(out / MARKER)
    _refuse(out, [name for name in names if not _is_free_or_has(out / name, digests.get(name))])


def write_spec(out: Path, spec: Mapping[str, object], cases: str | None) -> Path:
    """Writes the spec and any cases together, and returns the spec's path.

    A file is replaced only if it is byte for byte what `check` wrote, or now writes. Otherwise this raises InputError.
    """
    texts = {SPEC_NAME: HEADER + yaml.safe_dump(spec, sort_keys=False, allow_unicode=True)}
    if cases:
        texts[CASES_NAME] = cases
    with staging(out, [SPEC_NAME]) as draft:
        digests = read_digests(out / MARKER)
        users_names = []
        for name, text in texts.items():
            (draft.folder / name).write_text(text, "utf-8", "backslashreplace")
            new_digest = file_digest(draft.folder / name)
            if not _is_free_or_has(out / name, digests.get(name), new_digest):
                users_names.append(name)
            digests[name] = new_digest
        _refuse(out, users_names)
        (draft.folder / MARKER).write_text(json.dumps(digests), "utf-8")
        draft.replaced.update(out / name for name in (*texts, MARKER))
    return out / SPEC_NAME


def _is_free_or_has(path: Path, *digests: str | None) -> bool:
    """Returns whether nothing is at the path, or a file with one of the digests. A link is always the user's."""
    if not os.path.lexists(path):
        return True
    return path.is_file() and not path.is_symlink() and file_digest(path) in digests


def _refuse(out: Path, users_names: list[str]) -> None:
    """Raises the InputError that says how to go on with these files, if there are any."""
    if not users_names:
        return
    paths = " and ".join(str(out / name) for name in users_names)
    pronoun = "them" if len(users_names) > 1 else "it"
    lines = [f"{paths} may hold your own work, so `check` won't replace {pronoun}."]
    if (out / SPEC_NAME).is_file():
        lines.append(f"To run the spec there as it is: lora-parity run {shlex.quote(str(out / SPEC_NAME))}")
    if users_names == [CASES_NAME] and (out / CASES_NAME).is_file():
        lines.append(f"To check with those cases, add: --cases {shlex.quote(str(out / CASES_NAME))}")
    lines.append(f"To start anew, give another --out, or move {pronoun} away.")
    raise InputError("\n".join(lines))
