"""Finds an environment that the user already has, as a spec or a flag names it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.core.errors import InputError

_VENV_PYTHON = "bin/python"
#: The kind of environment that is only an engine's programs. The Python packages are installed as for any run.
PROGRAMS = "programs"


@dataclass(frozen=True)
class Environment:
    """An interpreter, a Docker image, an Apptainer file or programs of the user's, into which nothing is installed."""

    #: It is python, image, apptainer or programs.
    kind: str
    #: An image's name, or an absolute path. Links are not followed, since a venv's interpreter is one.
    target: str
    #: What the user wrote.
    text: str = field(compare=False)
    #: The line of the spec, or the flag, where the user wrote it.
    where: str = field(compare=False)

    def error(self, cause: str) -> InputError:
        """Returns an error about this environment. `cause` ends the sentence, as "is not there" does."""
        return InputError(f"{self.where}: the environment `{self.text}` {cause}.")


def environment_at(kind: str, text: str, folder: Path, where: str) -> Environment:
    """Returns the environment of a known kind that `text` names. Raises InputError if its file won't do.

    A path is relative to `folder`. A venv's folder stands for its interpreter.
    """
    if kind == "image":
        return Environment(kind, text, text, where)
    path = Path(os.path.abspath(folder / os.path.expanduser(text)))
    if kind == "python" and os.path.isdir(path):
        path = path / _VENV_PYTHON
    environment = Environment(kind, str(path), text, where)
    if kind == PROGRAMS and os.path.isdir(path):
        return environment
    if not os.path.isfile(path):
        raise environment.error(f"is not there: there is no file {path}")
    if kind == "python" and not os.access(path, os.X_OK):
        raise environment.error("is not a program. Give its Python, such as .venv/bin/python")
    return environment


def environment_meant(text: str, where: str) -> Environment | None:
    """Returns the environment that `text` looks like, or None if it looks like none.

    This is for a flag that also takes a file with a list of packages. To be told from such a file, an image's name
    must have its tag or its digest.
    """
    if text.endswith(".sif"):
        return environment_at("apptainer", text, Path(), where)
    is_interpreter = re.fullmatch(r"python[\d.]*", Path(text).name) and os.access(text, os.X_OK)
    is_venv = os.path.isfile(os.path.join(text, _VENV_PYTHON))
    if is_interpreter or is_venv:
        return environment_at("python", text, Path(), where)
    if re.fullmatch(r"\w[\w./:-]*[:@][\w.:-]+", text) and not os.path.exists(text):
        return Environment("image", text, text, where)
    return None
