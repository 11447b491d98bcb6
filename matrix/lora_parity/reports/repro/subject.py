"""All that a repro folder does differently for a miniature, whose random weights it makes anew instead of fetching."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.text import printable
from lora_parity.reports.markdown import escape
from lora_parity.reports.subjects import subject_notes
from lora_parity.results.cells import Cell
from lora_parity.results.model import Matrix
from lora_parity.spec.document import read_text

#: Returns all that it takes to make a cell's miniature anew, by each file's name in the repro folder.
SubjectFiles = Callable[[Cell], dict[str, Path]]

_UNPACK = "mkdir -p model && tar -xzf model.tar.gz -C model"


@dataclass(frozen=True)
class SubjectRecipe:
    """What a repro's templates must say and do to make its model. It is empty for a model that exists already."""

    #: The folder in the repro that the model is made in.
    model_folder: str = ""
    #: The lines that make the model, in run.sh and in a Dockerfile.
    shell_lines: tuple[str, ...] = ()
    dockerfile_lines: tuple[str, ...] = ()
    #: Markdown for BUG.md: a sentence on how run.sh makes the model, and a section that describes it.
    how_made: str = ""
    section: str = ""


def files_for_subject(matrix: Matrix, cell: Cell, subject_files: SubjectFiles) -> dict[str, Path]:
    """Returns the files to copy from which the repro makes its model. A real model needs none."""
    if not matrix.subject.get("miniature"):
        return {}
    return subject_files(cell)


def subject_recipe(matrix: Matrix, adapter_config: Path | None) -> SubjectRecipe:
    """Returns how the repro makes the matrix's model. `adapter_config` is the candidate's, if the folder holds it."""
    if not matrix.subject.get("miniature"):
        return SubjectRecipe()
    return SubjectRecipe(
        model_folder="model",
        shell_lines=(f"{{ {_UNPACK}; }} || exit 2", "uv run --quiet --no-project seeded.py || exit 2"),
        dockerfile_lines=(f"RUN {_UNPACK} && uv run --no-project seeded.py",),
        how_made="It first has `seeded.py` write the random weights, from a recipe of their shapes and seeds.",
        section=_miniature_section(matrix.subject, adapter_config),
    )


def _miniature_section(subject: Mapping[str, Any], adapter_config: Path | None) -> str:
    """Returns the section of BUG.md that says how the miniature differs from the real model."""
    caveat = escape(" ".join(subject_notes(subject)))
    paragraphs = ["## Model and adapter", f"{caveat} None of the real weights are in this folder."]
    sizes = [f"{escape(name)} {real} → {small}" for name, (real, small) in subject["miniature"]["shrunk"].items()]
    if sizes:
        paragraphs.append(f"Shrunk: {', '.join(sizes)}.")
    config_lines = _config_lines(adapter_config) if adapter_config else []
    if config_lines:
        paragraphs.append("The adapter's config:")
        paragraphs.append("\n".join(f"    {line}" for line in config_lines))
    return "\n\n".join(paragraphs)


def _config_lines(adapter_config: Path) -> list[str]:
    """Returns a line for each key of an adapter's config that has a value."""
    lines = []
    for key, value in json.loads(read_text(adapter_config)).items():
        # The base model's name may be a private path.
        if value not in (None, {}, []) and key != "base_model_name_or_path":
            lines.append(printable(f"{key}: {json.dumps(value)}"))
    return lines
