"""Knows the programs that start the engines' servers, by their words, their images and their flags."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from lora_parity.spec.commands import gaps

UNDERSTOOD = (
    "`vllm serve`, `python -m vllm.entrypoints.openai.api_server`, `sglang serve`, `python -m sglang.launch_server`, "
    "`llama-server`, and for Ollama `@Modelfile`"
)


@dataclass(frozen=True)
class ServerProgram:
    """The ways to start one engine's server."""

    #: The command that takes `serve`. It is empty if the server is a program of its own.
    command: str
    #: What may follow `python -m`.
    modules: tuple[tuple[str, ...], ...]
    #: The words that stand in where the user gives only arguments.
    usual_words: tuple[str, ...]
    #: The flags that name the model.
    model_flags: frozenset[str]
    #: Flags that the other engine doesn't have.
    telling_flags: frozenset[str]
    #: The switches that may be on by default, so that `false` in a config file must become `--no-NAME`.
    switches_on: frozenset[str] = frozenset()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VLLM = ServerProgram(
    "vllm",
    modules=(("vllm.entrypoints.openai.api_server",), ("vllm.entrypoints.cli.main", "serve")),
    usual_words=("vllm", "serve"),
    model_flags=_names("model"),
    telling_flags=_names(
        "lora-modules max-loras max-cpu-loras max-model-len gpu-memory-utilization max-num-seqs "
        "max-num-batched-tokens enforce-eager enable-auto-tool-choice enable-prefix-caching generation-config"
    ),
    switches_on=_names(
        "async-scheduling cohere-is-reasoning-model dcp-q-replicate disable-cascade-attn "
        "disable-hybrid-kv-cache-manager disable-nccl-for-dp-synchronization enable-batch-sharded-sampling "
        "enable-chunked-prefill enable-flash-late-interaction enable-log-deltas enable-prefix-caching "
        "mm-device-do-normalize scheduler-reserve-full-isl swa-bounded-replay use-tqdm-on-load"
    ),
)
SGLANG = ServerProgram(
    "sglang",
    modules=(("sglang.launch_server",),),
    usual_words=("python3", "-m", "sglang.launch_server"),
    model_flags=_names("model-path model"),
    telling_flags=_names(
        "model-path lora-paths max-loras-per-batch lora-backend mem-fraction-static tp-size context-length "
        "chunked-prefill-size max-running-requests disable-radix-cache disable-cuda-graph"
    ),
)
LLAMA_SERVER = ServerProgram(
    "",
    modules=(),
    usual_words=("llama-server",),
    model_flags=_names("model"),
    telling_flags=_names("ctx-size n-gpu-layers lora lora-scaled jinja chat-template-file"),
)
_SERVERS = (VLLM, SGLANG, LLAMA_SERVER)

_PYTHON = re.compile(r"python[0-9.]*")
#: The last part of the name of an image whose entry point is vLLM's server, or that holds nothing else to run.
_VLLM_IMAGE = re.compile(r"vllm(-(openai|cpu|rocm|tpu|xpu)[\w.-]*|-[\w-]*release-repo)?")
#: llama.cpp's other images have other entry points.
_LLAMA_SERVER_IMAGE = re.compile(r"llama\.cpp:server")


def program_name(word: str) -> str:
    """Returns the name of a program without its folder."""
    return PurePosixPath(word).name


def is_python(word: str) -> bool:
    """Returns whether a word names a Python interpreter."""
    return _PYTHON.fullmatch(program_name(word)) is not None


def server_started_by(words: Sequence[str]) -> tuple[ServerProgram, int] | None:
    """Returns the server that a command starts and how many of its words are the program, or None for any other."""
    if (program_name(words[0]),) == LLAMA_SERVER.usual_words:
        return LLAMA_SERVER, 1
    for server in _SERVERS:
        if server.command and program_name(words[0]) == server.command and tuple(words[1:2]) == ("serve",):
            return server, 2
    if not is_python(words[0]) and not gaps.is_gap(words[0]):
        return None
    position = 1
    while position < len(words) and words[position].startswith("-") and words[position] not in ("-m", "-c"):
        position += 2 if words[position] in ("-X", "-W") else 1
    for server in _SERVERS:
        for module in server.modules:
            end = position + 1 + len(module)
            if tuple(words[position:end]) == ("-m", *module):
                return server, end
    return None


def flag_name(word: str) -> str:
    """Returns `max-loras` for `--max_loras=2`, and `a` for `--a.b`. It is empty for a word that is no long flag."""
    match = re.match(r"--([\w-]+)", word)
    return match[1].replace("_", "-") if match else ""


def server_taking(arguments: Iterable[str]) -> ServerProgram | None:
    """Returns the server that some of the flags belong to, or None if they fit both or neither."""
    flags = {flag_name(argument) for argument in arguments}
    servers = [server for server in _SERVERS if flags & server.telling_flags]
    return servers[0] if len(servers) == 1 else None


def server_of_image(image: str) -> ServerProgram | None:
    """Returns the server that an image starts, if its name says so."""
    last_part = image.partition("@")[0].rpartition("/")[2]
    if _LLAMA_SERVER_IMAGE.match(last_part):
        return LLAMA_SERVER
    return VLLM if _VLLM_IMAGE.fullmatch(last_part.partition(":")[0]) else None


def is_vllms_own_image(image: str) -> bool:
    """Returns whether an image is the one that vLLM publishes, whose entry point and working folder are known."""
    return re.fullmatch(r"(docker\.io/)?vllm/vllm-openai([:@].*)?", image) is not None


def image_workdir(image: str) -> str:
    """Returns the working folder of an image, or "." if that is not known."""
    return "/vllm-workspace" if is_vllms_own_image(image) else "."
