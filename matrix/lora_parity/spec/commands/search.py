"""Follows scripts, wrappers and containers down to the programs that they start, and picks out the server."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lora_parity.core.errors import InputError
from lora_parity.core.text import some
from lora_parity.spec.commands import gaps, programs
from lora_parity.spec.commands.containers import RUNNERS, ContainerStart, docker_run_arguments, read_docker_run
from lora_parity.spec.commands.invocation import Invocation, TextBudget
from lora_parity.spec.commands.programs import UNDERSTOOD, ServerProgram, program_name
from lora_parity.spec.commands.shell import VARIABLE_NAME, ScriptWalk
from lora_parity.spec.commands.written import Container

_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
#: Programs that start the command in their later words.
_WRAPPERS = {
    *("exec", "nohup", "env", "sudo", "time", "timeout", "nice", "setsid", "stdbuf", "numactl", "taskset", "srun"),
    *("uv", "uvx", "poetry", "pipenv", "pixi", "conda", "mamba", "micromamba", "tini", "dumb-init"),
}
#: How many words a wrapper's own options may take.
_MAX_WRAPPER_WORDS = 200
_FOLDER_OPTIONS = ("--chdir", "--directory", "--cwd")
#: Programs that run a command among other files than this machine's.
_REMOTE_RUNNERS = (*RUNNERS, "ssh", "kubectl", "apptainer", "singularity")
_OTHER_SERVERS = ("ollama", "text-generation-launcher", "lmdeploy", "trtllm-serve")


@dataclass(frozen=True)
class ServerStart:
    """An invocation that starts a server."""

    invocation: Invocation
    server: ServerProgram
    #: How many of the words are the program.
    program_length: int


class ServerSearch:
    """Collects the servers that a user's command starts."""

    def __init__(self, budget: TextBudget) -> None:
        self._budget = budget
        self.servers: list[ServerStart] = []
        #: Why some command could not be followed. That matters only if no server is found.
        self.obstacles: list[str] = []

    def shell(self, invocation: Invocation) -> ScriptWalk:
        """Returns a shell whose programs this search follows. The invocation's words are `$0`, `$1` and so on."""
        return ScriptWalk(invocation, self._budget, self.follow)

    def only_server(self, where: str) -> ServerStart:
        """Returns the one server, or raises InputError."""
        if not self.servers and self.obstacles:
            raise InputError(self.obstacles[0])
        if not self.servers:
            raise InputError(
                f"{where}: this starts no server that is understood. Those are {UNDERSTOOD}. "
                "Give the command, or `@PATH` of a shell script, a Compose file, a manifest or a config file."
            )
        for start in self.servers:
            if start.invocation.is_conditional:
                raise InputError(
                    f"{start.invocation.where}: the server is started under a condition, in a loop or in a function, "
                    "so its command is ambiguous. Give the one command that you mean."
                )
        if len(self.servers) > 1:
            places = list(dict.fromkeys(start.invocation.where for start in self.servers))
            listing = f", at {some(places, 3)}" if len(places) > 1 else ""
            raise InputError(f"{where}: this starts {len(self.servers)} servers{listing}. Give only the one to judge.")
        return self.servers[0]

    def follow(self, invocation: Invocation) -> None:
        """Notes the invocation if it starts a server, or looks at what it starts in turn."""
        words = invocation.words
        if not words:
            return
        name = program_name(words[0])
        docker_arguments = docker_run_arguments(words)
        if started := programs.server_started_by(words):
            self.servers.append(ServerStart(invocation, *started))
        elif docker_arguments is not None:
            self._follow_docker(docker_arguments, invocation)
        elif name in _SHELLS:
            self._follow_shell(invocation)
        elif name in _WRAPPERS:
            self.follow(_unwrapped(invocation))
        elif name.endswith(".sh"):
            self._follow_script(invocation)
        elif programs.flag_name(words[0]) and self.servers:
            raise InputError(
                f"{invocation.where}: a line starts with a flag, which a shell would not give to the server. "
                "End the line before it with a backslash, and put no comment or empty line between them."
            )
        elif name in _OTHER_SERVERS:
            self.obstacles.append(f"{invocation.where}: `{name}` can't be judged. These are understood: {UNDERSTOOD}.")
        elif gaps.has_gap(name) and len(words) > 1:
            self.obstacles.append(gaps.explanation(name, invocation.where))

    def follow_container(self, start: ContainerStart) -> None:
        """Looks at what a container starts."""
        entrypoint = start.entrypoint
        if entrypoint is None:
            entrypoint = self._entrypoint_of_image(start)
        if entrypoint is None:
            return
        invocation = Invocation(
            words=(*entrypoint, *start.arguments),
            where=start.where,
            folder=gaps.joined_path(programs.image_workdir(start.image), start.workdir),
            variables=start.variables,
            has_hidden_variables=start.has_hidden_variables,
            container=Container(start.image, start.mounts),
            host_folder=start.host_folder,
            files=start.files,
            written_files=start.written_files,
            is_conditional=start.is_conditional,
        )
        self.follow(invocation)

    def _entrypoint_of_image(self, start: ContainerStart) -> list[str] | None:
        """Returns the words that the image puts before the arguments, or None if its name and the flags don't tell."""
        arguments = start.arguments
        first = arguments[0] if arguments else ""
        names_program = bool(arguments) and (_can_be_followed(arguments) or programs.is_python(first))
        if programs.is_vllms_own_image(start.image) and (names_program or first == "serve"):
            self.obstacles.append(
                f"{start.where}: this image starts vLLM's server itself, and would take the command for the server's "
                "arguments. Give only the arguments, or set the entry point, here and where you serve."
            )
            return None
        if names_program:
            return []
        server = programs.server_of_image(start.image)
        # A model is a path or a name on the hub. A bare word is more likely a program, which may take the same flags.
        may_be_model = "/" in first and not re.search(r"/bin/|\.py$", first)
        may_be_arguments = first.startswith("-") or first == "serve" or may_be_model
        if server is None and may_be_arguments:
            server = programs.server_taking(arguments)
        if server is not None:
            return [server.command] if first == "serve" and server.command else list(server.usual_words)
        if may_be_arguments:
            self.obstacles.append(
                f"{start.where}: neither the image's name nor the flags say whether this container runs vLLM or "
                f"SGLang. Write out its entry point. These are understood: {UNDERSTOOD}."
            )
        return None

    def _follow_docker(self, arguments: Sequence[str], docker: Invocation) -> None:
        try:
            start = read_docker_run(arguments, docker)
        except InputError as error:
            # It may be some other container that the script starts.
            self.obstacles.append(str(error))
            return
        self.follow_container(start)

    def _follow_shell(self, invocation: Invocation) -> None:
        """Follows `bash -c TEXT` or `bash FILE`."""
        words = list(invocation.words[1:])
        has_text = False
        while words and re.fullmatch(r"[-+][\w-]*", words[0]):
            option = words.pop(0)
            if not option.startswith("--"):
                has_text = has_text or "c" in option
                if option.endswith(("o", "O")):
                    del words[:1]
        if words and has_text:
            self.shell(replace(invocation, words=tuple(words[1:]))).read_text(words[0])
        elif words:
            self._follow_script(replace(invocation, words=tuple(words)))

    def _follow_script(self, invocation: Invocation) -> None:
        if file := invocation.file(invocation.words[0]):
            self.shell(invocation).read_file(file)
        else:
            self.obstacles.append(
                f"{invocation.where}: this runs a script that is not on this machine. Give the command that is in it."
            )


