"""The index, proxy and certificates that the user has given pip or uv, so that both uv and this tool go by them."""

from __future__ import annotations

import configparser
import functools
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from lora_parity.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

if TYPE_CHECKING:
    import requests

PREFIXES = ("PIP_", "UV_", "XDG_CONFIG", "SSL_CERT", "REQUESTS_CA", "HOME")


@dataclass(frozen=True)
class Settings:
    #: None for the clients' default.
    index: str | None
    extra_indexes: tuple[str, ...]
    #: Whether those are pip's, among which the best release wins.
    by_pip: bool
    proxy: str | None
    certificates: str | None

    @property
    def indexes(self) -> tuple[str | None, ...]:
        return self.index, *self.extra_indexes

    def for_uv(self) -> dict[str, str]:
        variables = {
            "UV_DEFAULT_INDEX": self.index,
            "UV_EXTRA_INDEX_URL": " ".join(self.extra_indexes) if self.by_pip else None,
            "UV_INDEX_STRATEGY": os.environ.get("UV_INDEX_STRATEGY") or ("unsafe-best-match" * self.by_pip),
            "SSL_CERT_FILE": self.certificates,
            "HTTP_PROXY": self.proxy,
            "HTTPS_PROXY": self.proxy,
        }
        return {name: value for name, value in variables.items() if value}

    def session(self) -> requests.Session:
        """Its own settings count before the variables that requests would read."""
        import requests

        session = requests.Session()
        proxies = dict.fromkeys(("http", "https"), self.proxy) if self.proxy else None
        request = functools.partial(session.request, verify=self.certificates, proxies=proxies)
        session.request = request  # type: ignore[method-assign]
        return session


def settings() -> Settings:
    """Variables count before files, and uv's before pip's."""
    return _settings(tuple((name, os.environ[name]) for name in os.environ if name.startswith(PREFIXES)))


@functools.cache
def _settings(variables: tuple[tuple[str, str], ...]) -> Settings:
    env = dict(variables)
    uv, pip = _uv_files(env), _pip_files(env)
    listed = [entry for entry in uv.get("index", ()) if isinstance(entry, dict) and "url" in entry]
    indexes = [
        *map(env.get, ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")),
        *(entry["url"] for entry in listed if entry.get("default")),
        uv.get("index-url"),
        pip.get("index-url"),
    ]
    of_uv = [
        *(_unnamed(url) for name in ("UV_INDEX", "UV_EXTRA_INDEX_URL") for url in env.get(name, "").split()),
        *(entry["url"] for entry in listed if not entry.get("default") and not entry.get("explicit")),
        *uv.get("extra-index-url", ()),
    ]
    of_pip = env.get("PIP_EXTRA_INDEX_URL", pip.get("extra-index-url", "")).split()
    bundles = [*map(env.get, ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE")), pip.get("cert")]
    return Settings(
        _unnamed(next(filter(None, indexes), "")) or None,
        tuple(of_uv or of_pip),
        bool(of_pip and not of_uv),
        env.get("PIP_PROXY") or pip.get("proxy"),
        next((os.path.expanduser(path) for path in bundles if path), None),
    )


def _unnamed(index: str) -> str:
    """uv lets an index be written as NAME=URL."""
    return re.sub(r"^[\w.-]+=", "", index)


def _uv_files(env: dict[str, str]) -> dict[str, Any]:
    home = Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    usual = [] if env.get("UV_NO_CONFIG") else [Path("/etc/uv/uv.toml"), home / "uv/uv.toml"]
    found: dict[str, Any] = {}
    for path in filter(os.path.isfile, [Path(env["UV_CONFIG_FILE"])] if env.get("UV_CONFIG_FILE") else usual):
        try:
            content = tomllib.loads(path.read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: uv's settings can't be read: {error}") from error
        found |= content | content.get("pip", {})
    return found


def _pip_files(env: dict[str, str]) -> dict[str, str]:
    named = env.get("PIP_CONFIG_FILE")
    own = [Path.home() / ".pip", Path.home() / ".config/pip", platformdirs.user_config_path("pip")]
    folders = [Path("/etc/xdg/pip"), Path("/etc"), *own, Path(sys.prefix)]
    paths = [] if named == os.devnull else [*(str(folder / "pip.conf") for folder in folders), named or os.devnull]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(paths, "utf-8")
    except (configparser.Error, ValueError) as error:
        raise InputError(
            f"A pip.conf can't be read ({type(error).__name__}). `pip config debug` lists them."
        ) from error
    sections = (parser.items(name) for name in ("global", "install") if parser.has_section(name))
    return {key.replace("_", "-"): value for section in sections for key, value in section}
