"""Reads and writes Ollama's Modelfile. Each instruction reaches Ollama just as the user wrote it."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lora_parity.core.errors import InputError, unknown
from lora_parity.spec.commands.invocation import MAX_COMMAND_BYTES
from lora_parity.spec.document import read_text
from lora_parity.spec.gguf.deployment import GgufDeployment, GgufServe, GgufSettings, Instruction
from lora_parity.spec.gguf.exports import Export, export_at, is_gguf

ENGINE = "ollama"
MODELFILE = "Modelfile"
_FOR_FILES = ("FROM", "ADAPTER")
_WITH_KEY = ("PARAMETER", "MESSAGE")
_INSTRUCTIONS = (*_FOR_FILES, *_WITH_KEY, "TEMPLATE", "SYSTEM", "LICENSE", "RENDERER", "PARSER", "REQUIRES")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ONLY_IN_DOCKERFILE = re.compile(r"^(RUN|CMD|COPY|ENTRYPOINT|WORKDIR|ENV|EXPOSE) ", re.MULTILINE)


def is_modelfile(path: Path) -> bool:
    """Returns whether a file is a Modelfile: by its name, or by a first instruction that no Dockerfile's follow."""
    if not os.path.isfile(path) or is_gguf(path):
        return False
    if MODELFILE.lower() in path.name.lower():
        return True
    if "dockerfile" in path.name.lower():
        return False
    text = read_text(path, MAX_COMMAND_BYTES)
    return bool(re.match(r"(\s|#.*\n)*FROM\s", text, re.IGNORECASE)) and not _ONLY_IN_DOCKERFILE.search(text)


def create_command(modelfile: str, name: str = "my-model") -> tuple[str, ...]:
    return ("ollama", "create", name, "-f", modelfile)


def read_modelfile(path: Path, words: Sequence[str]) -> GgufServe:
    """Returns what a Modelfile serves, or raises InputError. `words` are the command that creates its model."""
    exports: dict[str, Export] = {}
    instructions = []
    not_measured = []
    for line, instruction in _instructions_in(path):
        where = f"{path}:{line}"
        if instruction.name not in _FOR_FILES:
            instructions.append(instruction)
        elif instruction.name not in exports:
            exports[instruction.name] = _export_named(instruction, path.parent, where)
        elif instruction.name == "FROM":
            # A model that takes images has a second file.
            not_measured.append("the second FROM")
        else:
            raise InputError(f"{where}: this is a second ADAPTER. Ollama takes only one.")
    if "FROM" not in exports:
        raise InputError(f"{path}:1: this Modelfile has no FROM, which names the model.")
    settings = GgufSettings(instructions=tuple(instructions))
    deployment = GgufDeployment(exports["FROM"], settings=settings, words=tuple(words), not_measured=(*not_measured,))
    return GgufServe(ENGINE, f"@{path}", exports.get("ADAPTER"), deployment)


def _instructions_in(path: Path) -> Iterator[tuple[int, Instruction]]:
    """Yields each instruction with the number of its first line. A value in quotes may go on over several."""
    lines = enumerate(_LINE.findall(read_text(path, MAX_COMMAND_BYTES)), 1)
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, value = _first_word(line)
        name = name.upper()
        if name not in _INSTRUCTIONS:
            raise InputError(f"{path}:{number}: {unknown('instruction', name, _INSTRUCTIONS)}")
        key = ""
        if name in _WITH_KEY:
            key, value = _first_word(value)
        while not _is_closed(value.strip()):
            _, next_line = next(lines, (0, ""))
            if not next_line:
                raise InputError(f"{path}:{number}: the quotes after {name} are never closed.")
            value += next_line
        if not value.strip():
            raise InputError(f"{path}:{number}: {name} has no value.")
        yield number, Instruction(name, key, value.strip())


def _first_word(text: str) -> tuple[str, str]:
    """Returns a text's first word, and what follows the space after it."""
    words = [*text.split(maxsplit=1), "", ""]
    return words[0], words[1]


def _is_closed(value: str) -> bool:
    for quotes in ('"""', '"'):
        if value.startswith(quotes):
            return len(value) >= 2 * len(quotes) and value.endswith(quotes)
    return True


def _export_named(instruction: Instruction, folder: Path, where: str) -> Export:
    text = instruction.value.strip('"')
    path = Path(os.path.abspath(folder / os.path.expanduser(text)))
    is_models_name = re.fullmatch(r"[\w][\w./-]*(:[\w.-]+)?", text) and not text.lower().endswith(".gguf")
    if instruction.name == "FROM" and is_models_name and not os.path.exists(path):
        raise InputError(
            f"{where}: `{text}` is no file here, and this tool fetches no model for Ollama. If Ollama has it, "
            f"`ollama show --modelfile {text}` prints its file's path and its template. Put both into the Modelfile."
        )
    return export_at(path, text, where, may_be_folder=True)


def quoted(text: str) -> str:
    """Returns a value in the quotes that it needs."""
    return f'"""{text}"""' if "\n" in text or '"' in text else f'"{text}"'


def modelfile_text(model: str, adapter: str | None, instructions: Sequence[Instruction]) -> str:
    """Returns a Modelfile for these paths and instructions."""
    files = [Instruction("FROM", "", model)]
    if adapter:
        files.append(Instruction("ADAPTER", "", adapter))
    return "".join(f"{instruction.text}\n" for instruction in (*files, *instructions))
