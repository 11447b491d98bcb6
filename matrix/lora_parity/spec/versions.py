"""Reads versions, commits and addresses as people write them.

The functions that check a value return it in its usual spelling, or raise ValueError with a message for the user.
"""

import contextlib
import re
from urllib.parse import unquote

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

#: A package's value that starts with this is a commit, as in `git+URL@commit`.
GIT = "git+"
#: In a lock's text, this starts the pin of a server or a converter. To pip, the line is a comment.
NOT_FOR_PIP = "# Not for pip: "
#: A pattern for the name of a Python package.
PACKAGE_NAME = r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?"


def is_range(text: str) -> bool:
    """Returns whether a value from `release_or_range` is a range, and not one release or commit."""
    return not text[0].isdigit() and not text.startswith(GIT)


def check_address(url: str) -> str:
    """Checks the address of a repository or an index. It may hold no secret, since it is written into results."""
    if not re.match(r"(https?|ssh|git|file)://", url):
        raise ValueError("the address must start with https://, http://, ssh://, git:// or file://.")
    if re.match(r"https?://[^/]*@|\w+://[^/@]*:[^/@]*@", url):
        raise ValueError("the address holds a user name or token. Leave it to a credential helper or to ~/.netrc.")
    return url


def web_address(url: str) -> str:
    """Checks the address of an index, a wheel or a server."""
    if not re.fullmatch(r"https?://[^\s?#]+|file:///[^\s?#]+", url):
        raise ValueError("the address must start with https://, http:// or file:///, and have no space, ? or #.")
    return check_address(url)


def wheel_parts(url: str) -> tuple[str, str]:
    """Returns the package and the version that the file name in a wheel's address tells."""
    file_name = unquote(url.rpartition("/")[2])
    package, version, _build, _tags = parse_wheel_filename(file_name)
    return package, str(version)


def wheel_address(url: str) -> str:
    """Checks the address of a wheel, which may have `{cuda}` in it."""
    # Any version of CUDA will do to check the file's name.
    example = with_cuda(web_address(url), "10.0")
    try:
        wheel_parts(example)
    except InvalidWheelFilename as error:
        raise ValueError(f"the address must end in a wheel's own file name: {error}.") from error
    return url


def with_cuda(address: str, cuda: str) -> str:
    """Returns the address with the tag of a CUDA version in place of `{cuda}`."""
    return address.replace("{cuda}", cuda_tag(cuda))


def cuda_tag(cuda: str) -> str:
    """Returns a CUDA version as wheels and indexes spell it, such as cu129 for 12.9."""
    return f"cu{cuda.replace('.', '')}"


def git_parts(text: str) -> tuple[str, str]:
    """Returns the URL and the revision of `git+URL@revision`."""
    url, _, revision = text.removeprefix(GIT).rpartition("@")
    return url, revision


def git_pin(text: str) -> str:
    """Checks a value of the form `git+URL@revision`."""
    url, revision = git_parts(text)
    if not re.match(r"\w+://[^/]*/.", url) or not re.fullmatch(r"\w[\w./+~^-]*", revision):
        raise ValueError("a commit is pinned as `git+URL@commit`, with `git+file:///PATH@commit` for a folder.")
    check_address(url)
    return text


def requirement(package: str, value: str) -> str:
    """Returns the requirement with which pip installs one release or commit of a package."""
    if value.startswith(GIT):
        return f"{package} @ {value}"
    return f"{package}=={value}"


def short_label(value: str) -> str:
    """Returns a package's value for a label. A commit loses its URL, and a whole hash is cut to 12 digits."""
    if not value.startswith(GIT):
        return value
    _url, revision = git_parts(value)
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision[:12]
    return revision


def release_or_range(text: str) -> str:
    """Checks a package's value in a spec, which is a release, a range of releases or a commit."""
    text = text.strip()
    if text.startswith(GIT):
        return git_pin(text)
    with contextlib.suppress(InvalidVersion):
        return str(Version(text.removeprefix("==")))
    is_bare_wildcard = re.fullmatch(r"[\d.]+\*", text)
    with contextlib.suppress(InvalidSpecifier):
        specifiers = SpecifierSet(f"=={text}" if is_bare_wildcard else text)
        if len(specifiers) > 0:
            return str(specifiers)
    raise ValueError(f'`{text}` is neither a release, like 4.36.0, nor a range, like ">=4.35,<4.37".')


def python_version(text: str) -> str:
    """Checks a version of Python."""
    match = re.fullmatch(r"3\.(?P<minor>\d+)", text)
    if not match or int(match["minor"]) < 9:
        raise ValueError(f"`{text}` is not a Python from 3.9 on. Give two numbers, like 3.11.")
    return text


def cuda_version(text: str) -> str:
    """Checks a version of CUDA. It returns 12.9 for each of 12.9, 12.9.1 and cu129."""
    match = re.fullmatch(r"(\d\d)\.(\d)(?:\.\d+)?", text) or re.fullmatch(r"cu(\d\d)(\d)", text)
    if not match:
        raise ValueError(f"`{text}` is not a CUDA version. Give two numbers, like 12.9.")
    major, minor = match.groups()
    return f"{major}.{minor}"


def same_value(one: object, other: object) -> bool:
    """Returns whether two values of an axis are equal, where 4.40 is the release 4.40.0."""
    try:
        return Version(str(one)) == Version(str(other))
    except InvalidVersion:
        return one == other
