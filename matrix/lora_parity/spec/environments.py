"""Where a spec, or a flag, says that an environment of the user's is."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.core.errors import InputError


@dataclass(frozen=True)
class Environment:
    #: python, image or apptainer.
    kind: str
    #: An image's name, or an absolute path. Links are not followed, since a venv's interpreter is one.
    target: str
    #: As it was given, and where.
    text: str = field(compare=False)
    where: str = field(compare=False)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: the environment `{self.text}` {cause}.")


def environment_at(kind: str, text: str, folder: Path, where: str) -> Environment:
    """A path is relative to `folder`. A venv's own folder stands for its interpreter."""
    if kind == "image":
        return Environment(kind, text, text, where)
    path = Path(os.path.abspath(folder / os.path.expanduser(text)))
    path = path / "bin/python" if kind == "python" and os.path.isdir(path) else path
    found = Environment(kind, str(path), text, where)
    if not os.path.isfile(path):
        raise found.error(f"is not there: there is no file {path}")
    if kind == "python" and not os.access(path, os.X_OK):
        raise found.error("is not a program. Give its Python, such as .venv/bin/python")
    return found


def environment_meant(text: str, where: str) -> Environment | None:
    """For a flag that also takes a list of packages. An image's name must have its tag, or its digest."""
    if text.endswith(".sif"):
        return environment_at("apptainer", text, Path(), where)
    is_python = re.fullmatch(r"python[\d.]*", Path(text).name) and os.access(text, os.X_OK)
    if is_python or os.path.isfile(os.path.join(text, "bin/python")):
        return environment_at("python", text, Path(), where)
    is_image = re.fullmatch(r"\w[\w./:-]*[:@][\w.:-]+", text) and not os.path.exists(text)
    return Environment("image", text, text, where) if is_image else None
