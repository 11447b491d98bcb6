"""Makes the command that runs one of the harness's programs in an Apptainer image."""

from pathlib import Path

from lora_parity.envs.runtimes.base import BindMount, Launch

#: Takes a PYTHONPATH to put before the image's own, and then the arguments of `env`: variables, and a command.
START_SCRIPT = 'PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}" exec env "$@"'


def in_apptainer(
    image: str, launch: Launch, command: list[str], variables: dict[str, str], temporary_folder: str
) -> list[str]:
    """Returns the command that runs `command` inside the image, with these variables and the launch's mounts.

    Apptainer would split a variable's value at commas, and keeps HOME for itself, so `env` sets them inside.
    """
    flags = ["--cleanenv", "--no-home", "--no-privs"]
    if launch.gpu:
        flags.append("--nv")
    temporary = Path(temporary_folder)
    mounts = [*launch.mounts(), BindMount(temporary, temporary, read_only=False)]
    flags += [_mount_flag(mount) for mount in mounts]
    assignments = [f"{name}={value}" for name, value in variables.items() if name != "PYTHONPATH"]
    inside = ["sh", "-c", START_SCRIPT, variables["PYTHONPATH"], *assignments, *command]
    return ["apptainer", "exec", *flags, image, *inside]


def _mount_flag(mount: BindMount) -> str:
    fields = ["type=bind", _quoted(f"src={mount.source}"), _quoted(f"dst={mount.target}")]
    if mount.read_only:
        fields.append("ro")
    return "--mount=" + ",".join(fields)


def _quoted(field: str) -> str:
    """Returns a field in quotes as in CSV, which is how Apptainer reads a mount. A path may have commas in it."""
    escaped = field.replace('"', '""')
    return f'"{escaped}"'
