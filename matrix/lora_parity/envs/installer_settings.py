"""Finds the indexes, the proxy and the certificates that the user has given pip or uv."""

from __future__ import annotations

import configparser
import functools
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
import tomli

from lora_parity.core.errors import InputError

if TYPE_CHECKING:
    import requests

#: The settings depend only on the variables that start with one of these.
VARIABLE_PREFIXES = ("PIP_", "UV_", "XDG_CONFIG", "SSL_CERT", "REQUESTS_CA", "HOME")


@dataclass(frozen=True)
class InstallerSettings:
    """What the user has configured for pip or uv, which this tool's own requests go by too."""

    #: The default index, or None for PyPI.
    index: str | None
    extra_indexes: tuple[str, ...]
    #: Whether the extra indexes are pip's, among which the best release wins. uv doesn't know of those by itself.
    extras_from_pip: bool
    proxy: str | None
    certificates: str | None

    @property
    def indexes(self) -> tuple[str | None, ...]:
        return self.index, *self.extra_indexes

    def for_uv(self) -> dict[str, str]:
        """Returns the environment variables that make uv go by these settings."""
        variables = {
            "UV_DEFAULT_INDEX": self.index,
            "SSL_CERT_FILE": self.certificates,
            "HTTP_PROXY": self.proxy,
            "HTTPS_PROXY": self.proxy,
        }
        strategy = os.environ.get("UV_INDEX_STRATEGY")
        if self.extras_from_pip:
            variables["UV_EXTRA_INDEX_URL"] = " ".join(self.extra_indexes)
            strategy = strategy or "unsafe-best-match"
        variables["UV_INDEX_STRATEGY"] = strategy
        return {name: value for name, value in variables.items() if value}

    def session(self) -> requests.Session:
        """Returns an HTTP session that uses the proxy and the certificates.

        They are given with each request, since the variables that requests reads would count before a session's own.
        """
        import requests

        session = requests.Session()
        proxies = {"http": self.proxy, "https": self.proxy} if self.proxy else None
        request = functools.partial(session.request, verify=self.certificates, proxies=proxies)
        session.request = request  # type: ignore[method-assign]
        return session


def installer_settings() -> InstallerSettings:
    """Returns the user's settings. Variables count before files, and uv's before pip's."""
    variables = [(name, value) for name, value in os.environ.items() if name.startswith(VARIABLE_PREFIXES)]
    return _read_settings(tuple(variables))


@functools.cache
def _read_settings(variable_pairs: tuple[tuple[str, str], ...]) -> InstallerSettings:
    """The variables are an argument so that the files are read again whenever one of them changes."""
    variables = dict(variable_pairs)
    uv_config = _read_uv_files(variables)
    pip_config = _read_pip_files(variables)
    uv_extras = _extra_indexes_of_uv(variables, uv_config)
    pip_extras = variables.get("PIP_EXTRA_INDEX_URL", pip_config.get("extra-index-url", "")).split()
    return InstallerSettings(
        index=_default_index(variables, uv_config, pip_config),
        extra_indexes=tuple(uv_extras or pip_extras),
        extras_from_pip=bool(pip_extras and not uv_extras),
        proxy=variables.get("PIP_PROXY") or pip_config.get("proxy"),
        certificates=_certificates(variables, pip_config),
    )


def _default_index(variables: dict[str, str], uv_config: dict[str, Any], pip_config: dict[str, str]) -> str | None:
    urls = [variables.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")]
    urls += [table["url"] for table in _index_tables(uv_config) if table.get("default")]
    urls += [uv_config.get("index-url"), pip_config.get("index-url")]
    return _without_name(_first_set(urls)) or None


def _extra_indexes_of_uv(variables: dict[str, str], uv_config: dict[str, Any]) -> list[str]:
    urls = []
    for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL"):
        urls += [_without_name(index) for index in variables.get(name, "").split()]
    for table in _index_tables(uv_config):
        if not table.get("default") and not table.get("explicit"):
            urls.append(table["url"])
    urls += uv_config.get("extra-index-url", ())
    return urls


def _certificates(variables: dict[str, str], pip_config: dict[str, str]) -> str | None:
    paths = [variables.get(name) for name in ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE")]
    path = _first_set([*paths, pip_config.get("cert")])
    return os.path.expanduser(path) if path else None


def _first_set(values: Iterable[str | None]) -> str:
    """Returns the first value that is not empty, or the empty text if all are."""
    return next(filter(None, values), "")


def _index_tables(uv_config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the `[[index]]` tables of uv.toml that have an address."""
    return [table for table in uv_config.get("index", ()) if isinstance(table, dict) and "url" in table]


def _without_name(index: str) -> str:
    """Returns only the address of an index, which uv lets one write as NAME=URL."""
    return re.sub(r"^[\w.-]+=", "", index)


def _read_uv_files(variables: dict[str, str]) -> dict[str, Any]:
    """Returns the settings in uv's files. A later file counts before an earlier one, and `[pip]` before the rest."""
    config: dict[str, Any] = {}
    for path in _uv_files(variables):
        if not os.path.isfile(path):
            continue
        try:
            content = tomli.loads(path.read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: uv's settings can't be read: {error}") from error
        config |= content
        config |= content.get("pip", {})
    return config


def _uv_files(variables: dict[str, str]) -> list[Path]:
    if named_file := variables.get("UV_CONFIG_FILE"):
        return [Path(named_file)]
    if variables.get("UV_NO_CONFIG"):
        return []
    config_home = Path(variables.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [Path("/etc/uv/uv.toml"), config_home / "uv/uv.toml"]


def _read_pip_files(variables: dict[str, str]) -> dict[str, str]:
    """Returns the settings in pip's files that hold for `pip install`."""
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(_pip_files(variables), "utf-8")
    except (configparser.Error, ValueError) as error:
        raise InputError(
            f"A pip.conf can't be read ({type(error).__name__}). `pip config debug` lists them."
        ) from error
    config = {}
    for section in ("global", "install"):
        if parser.has_section(section):
            for key, value in parser.items(section):
                config[key.replace("_", "-")] = value
    return config


def _pip_files(variables: dict[str, str]) -> list[str]:
    """Returns the files that pip reads, with the one that counts most at the end."""
    named_file = variables.get("PIP_CONFIG_FILE")
    if named_file == os.devnull:
        return []  # That is how pip is told to read no file at all.
    folders = [
        Path("/etc/xdg/pip"),
        Path("/etc"),
        Path.home() / ".pip",
        Path.home() / ".config/pip",
        platformdirs.user_config_path("pip"),
        Path(sys.prefix),
    ]
    files = [str(folder / "pip.conf") for folder in folders]
    if named_file:
        files.append(named_file)
    return files
