"""Writes the pages in docs/reference from the code's own commands, models and tables.

The meaning of a key is the comment that starts with `#:` above its field.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import typer
from tabulate import tabulate

from lora_parity.cli import app
from lora_parity.cli.help import COMMAND_GROUPS, OptionsByJob
from lora_parity.results import cells, findings, model, searches
from lora_parity.results.causes import CAUSES
from lora_parity.spec import schema

FOLDER = Path(__file__).resolve().parents[1] / "docs/reference"
GENERATED = "<!-- scripts/reference_pages.py writes this page. Change the code, and run `./nox -s docs`. -->"

COMMANDS_INTRODUCTION = """\
# Commands

`lora-parity COMMAND --help` prints the same as this page. [Commands and reports](../reports.md) has the exit codes,
what is written where, and the functions that do the same from Python."""

SPEC_INTRODUCTION = """\
# The keys of a spec

A spec is the YAML file that `run`, `bisect`, `isolate`, `fix` and `watch` read.
[Writing a spec](../spec.md) shows one, and explains case files and adapters.
Paths are relative to the spec. A key without a default may be left out."""
SPEC_SECTIONS = {
    "Top level": schema.SpecFile,
    "An entry": schema.Entry,
    "adapters": schema.AdapterSection,
    "cases": schema.CasesSection,
    "columns": schema.Columns,
    "environment": schema.EnvironmentSection,
    "generation": schema.Generation,
    "settings": schema.SettingsSection,
    "stress": schema.StressSection,
    "task": schema.TaskSection,
    "tolerances": schema.ToleranceSection,
}

RESULTS_INTRODUCTION = """\
# matrix.json

Every command that measures writes this file, and prints it with `--json`. Keys are only ever added. Beside these,
the top level has `format`, which is 1, and `remedy`, a copy of that of the first cell that is not the reference's.
A search adds `search`, and `probes` with the name of each probe. `isolate` adds `culprits`, each with `package`, `from`
and `to`."""
RESULT_SECTIONS = {
    "Top level": model.Matrix,
    "A cell": cells.Cell,
    "A check's finding": findings.Finding,
    "A cause": findings.Diagnosis,
    "A risk": findings.Risk,
    "A boundary": model.Boundary,
    "A pair": model.Pair,
    "A search": searches.Search,
}

CAUSES_INTRODUCTION = """\
# Causes

A *cause* says why a check doesn't agree. A report names each cause by its code, which is a heading here and the key
`code` in [matrix.json](matrix-json.md#a-cause). Several codes can share a `kind`, which scripts can rely on.
[Checks](../checks.md#causes) says what evidence each kind takes.

Words in *italics* stand for what a report fills in."""
#: These fields of a cause's text read better under other names.
PLACEHOLDERS = {"side": "one side", "sides": "the sides", "key": "a name", "ignored": "some modules"}


def table(headings, rows):
    escaped = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    padded = tabulate(escaped, headings, "github", disable_numparse=True)
    return re.sub(r"-{4,}(?=\|)", "---", re.sub(" {2,}", " ", padded))


def commands_page():
    parts = [COMMANDS_INTRODUCTION]
    commands = typer.main.get_command(app).commands
    for title, names in COMMAND_GROUPS.items():
        parts.append(f"## {title}")
        for name in names:
            parts += command_section(name, commands[name])
            for subname, subcommand in getattr(commands[name], "commands", {}).items():
                parts += command_section(f"{name} {subname}", subcommand)
    return parts


def command_section(name, command):
    summary, _, example = command.help.partition("Example: ")
    rows = []
    for section in OptionsByJob.help_sections(command, typer.Context(command)).values():
        rows += [[f"`{typed}`", meaning.replace("<", "&lt;")] for typed, meaning in section if typed != "--help"]
    parts = [f"### {name}", summary.strip(), f"```bash\n{example.strip()}\n```"]
    return [*parts, table(["argument", "meaning"], rows)] if rows else parts


def comments(owner):
    """Returns the `#:` comment of each field of a class, also of those that it inherits."""
    by_field = {}
    for base in reversed(owner.__mro__):
        if base.__module__.startswith("lora_parity"):
            for comment, name in re.findall(r"((?:^ {4}#: .*\n)+) {4}(\w+):", inspect.getsource(base), re.MULTILINE):
                by_field[name] = " ".join(line.removeprefix("    #: ") for line in comment.splitlines())
    return by_field


def spec_page():
    parts = [SPEC_INTRODUCTION]
    for title, section in SPEC_SECTIONS.items():
        meanings = comments(section)
        rows = [[f"`{name}`", default_of(field), meanings[name]] for name, field in section.model_fields.items()]
        parts += [f"## {title}", inspect.getdoc(section), table(["key", "default", "meaning"], rows)]
    return parts


def default_of(field):
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, [], {}):
        return ""
    return f"`{str(field.default).lower()}`"


def results_page():
    parts = [RESULTS_INTRODUCTION]
    for title, stored in RESULT_SECTIONS.items():
        meanings = comments(stored)
        rows = []
        for field in sorted(dataclasses.fields(stored), key=lambda field: field.name in ("code", "fields")):
            if field.name != "extra":
                key = (
                    "other keys" if field.name == stored.OTHER_KEYS else f"`{field.metadata.get('alias', field.name)}`"
                )
                rows.append([key, meanings[field.name]])
        parts += [f"## {title}", inspect.getdoc(stored), table(["key", "holds"], rows)]
    statuses = [[f"`{status}`", meaning] for status, meaning in cells.STATUS_MEANINGS.items()]
    return [
        *parts,
        "## Statuses",
        "A cell has the first of these that applies.",
        table(["status", "meaning"], statuses),
    ]


def causes_page():
    parts = [CAUSES_INTRODUCTION]
    for code, cause in sorted(CAUSES.items()):
        parts += [f"## {code}", as_sentence(cause.text)]
        if cause.advice:
            parts.append(f"**Try this:** {as_sentence(cause.advice)}")
        facts = [f"Its kind is `{cause.kind or code}`."]
        if cause.mended_by:
            facts.append("[`lora-parity fix`](../repair.md) can often mend it.")
        parts.append(" ".join(facts))
    return parts


def as_sentence(template):
    """Returns a template without its optional parts, unless it has no others, and with its fields in italics."""
    text = re.sub(r"\[[^]]*\]", "", template) or template.strip("[]")
    text = re.sub(r"(?<!\{)\{(\w+)[^{}]*\}", placeholder, text).replace("{{", "{").replace("}}", "}")
    # Within backticks, asterisks would be shown.
    text = re.sub(r"`[^`]*`", lambda code: re.sub(r"\*([\w ]+)\*", lambda name: name[1].upper(), code[0]), text)
    first_word = re.match(r"\*?[a-z]+[ ,:]", text)
    if first_word and not text.startswith(("transformers", "peft")):
        text = text.replace(first_word[0], first_word[0].title(), 1)
    return f"{text}."


def placeholder(field):
    return f"*{PLACEHOLDERS.get(field[1], field[1].replace('_', ' '))}*"


def pages():
    """Returns the text of each page, by its file's name."""
    parts_by_name = {
        "commands.md": commands_page(),
        "spec.md": spec_page(),
        "causes.md": causes_page(),
        "matrix-json.md": results_page(),
    }
    return {name: "\n\n".join([GENERATED, *parts]) + "\n" for name, parts in parts_by_name.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for page_name, page_text in pages().items():
        (FOLDER / page_name).write_text(page_text, "utf-8")
