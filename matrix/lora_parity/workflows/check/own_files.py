"""Writes the spec and the cases of `check` into its result folder."""

from collections.abc import Mapping
from pathlib import Path

import yaml

from lora_parity.core.errors import InputError
from lora_parity.core.files import write_text
from lora_parity.reports.checking import SPEC_NAME

CASES_NAME = "check-cases.jsonl"
HEADER = "# Written by `lora-parity check`, which replaces this file unless you remove this line.\n"


def write_spec(out: Path, spec: Mapping[str, object], cases: str | None) -> Path:
    """Writes the spec and any cases, and returns the spec's path. A spec that the user took over is not replaced."""
    path = out / SPEC_NAME
    if path.exists() and not path.read_bytes().startswith(HEADER.encode()):
        raise InputError(f"{path} is now yours, and is not replaced. Use `lora-parity run` on it, or another --out.")
    if cases:
        write_text(out / CASES_NAME, cases)
    write_text(path, HEADER + yaml.safe_dump(spec, sort_keys=False, allow_unicode=True))
    return path