def _can_be_followed(words: Sequence[str]) -> bool:
    """Returns whether the words start a server, or a program that `follow` can look into."""
    name = program_name(words[0])
    if name in _SHELLS or name in _WRAPPERS or name in _OTHER_SERVERS or name.endswith(".sh"):
        return not words[0].startswith("-") and "=" not in words[0]
    return programs.server_started_by(words) is not None or docker_run_arguments(words) is not None


def _unwrapped(wrapper: Invocation) -> Invocation:
    """Returns the command that a wrapper starts. It has no words if it is none that can be followed.

    Wrappers have too many options to list, so the command is taken to start at the first word that could start one.
    """
    words = wrapper.words
    name = program_name(words[0])
    variables = dict(wrapper.variables)
    folder = wrapper.folder
    for position in range(1, min(len(words), _MAX_WRAPPER_WORDS)):
        previous = words[position - 1]
        word = words[position]
        key, equals, value = word.partition("=")
        if previous in _FOLDER_OPTIONS or (name, previous) in (("env", "-C"), ("srun", "-D"), ("sudo", "-D")):
            folder = gaps.joined_path(folder, word)
        elif equals and key in _FOLDER_OPTIONS:
            folder = gaps.joined_path(folder, value)
        elif name == "env" and word == "-i":
            variables.clear()
        elif name == "env" and previous in ("-u", "--unset"):
            variables.pop(word, None)
        elif name in ("env", "sudo") and equals and VARIABLE_NAME.fullmatch(key):
            variables[key] = value
        elif _can_be_followed(words[position:]) or program_name(word) in _REMOTE_RUNNERS:
            return replace(wrapper, words=words[position:], variables=variables, folder=folder)
    return replace(wrapper, words=())
