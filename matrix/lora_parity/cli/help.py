"""Lays out `--help`, with the commands and their options grouped by the job that they are for."""

from collections.abc import Mapping, Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup

COMMAND_GROUPS = {
    "Check one adapter": ("check", "fix"),
    "Compare versions": ("init", "plan", "build", "run"),
    "Find what an upgrade broke": ("bisect", "isolate"),
    "Read and publish results": ("explain", "repro", "report", "watch"),
    "Look after this machine": ("doctor", "cache", "base-image", "schema"),
}
#: An option that is in none of these groups is listed last, under OTHER_OPTIONS.
OPTION_GROUPS = {
    "How it was trained": ("--model", "--trained-on", "--template-options"),
    "Your server": ("--serve", "--url", "--served-as", "--api-key-variable", "--send-template-options", "--swap"),
    "Where your server runs": ("--engine", "--python", "--image", "--programs"),
    "GGUF files": ("--export", "--quantization"),
    "Your prompts": ("--cases", "--column", "--template", "--encoding"),
    "What to search": ("--package", "--good", "--bad", "--repo", "--wheel-url", "--all", "--exhaustive", "--no-bisect"),
    "What to measure": ("--quick", "--on", "--check", "--adapter", "--merge", "--miniature", "--shard", "--fallback"),
    "This machine": ("--device", "--gpus", "--runtime", "--jobs", "--executor", "--cache-limit"),
    "Fetching": ("--refresh", "--offline"),
    "Output": ("--out", "--against", "--format", "--redact", "--keep", "--strict", "--json"),
}
OTHER_OPTIONS = "Other options"
#: A command with no more options than this has them in one list.
MOST_UNGROUPED = 6

#: What is typed, and what it is for.
HelpRow = tuple[str, str]


class CommandsByJob(TyperGroup):
    """Lists the commands under the titles of COMMAND_GROUPS."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = {}
        for title, names in COMMAND_GROUPS.items():
            sections[title] = [(name, (self.commands[name].help or "").partition("\n")[0]) for name in names]
        _write(formatter, sections)


class OptionsByJob(TyperCommand):
    """Lists a command's options under the titles of OPTION_GROUPS."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write(formatter, self.help_sections(ctx))

    def help_sections(self, ctx: Any) -> dict[str, list[HelpRow]]:
        """Returns the rows of its arguments and options, by the title that they stand under."""
        arguments = []
        options = {}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row and parameter.param_type_name == "argument":
                arguments.append(row)
            elif row:
                options[parameter.opts[0]] = row

        sections = {"Arguments": arguments}
        if len(options) <= MOST_UNGROUPED:
            return sections | {"Options": list(options.values())}
        for title, names in OPTION_GROUPS.items():
            sections[title] = [options.pop(name) for name in names if name in options]
        return sections | {OTHER_OPTIONS: list(options.values())}


def _write(formatter: Any, sections: Mapping[str, Sequence[HelpRow]]) -> None:
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)
