"""Collects the pins that are read from a list of packages, whatever its format, with notes on what is skipped."""

import re
from pathlib import Path

from packaging.markers import Marker
from packaging.utils import InvalidWheelFilename
from packaging.version import InvalidVersion, Version

from lora_parity.core.errors import InputError
from lora_parity.core.packages import package_name
from lora_parity.spec.versions import GIT, PACKAGE_NAME, git_pin, same_value, wheel_parts

#: A pattern for what may be meant as a package's name. It is looser than the rule that a pin's name is held to.
NAME = r"[A-Za-z0-9][\w.-]*"
#: A pattern for the optional extras after a name, as in `vllm[audio]`.
EXTRAS = r"(?:\[[^\]]*\])?"
#: This gives the index's name for packages that conda or an engine's report calls something else.
ALIASES = {"pytorch": "torch", "flashinfer": "flashinfer-python", "multipart": "python-multipart", "zmq": "pyzmq"}
#: People list these beside packages, and the index has unrelated packages of these names.
NOT_PACKAGES = frozenset({
    "clang", "cmake", "cuda", "cudnn", "driver", "gcc", "gpu", "hip", "libc", "miopen", "neuron", "nvcc", "os",
    "platform", "python", "rocm", "ubuntu", "version",
})  # fmt: skip

NOT_FROM_AN_INDEX = "it is not installed from an index."
NO_RELEASE = "it pins no release."

#: This matches `URL`, `name @ URL`, and either of them after `-e`.
_URL_REQUIREMENT = re.compile(rf"(?:(?:-e|--editable)[\s=]*)?(?:(?P<name>{NAME}){EXTRAS}\s*@\s*)?(?P<url>\S+)")
#: These parts of a URL can hold a secret: the user with a password, and the query.
_SECRETS_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?\S*")
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}


def applies_on_linux(marker: str) -> bool:
    """Returns whether a requirement's environment marker holds on Linux. One that can't be read counts as true."""
    try:
        return Marker(marker).evaluate(_LINUX)
    except (ValueError, KeyError):
        return True


def is_python_build(build: str) -> bool:
    """Returns whether conda's build string, such as `pypi_0` or `py310_0`, is that of a Python package."""
    return re.search(r"py(pi|h|\d|_)", build) is not None


class PinCollector:
    """The pins of one file so far. A method's `where` is the place in the file that a note or an error starts with."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: A release or `git+URL@revision` for each package.
        self.pins: dict[str, str] = {}
        self._first_places: dict[str, str] = {}
        self._notes: list[str] = []
        #: The releases that were listed as a special build, like 2.0.0+cu117, or as a wheel's URL.
        self._special_builds: list[str] = []
        self._conda_only: list[str] = []

    def add(self, where: str, name: str, value: str) -> None:
        """Pins a package to a release or a commit, or notes why not. Raises InputError if it has another pin."""
        if not re.fullmatch(PACKAGE_NAME, name):
            self.skip(where, name, "it is not a package's name.")
            return
        name = ALIASES.get(name.lower(), package_name(name))
        if name in NOT_PACKAGES:
            self.skip(where, f"{name} {value}", "it is not a package.")
            return
        if not value.startswith(GIT):
            try:
                # A full stop may end the sentence that the version is in.
                version = Version(value.rstrip("."))
            except InvalidVersion:
                self.skip(where, f"{name} {value}", "it is not one release.")
                return
            if version.local:
                self._special_builds.append(f"{name} {version}")
            value = version.public
        if name not in self.pins:
            self.pins[name] = value
            self._first_places[name] = where
        elif not same_value(self.pins[name], value):
            raise InputError(f"{where}: {name} is {value} here, but {self.pins[name]} at {self._first_places[name]}.")

    def add_url(self, where: str, line: str) -> None:
        """Pins what a requirement with a URL names, if that is a commit of a named package or a wheel."""
        requirement = _URL_REQUIREMENT.fullmatch(line)
        if not requirement:
            self.skip(where, line, NO_RELEASE)
            return
        url, _, fragment = requirement["url"].partition("#")
        name = requirement["name"]
        egg = re.search(rf"egg=({NAME})", fragment)
        if egg and not name:
            name = egg[1]
        if url.startswith(GIT) and name and "subdirectory=" not in fragment:
            try:
                self.add(where, name, git_pin(url))
            except ValueError as error:
                self.skip(where, line, str(error))
        else:
            self._add_wheel(where, line, url)

    def _add_wheel(self, where: str, line: str, url: str) -> None:
        try:
            name, version = wheel_parts(url)
        except (InvalidWheelFilename, InvalidVersion):
            self.skip(where, line, "only a release or a named `git+URL@commit` can be installed.")
            return
        # `add` tells of a version with a local part itself.
        if not Version(version).local:
            self._special_builds.append(f"{name} {version}")
        self.add(where, name, version)

    def skip(self, where: str, text: str, why: str) -> None:
        """Notes that a text gives no pin. The note quotes its start, without any secret that a URL in it holds."""
        quoted = _SECRETS_IN_URL.sub("", text)[:120]
        self.note(where, f"skipped `{quoted}`: {why}")

    def skip_conda_only(self, name: str) -> None:
        """Skips a conda package that is not a Python package. All of those share one note."""
        self._conda_only.append(name)

    def note(self, where: str, text: str) -> None:
        self._notes.append(f"{where}: {text}")

    def all_notes(self) -> list[str]:
        """Returns the notes on single lines, and then those on the whole file."""
        notes = list(self._notes)
        if self._special_builds:
            notes.append(f"{self.path}: the index's own build stands in for {', '.join(self._special_builds)}.")
        if self._conda_only:
            notes.append(f"{self.path}: skipped what is not a Python package: {', '.join(self._conda_only)}.")
        return notes
