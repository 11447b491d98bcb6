"""Finds the adapter that `check` is given, and its base model."""

import dataclasses
import os
import re
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.base_models import named_base
from lora_parity.models.fetch import Sources
from lora_parity.reports.checking import SPEC_NAME
from lora_parity.spec.locations import Location, locate


@dataclass(frozen=True)
class GivenAdapter:
    """The adapter to check: where the user said that it is, and its files on this machine."""

    location: Location
    files: AdapterFiles

    @classmethod
    def fetch(cls, text: str, sources: Sources) -> "GivenAdapter":
        """Finds the adapter's folder, or downloads it if `text` is an id on the hub."""
        location = _locate(text, "ADAPTER", "adapter")
        folder = sources.get(location, "adapter").folder()
        return cls(location, AdapterFiles.read(folder))

    @property
    def name(self) -> str:
        """It is the last part of its path or id, with only the characters that a name in a spec may have."""
        last_part = Path(as_in_spec(self.location)).name
        return re.sub(r"[^\w.-]+", "-", last_part) or "adapter"

    def base_model(self, given: str | None) -> Location:
        """Returns the model that the user gave, or else the one in the adapter's config. Raises InputError."""
        if given:
            return _locate(given, "--model", "model")
        named = named_base(self.files.config)
        if named is None:
            raise InputError("The adapter's config names no base model. Give it with --model.")
        try:
            model = _locate(self._nearby_folder(named) or named, "the adapter's base_model_name_or_path", "model")
        except InputError as error:
            raise InputError(f"{error} Give the model with --model.") from error
        revision = self.files.config.get("revision")
        if revision and not model.folder:
            return dataclasses.replace(model, text=f"{named}@{revision}")
        return model

    def _nearby_folder(self, path: str) -> str | None:
        """Returns the folder that a path in the config means, if there is one.

        A relative path was the trainer's, who may have stood where the adapter is or above it.
        """
        for start in (Path.cwd(), self.files.folder, self.files.folder.parent):
            if os.path.isdir(start / path):
                return str(start / path)
        return None


def as_in_spec(location: Location) -> str:
    """Returns the folder's path or the hub id, as the written spec has it."""
    return str(location.folder or location.text)


def _locate(text: str, where: str, kind: str) -> Location:
    """Returns the folder or hub id that `text` names. A relative path starts at the working directory."""
    return locate(Path.cwd() / SPEC_NAME, text, where, kind, in_spec=False)
