"""Takes apart a command of llama.cpp's server. A run is given only the flags that are listed here."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.spec.commands.invocation import MAX_COMMAND_BYTES
from lora_parity.spec.commands.writing import command_text
from lora_parity.spec.commands.written import WrittenCommand
from lora_parity.spec.document import read_text
from lora_parity.spec.gguf.deployment import GgufDeployment, GgufServe, GgufSettings
from lora_parity.spec.gguf.exports import Export, export_at
from lora_parity.spec.locations import not_found
from lora_parity.spec.serving.command import Flag, without_key

ENGINE = "llama.cpp"
PROGRAM = "llama-server"

#: The whole name of each short flag, and of the flags that have a second long name.
_ALIASES = {
    "m": "model",
    "c": "ctx-size",
    "n": "predict",
    "n-predict": "predict",
    "b": "batch-size",
    "ub": "ubatch-size",
    "fa": "flash-attn",
    "ctk": "cache-type-k",
    "ctv": "cache-type-v",
    "np": "parallel",
    "n-parallel": "parallel",
    "kvu": "kv-unified",
    "no-kvu": "no-kv-unified",
    "cb": "cont-batching",
    "nocb": "no-cont-batching",
    "ngl": "n-gpu-layers",
    "gpu-layers": "n-gpu-layers",
    "t": "threads",
    "tb": "threads-batch",
    "a": "alias",
    "s": "seed",
    "temperature": "temp",
    "l": "logit-bias",
    "sp": "special",
    "r": "reverse-prompt",
    "rea": "reasoning",
    "to": "timeout",
    "v": "verbose",
    "lv": "verbosity",
    "hf": "hf-repo",
    "hfr": "hf-repo",
    "hff": "hf-file",
    "hft": "hf-token",
    "mu": "model-url",
    "dr": "docker-repo",
    "nr": "no-repack",
    "cram": "cache-ram",
}
#: These can change an answer, and neither read nor write a file.
_PASSED_ON = re.compile(
    r"ctx-size|predict|u?batch-size|keep|swa-full|flash-attn|cache-type-[kv]|parallel|override-kv|chat-template"
    r"|(rope|yarn|dry|xtc|dynatemp|mirostat|repeat)(-[\w-]+)?|(presence|frequency)-penalty|temp|top-[kp]|min-p|typical"
    r"|samplers|seed|ignore-eos|logit-bias|special|reverse-prompt|chat-template-kwargs|reasoning(-format|-budget)?"
    r"|(no-)?(jinja|kv-unified|cont-batching|context-shift|repack|prefill-assistant|cache-prompt)|cache-reuse"
    r"|lora-init-without-apply"
)
#: No answer depends on these.
_IDLE = re.compile(
    r"host|port|alias|api-key(-file)?|api-prefix|hf-token|ssl-.*|timeout|threads.*|verbose|verbosity|log-.*|metrics"
    r"|(no-)?(webui|ui|mmap|warmup|slots|perf)|mlock|offline|props|numa|cache-ram"
)
_FOR_FILES = ("model", "lora", "lora-scaled", "chat-template-file")
_FETCHING = ("hf-repo", "hf-file", "model-url", "docker-repo")
_FLAG_WORD = re.compile(r"--?([A-Za-z][\w-]*)")
_VARIABLE = "LLAMA_ARG_"
_SWITCH_VALUES = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def read_llama_command(written: WrittenCommand, where: str) -> GgufServe:
    """Returns what the command serves, or raises InputError."""
    variables = {name: value for name, value in written.variables.items() if name.startswith(_VARIABLE)}
    flags = [without_key(flag) for flag in (*_flags_of_variables(variables), *_flags_in(written.arguments, where))]
    by_name = {flag.name: flag for flag in flags}
    for name in _FETCHING:
        if name in by_name:
            raise InputError(f"{where}: this tool fetches no GGUF file. Download it, and give it as `-m FILE`.")
    if "model" not in by_name:
        raise InputError(f"{where}: the command names no model. Give it as `-m FILE`.")

    passed_on = [flag for flag in flags if _PASSED_ON.fullmatch(flag.name)]
    for flag in (*passed_on, *(flag for flag in flags if flag.name in _FOR_FILES)):
        if "${" in " ".join(flag.values):
            raise InputError(f"{where}: {flag.spelling} has a variable that is not set. Set it, and try again.")
    others = [flag for flag in flags if flag not in passed_on and flag.name not in _FOR_FILES]
    adapter, scale = _adapter_and_scale(flags, written, where)
    settings = GgufSettings(tuple(passed_on), _template(by_name.get("chat-template-file"), written, where), scale)

    arguments = tuple(word for flag in flags for word in flag.words)
    deployment = GgufDeployment(
        model=_export(_only_value(by_name["model"], where), written, where),
        settings=settings,
        words=(*written.program, *arguments),
        other_flags=tuple(others),
        not_measured=tuple(flag.text for flag in others if not _IDLE.fullmatch(flag.name)),
    )
    unset = frozenset(name for name in written.unset if f"${{{name}}}" in " ".join(arguments))
    serve = command_text(dataclasses.replace(written, arguments=arguments, variables={}, unset=unset))
    return GgufServe(ENGINE, serve, adapter, deployment)


def _usual_name(spelling: str) -> str:
    name = spelling.replace("_", "-")
    return _ALIASES.get(name, name)


def _flags_in(words: Iterable[str], where: str) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if match := _FLAG_WORD.fullmatch(word):
            flags.append(Flag(_usual_name(match[1]), (), (word,)))
        elif word.startswith("--"):
            name = word.partition("=")[0]
            raise InputError(f"{where}: llama-server takes no `=` after {name}. Put a space there.")
        elif flags:
            last = flags[-1]
            flags[-1] = dataclasses.replace(last, values=(*last.values, word), written=(*last.written, word))
        else:
            raise InputError(f"{where}: llama-server takes no word before its flags. Give the model as `-m FILE`.")
    return flags


def _flags_of_variables(variables: Mapping[str, str]) -> list[Flag]:
    """Returns the flags that variables such as LLAMA_ARG_CTX_SIZE stand for. The command's own flags override them."""
    flags = []
    for variable, value in variables.items():
        name = _usual_name(variable.removeprefix(_VARIABLE).lower())
        is_switch = _PASSED_ON.fullmatch(f"no-{name}") or name.startswith("no-") or name == "swa-full"
        if not is_switch:
            flags.append(Flag(name, (value,)))
        elif _SWITCH_VALUES.get(value.lower(), True):
            flags.append(Flag(name))
        elif _PASSED_ON.fullmatch(f"no-{name}"):
            flags.append(Flag(f"no-{name}"))
    return flags


