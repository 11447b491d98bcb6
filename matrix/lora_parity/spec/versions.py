"""Versions as people write them."""

import re
from urllib.parse import unquote

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

GIT = "git+"


def is_range(text: str) -> bool:
    """For a value that `release_or_range` returned."""
    return not text[0].isdigit() and not text.startswith(GIT)


def check_address(url: str) -> str:
    """Addresses are written into results, so one that holds a secret is refused."""
    if not re.match(r"(https?|ssh|git|file)://", url):
        raise ValueError("the address must start with https://, http://, ssh://, git:// or file://.")
    if re.match(r"https?://[^/]*@|\w+://[^/@]*:[^/@]*@", url):
        raise ValueError("the address holds a user name or token. Leave it to a credential helper or to ~/.netrc.")
    return url


def web_address(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s?#]+|file:///[^\s?#]+", url):
        raise ValueError("the address must start with https://, http:// or file:///, and have no space, ? or #.")
    return check_address(url)


def wheel_parts(url: str) -> tuple[str, str]:
    """The package and its version."""
    name, version, _, _ = parse_wheel_filename(unquote(url.rpartition("/")[2]))
    return name, str(version)


def wheel_address(url: str) -> str:
    try:
        wheel_parts(with_cuda(web_address(url), "10.0"))
    except InvalidWheelFilename as error:
        raise ValueError(f"the address must end in a wheel's own file name: {error}.") from error
    return url


def with_cuda(address: str, cuda: str) -> str:
    return address.replace("{cuda}", cuda_tag(cuda))


def cuda_tag(cuda: str) -> str:
    return f"cu{cuda.replace('.', '')}"


def git_parts(text: str) -> tuple[str, str]:
    """The URL and the revision of a value that `git_pin` returned."""
    url, _, revision = text.removeprefix(GIT).rpartition("@")
    return url, revision


def git_pin(text: str) -> str:
    url, revision = git_parts(text)
    if not re.match(r"\w+://[^/]*/.", url) or not re.fullmatch(r"\w[\w./+~^-]*", revision):
        raise ValueError("a commit is pinned as `git+URL@commit`, with `git+file:///PATH@commit` for a folder.")
    check_address(url)
    return text


def requirement(package: str, value: str) -> str:
    """A release or commit as pip takes it."""
    return f"{package} @ {value}" if value.startswith(GIT) else f"{package}=={value}"


def brief(value: str) -> str:
    """A package's value for a label: a commit without its URL."""
    return re.sub(r"^([0-9a-f]{12})[0-9a-f]{28}$", r"\1", git_parts(value)[1]) if value.startswith(GIT) else value


def release_or_range(text: str) -> str:
    text = text.strip()
    if text.startswith(GIT):
        return git_pin(text)
    try:
        return str(Version(text.removeprefix("==")))
    except InvalidVersion:
        pass
    try:
        specifier = SpecifierSet(f"=={text}" if re.fullmatch(r"[\d.]+\*", text) else text)
        if len(specifier):
            return str(specifier)
    except InvalidSpecifier:
        pass
    raise ValueError(f'`{text}` is neither a release, like 4.36.0, nor a range, like ">=4.35,<4.37".')


def python_version(text: str) -> str:
    match = re.fullmatch(r"3\.(\d+)", text)
    if not match or int(match[1]) < 9:
        raise ValueError(f"`{text}` is not a Python from 3.9 on. Give two numbers, like 3.11.")
    return text


def cuda_version(text: str) -> str:
    match = re.fullmatch(r"(\d\d)\.(\d)(?:\.\d+)?|cu(\d\d)(\d)", text)
    if not match:
        raise ValueError(f"`{text}` is not a CUDA version. Give two numbers, like 12.9.")
    return ".".join(part for part in match.groups() if part)


def same_value(one: object, other: object) -> bool:
    """Whether two values of an axis are equal, where 4.40 is the release 4.40.0."""
    try:
        return Version(str(one)) == Version(str(other))
    except InvalidVersion:
        return one == other
