"""Writes a server's command as one line of shell."""

import csv
import io
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from lora_parity.spec.commands.written import Container, WrittenCommand


def command_text(command: WrittenCommand) -> str:
    """Returns one line of shell that `read_command` reads back into an equal command, anywhere.

    It starts with `unset NAME` for the variables without a value, so that no later environment fills them in.
    """
    steps = []
    if command.unset:
        steps.append(" ".join(["unset", *sorted(command.unset)]))
    steps.append(f"cd {_quoted(str(command.folder), command.unset)}")
    if command.container is None:
        assignments = [f"{name}={_quoted(value, command.unset)}" for name, value in command.variables.items()]
        words = [*command.program, *command.arguments]
    else:
        assignments = []
        words = _docker_run(command, command.container)
    quoted_words = [_quoted(word, command.unset) for word in words]
    # Without quotes, a program whose path holds `=` would be an assignment.
    quoted_words[0] = re.sub(r"^(\w+\+?)=", r"\1'='", quoted_words[0])
    steps.append(" ".join([*assignments, *quoted_words]))
    return " && ".join(steps)


def _docker_run(command: WrittenCommand, container: Container) -> list[str]:
    words = ["docker", "run"]
    for target, source in container.mounts.items():
        words.extend(_mount_option(source, target))
    if container.workdir is not None:
        words.extend(["-w", container.workdir])
    for name, value in command.variables.items():
        words.extend(["-e", f"{name}={value}"])
    words.extend(["--entrypoint", command.program[0]])
    if container.image.startswith(("$", "-")):
        words.append("--")
    return [*words, container.image, *command.program[1:], *command.arguments]


def _mount_option(source: Path, target: str) -> list[str]:
    if ":" not in f"{source}{target}":
        return ["-v", f"{source}:{target}"]
    row = io.StringIO()
    csv.writer(row).writerow(["type=bind", f"source={source}", f"target={target}"])
    return ["--mount", row.getvalue().removesuffix("\r\n")]


def _quoted(word: str, unset: Collection[str]) -> str:
    """Returns a word for a shell, in which only the unset variables are still variables."""
    pieces = []
    literal = ""
    for piece in re.split(r"(\$\{\w+\})", word):
        if piece.startswith("${") and piece.endswith("}") and piece[2:-1] in unset:
            if literal:
                pieces.append(_quoted_literal(literal))
            pieces.append(f'"{piece}"')
            literal = ""
        else:
            literal += piece
    if literal or not pieces:
        pieces.append(_quoted_literal(literal))
    return "".join(pieces)


def _quoted_literal(text: str) -> str:
    """Returns text in quotes if it needs them, with line ends and other control characters as escapes."""
    controls = r"\x00-\x1f\x7f-\x9f\u2028\u2029"
    if not re.search(f"[{controls}]", text):
        return shlex.quote(text)
    escaped = re.sub(rf"[{controls}'\\]", _escape, text)
    return f"$'{escaped}'"


def _escape(match: re.Match[str]) -> str:
    named = {"\n": r"\n", "\t": r"\t", "'": r"\'", "\\": r"\\"}
    return named.get(match[0], f"\\u{ord(match[0]):04x}")