def _only_value(flag: Flag, where: str) -> str:
    if len(flag.values) != 1:
        raise InputError(f"{where}: {flag.spelling} takes one path.")
    return flag.values[0]


def _adapter_and_scale(flags: list[Flag], written: WrittenCommand, where: str) -> tuple[Export | None, float]:
    adapter_flags = [flag for flag in flags if flag.name in ("lora", "lora-scaled")]
    if not adapter_flags:
        return None, 1.0
    flag = adapter_flags[0]
    if len(adapter_flags) > 1 or "," in " ".join(flag.values):
        raise InputError(f"{where}: the server applies all of its adapters at once. Give a command with only one.")
    if flag.name == "lora":
        return _export(_only_value(flag, where), written, where), 1.0
    path, _, number = ":".join(flag.values).rpartition(":")
    try:
        scale = float(number)
    except ValueError:
        scale = math.nan
    if not path or not math.isfinite(scale):
        raise InputError(f"{where}: --lora-scaled takes a file and a number, as in adapter.gguf:0.5.")
    return _export(path, written, where), scale


def _path_here(text: str, written: WrittenCommand, where: str) -> Path:
    path = written.on_this_machine(text)
    if path is None:
        advice = "The answers depend on it, so put a copy here and mount that."
        raise InputError(f"{where}: the file `{text}` is only in the container. {advice}")
    return path


def _export(text: str, written: WrittenCommand, where: str) -> Export:
    return export_at(_path_here(text, written, where), text, where)


def _template(flag: Flag | None, written: WrittenCommand, where: str) -> str | None:
    if flag is None:
        return None
    text = _only_value(flag, where)
    path = _path_here(text, written, where)
    if not os.path.isfile(path):
        raise InputError(f"{where}: {not_found(path, text, 'file', in_spec=False)}")
    return read_text(path, MAX_COMMAND_BYTES)
