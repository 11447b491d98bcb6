"""A server that is already running. Only `swap` changes anything there, and it undoes that."""

from __future__ import annotations

import os
from typing import Any

from lora_parity_harness.engines.base import Lacking, LoadedEngine, Refusal, Swapper
from lora_parity_harness.engines.client import Client, base_names, listed_models, sglang_fields
from lora_parity_harness.engines.http_api import Api
from lora_parity_harness.engines.server_swaps import SglangServerSwapper, VllmServerSwapper
from lora_parity_harness.engines.spec_settings import checked_settings
from lora_parity_harness.protocol import KEY_VARIABLE, Item, Setup
from lora_parity_harness.requests import Prompt

#: A message names at most this many of the listed models.
MOST_LISTED = 10
#: SGLang lists its models as owned by this.
SGLANG_OWNER = "sglang"


def start(setup: Setup) -> LoadedEngine:
    return RunningServer(setup)


def names_to_record(adapters: list[str], asked: list[str]) -> list[str]:
    """Returns the first few of a server's adapters, and any later one that is asked for, with or without its base."""
    later = [name for name in adapters[MOST_LISTED:] if name in asked or name.rpartition(":")[2] in asked]
    return adapters[:MOST_LISTED] + later


class RunningServer(Client):
    """A server that someone else has started, with the adapters that it has."""

    def __init__(self, setup: Setup) -> None:
        checked_settings(setup, (), "a server that is already running")
        self.setup = setup
        api = Api(str(setup.url), os.environ.get(KEY_VARIABLE, ""))
        self.listed = listed_models(api)
        #: SGLang lists an adapter by its bare name, but answers that name with the base model.
        self.needs_base_in_name = any(model.get("owned_by") == SGLANG_OWNER for model in self.listed.values())
        super().__init__(setup, api, self._base_model_name(), {})
        self.listed_adapters = [name for name, model in self.listed.items() if model.get("parent")]
        for folder in setup.adapters:
            self.adapter_names[folder] = setup.served_names.get(folder) or self._likeliest_name(folder)
        only_adapter = setup.adapters[0] if len(setup.adapters) == 1 else None
        self.tokenizing_adapter = only_adapter if only_adapter and self._is_listed(only_adapter) else None

    def _base_model_name(self) -> str:
        """Returns the name that the spec gives, or else that of the one listed model which is no adapter."""
        if "model" in self.setup.options:
            return str(self.setup.options["model"])
        names = base_names(self.listed)
        # Some servers list their adapters with no parent.
        for_adapters = {*self.setup.served_names.values(), *self.setup.spec_names.values()}
        others = [name for name in names if name not in for_adapters] or names
        models = {self.listed[name].get("root") or name for name in others}
        if len(models) != 1:
            advice = "set the base model's name in a spec, with `options: {openai: {model: NAME}}`"
            raise RuntimeError(f"{advice}; {self._listing()}")
        return others[0]

    def _listing(self) -> str:
        names = ", ".join(list(self.listed)[:MOST_LISTED])
        return f"the server lists {names or 'no models'}"

    def _likeliest_name(self, folder: str) -> str:
        """Returns the name to ask for where the user gives none: the spec's, or else the only one that it can be."""
        name = self.setup.spec_names[folder]
        if name not in self.listed and len(self.setup.adapters) == 1 and len(self.listed_adapters) == 1:
            name = self.listed_adapters[0]
        return self._as_asked_for(name)

    def _as_asked_for(self, name: str) -> str:
        """Returns the name by which a request gets what the server lists under that name."""
        if self.needs_base_in_name and name in self.listed_adapters:
            return f"{self.model_name}:{name}"
        return name

    def describe(self) -> dict[str, Any]:
        """Names no versions, since the packages here are not the server's. It tells what the server lists."""
        adapters = [self._as_asked_for(name) for name in self.listed_adapters]
        server = {
            "owner": self.listed.get(self.model_name, {}).get("owned_by"),
            "model": self.listed.get(self.model_name, {}).get("root") or self.model_name,
            "adapters": names_to_record(adapters, list(self.adapter_names.values())),
            "asked_as": {self.setup.spec_names[folder]: name for folder, name in self.adapter_names.items()},
        }
        return {**super().describe(), "versions": {}, "server": server}

    def _is_listed(self, folder: str) -> bool:
        name = self.adapter_names[folder]
        return not self.listed or name in self.listed or name.rpartition(":")[2] in self.listed

    def adapter_fields(self, folder: str | None) -> dict[str, Any]:
        name: str = super().adapter_fields(folder)["model"]
        # Some servers answer for the base model, whatever name they are given.
        if folder and not self._is_listed(folder):
            advice = "Give its name with `--served-as`, or in a spec with `served_as`"
            raise Refusal(f"there is no adapter named {name}: {self._listing()}. {advice}")
        return sglang_fields(name) if self.needs_base_in_name else {"model": name}

    def swapper(self) -> Swapper:
        return SglangServerSwapper(self) if self.needs_base_in_name else VllmServerSwapper(self)

    def note_loaded(self, name: str) -> None:
        if self.listed:
            self.listed[name] = {"parent": self.model_name}
        self.adapter_names[name] = f"{self.model_name}:{name}" if self.needs_base_in_name else name

    def score(self, prompt: Prompt) -> Item:
        if self.adapter is None and not self.listed_adapters and self.model_name in self.adapter_names.values():
            raise Lacking("the server has one model, which is asked in the adapter's place")
        return super().score(prompt)
