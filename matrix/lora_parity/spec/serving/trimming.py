"""Sorts a command's flags into those that a run on this machine can be given, and those that it is measured without."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from lora_parity.core.servers import ADDRESS_FLAGS, NEVER_RUN_FLAGS, PLUGIN_FLAGS, WITH_SEVERAL_GPUS_FLAGS
from lora_parity.spec.serving.command import Flag, ServerCommand
from lora_parity.spec.serving.deployment import DTYPES, Deployment
from lora_parity.spec.serving.variables import SECRET, split_variables

#: A run on the CPU has these in any case.
_SET_ON_CPU = ("disable-cuda-graph", "disable-decode-cuda-graph", "disable-prefill-cuda-graph")


@dataclass(frozen=True)
class TrimmedCommand:
    """What a run takes from a command, beside its model, tokenizer and adapters."""

    flags: tuple[Flag, ...]
    variables: dict[str, str]
    #: The parts that it is measured without, as they are written.
    not_measured: tuple[str, ...]


def asked_dtype(command: ServerCommand) -> str | None:
    """Returns the dtype that a command names, or None if it leaves that to the server."""
    return DTYPES.get(command.value("dtype") or "")


def trim(
    deployment: Deployment, device: str, usable_gpus: int, dtype: str, set_by_tool: Collection[str]
) -> TrimmedCommand:
    """Returns what a run on this device and in this dtype can be given. `set_by_tool` names variables."""
    command = deployment.command
    server = command.server
    has_enough_gpus = gpus_taken(command, usable_gpus) == _gpus_asked_for(command)

    kept = []
    left_out = []
    for flag in command.flags:
        is_idle_on_cpu = device == "cpu" and (flag.name in _SET_ON_CPU or flag.words[-1] in ("auto", "cpu"))
        is_for_gpu = device == "cpu" and re.search(server.gpu_flags, flag.name)
        if flag.name == "dtype" and asked_dtype(command) not in (None, dtype):
            left_out.append(flag.text)
        elif (
            flag.name in server.settled_flags
            or re.search(ADDRESS_FLAGS, flag.name)
            or (is_for_gpu and is_idle_on_cpu)
            or (flag.name in server.parallel_flags and flag.values == ("1",))
        ):
            continue
        elif is_for_gpu or not _can_be_run(deployment, flag, has_enough_gpus=has_enough_gpus):
            left_out.append(flag.text)
        else:
            kept.append(flag)

    unmatched = [adapter.written for adapter in command.adapters if adapter not in deployment.listed.values()]
    if unmatched:
        left_out.append(Flag(server.adapters_flag, tuple(unmatched)).text)
    for path, stand_in in deployment.stand_ins.items():
        left_out.append(f"{path}, for which {stand_in.text} stood in")

    variables, variables_left_out = split_variables(command.source.variables, device)
    for name in variables.keys() & set(set_by_tool):
        variables_left_out.append(f"{name}={variables.pop(name)}")
    not_measured = (*left_out, *sorted(variables_left_out))
    return TrimmedCommand(tuple(kept), variables, not_measured)


def gpus_taken(command: ServerCommand, usable_gpus: int) -> int:
    """Returns the number of GPUs that the command asks for if there are so many, and else 1."""
    asked_for = _gpus_asked_for(command)
    return asked_for if asked_for <= usable_gpus else 1


def _gpus_asked_for(command: ServerCommand) -> int:
    sizes = [command.value(flag) or "1" for flag in command.server.parallel_flags]
    return math.prod(int(size) for size in sizes if size.isdecimal())


def _can_be_run(deployment: Deployment, flag: Flag, *, has_enough_gpus: bool) -> bool:
    """Returns whether the flag's value is known, this machine has what it asks for, and it keeps to this machine."""
    command = deployment.command
    if flag.name in deployment.files or flag.name == "served-model-name":
        return True
    unknown_words = [SECRET, *(f"${{{name}}}" for name in command.source.unset)]
    if any(word in value for word in unknown_words for value in flag.values):
        return False
    if flag.name in command.server.parallel_flags:
        return has_enough_gpus
    if re.search(WITH_SEVERAL_GPUS_FLAGS, flag.name) and not has_enough_gpus:
        return False
    if any(command.has(plugin) and flag.name in users for plugin, users in PLUGIN_FLAGS.items()):
        return False
    # What a short flag does is known only if the table has its long name.
    is_unknown_short_flag = flag.words[0].partition("=")[0] == f"-{flag.name}"
    return not is_unknown_short_flag and not re.search(NEVER_RUN_FLAGS, flag.name)
