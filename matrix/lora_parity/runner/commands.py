"""Starts a run's server by the command of its entry's `serve`, with this machine's files in the place of its paths."""

import dataclasses
import re
from collections.abc import Mapping

from lora_parity.envs.runtimes.base import Machine
from lora_parity.models.fetch import Source
from lora_parity.runner.devices import usable_gpu_sizes
from lora_parity.runner.gpu_needs import has_bfloat16
from lora_parity.runner.plan import Run
from lora_parity.spec.serving.command import Flag
from lora_parity.spec.serving.deployment import Deployment
from lora_parity.spec.serving.trimming import TrimmedCommand, asked_dtype, trim
from lora_parity_harness.protocol import Record, Setup

#: argparse prints this line before it exits.
_WRONG_ARGUMENT = re.compile(r"^\S.*: error: (.+)$", re.MULTILINE)
#: A traceback has one of these lines if the server failed while it loaded the adapters of its command.
_LOADING_ADAPTERS = re.compile(r"line \d+, in (init_static_loras|init_lora_(adapters|shapes))$", re.MULTILINE)
#: A run on the CPU has been tried with these flags, and a crash under them says as much as one under none.
_TRIED_ON_CPU = re.compile(
    r"lora|served-model-name|chat-template|generation-config|trust-remote-code|enforce-eager|prefix-caching|radix-cache"
)


def servers_dtype(deployment: Deployment, model: Source, machine: Machine, device: str) -> str:
    """Returns the dtype that the command names, or else the coarsest that its server may choose.

    Without a GPU it is float32, in which rounding hides no fault.
    """
    if asked := asked_dtype(deployment.command):
        return asked
    if device == "cpu":
        return "float32"
    config = model.config()
    is_float16 = "float16" in (config.get("dtype"), config.get("torch_dtype"))
    return "float16" if is_float16 or not has_bfloat16(machine) else "bfloat16"


def trimmed_command(run: Run, machine: Machine) -> TrimmedCommand | None:
    """Returns what the run can take from its entry's command, if it has one."""
    if run.deployment is None:
        return None
    usable_gpus = len(usable_gpu_sizes(machine)) if run.device == "cuda" else 0
    return trim(run.deployment, run.device, usable_gpus, run.dtype, set_by_tool=run.env)


def command_key(run: Run) -> object:
    """Returns all of the command that can change an answer, without paths. Its adapters load at the start."""
    if run.deployment is None or run.command is None:
        return None
    deployment = run.deployment
    flags = [flag.name if flag.name in deployment.files else flag.words for flag in run.command.flags]
    adapters = []
    for name, source in run.adapters.items():
        listed = deployment.listed.get(name)
        adapters.append(
            [source.key, listed and deployment.command.listing(listed.name, ""), deployment.asked_name(name)]
        )
    return [flags, adapters, _module(deployment), bool(deployment.tokenizer), _leaves_dtype_open(run)]


def with_command(setup: Setup, run: Run, adapter_folders: Mapping[str, str]) -> Setup:
    """Returns the setup with the flags of the run's command, and the names that its requests give."""
    deployment = run.deployment
    if deployment is None or run.command is None:
        return setup
    server = deployment.command.server
    command = dataclasses.replace(deployment.command, first_word=None, flags=run.command.flags)
    command = command.with_flag(Flag("served-model-name", deployment.command.model_names))
    if deployment.tokenizer:
        command = command.with_flag(Flag(server.tokenizer_flag, (setup.tokenizer,)))
    for flag, file in run.command_files.items():
        command = command.with_flag(Flag(flag, (str(file.parent if server.path_flags[flag] else file),)))

    listings = []
    served_names = {}
    for name, folder in adapter_folders.items():
        if name in deployment.listed:
            listings.append(deployment.command.listing(deployment.listed[name].name, folder))
        if asked := deployment.asked_name(name):
            served_names[folder] = asked
    if listings:
        command = command.with_flag(Flag(server.adapters_flag, tuple(listings)))
    elif not adapter_folders:
        command = command.without_lora()

    words: list[str] = []
    for kept in command.flags:
        # The harness looks for this switch by its usual name.
        words += [kept.spelling] if kept.name == "enable-lora" else kept.words
    return dataclasses.replace(
        setup,
        server_flags=words,
        server_module=_module(deployment),
        served_names=served_names,
        dtype="auto" if _leaves_dtype_open(run) else setup.dtype,
    )


def _module(deployment: Deployment) -> str | None:
    program = deployment.command.source.program
    return program[program.index("-m") + 1] if "-m" in program else None


def _leaves_dtype_open(run: Run) -> bool:
    """Returns whether the server chooses its dtype itself, as it does on a GPU unless it is told one."""
    assert run.deployment
    return run.device == "cuda" and not asked_dtype(run.deployment.command) and "dtype" not in run.variant.axes


def refused_start(run: Run, crash: Record, log: str) -> Record | None:
    """Returns a record of the server's refusal, if that is why it didn't start. It would refuse on any machine."""
    assert run.command
    if wrong_argument := _WRONG_ARGUMENT.search(log):
        message = wrong_argument[1][:300]
        if any(flag.words[0].partition("=")[0] in message or flag.name in message for flag in run.command.flags):
            return Record("unsupported", reason=f"this release refuses the command: {message}")
        return Record("skipped", reason=f"this release refuses a flag that this tool adds: {message}")
    if _LOADING_ADAPTERS.search(log):
        # How its process then ended says nothing more.
        message = crash.reason.partition(" after ")[2] if crash.reason.startswith("the process ") else ""
        return Record("unsupported", reason=f"the server doesn't start with this adapter: {message or crash.reason}")
    return None


def command_caveat(run: Run) -> str:
    """Returns the end of the sentence "It doesn't start ...", if the command was cut down, or may need a GPU."""
    if run.command is None:
        return ""
    if run.device != "cpu":
        return "without the parts of its command that were left out" if run.command.not_measured else ""
    has_untried_flag = any(not _TRIED_ON_CPU.search(flag.name) for flag in run.command.flags)
    return "with this command on the CPU" if has_untried_flag else ""
