"""Chooses a repair, and writes it into a folder with the files that go with it."""

import contextlib
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.core.engines import ENGINES
from lora_parity.core.text import listed
from lora_parity.models.miniature import KEPT_FILES
from lora_parity.models.repair.adapter import ChangeFields, LoraAdapter, Unrepairable, read_adapter
from lora_parity.models.repair.merging import MergedModel
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.repair.rewrites import rewritten, without_rewrite
from lora_parity.spec.locations import TOKENIZER_FILES

#: Raise it when `possible_changes` would find something else, since what it finds is cached.
REPAIR_VERSION = 1


@dataclass(frozen=True)
class Repair:
    changes: list[ChangeFields]
    write_weights: Callable[[Path], None]
    #: They are copied. Of two with one name, the later counts.
    files: list[Path]
    #: For each engine that needs some, the options without which it would run these files wrongly.
    options: dict[str, dict[str, str]] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        self.write_weights(folder)
        for file in self.files:
            shutil.copyfile(file, folder / file.name)


def _kept(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if file.is_file() and KEPT_FILES.fullmatch(file.name)]


def _no_rewrite(adapter: LoraAdapter) -> Unrepairable:
    features = without_rewrite(adapter.config)
    can_merge = all(feature.repair for feature in features)
    return Unrepairable(
        f"no plain adapter means the same as one with {listed(feature.name for feature in features)}"
        + (". With --merge, a merged checkpoint is written" if can_merge else ", and this tool can't merge it either")
    )


def rewrite(folder: Path, model: ModelOutline, *, only_for_peft: bool = False) -> Repair:
    """Where no other engine is to load it, an adapter may keep features that have no rewrite. Raises Unrepairable."""
    adapter = rewritten(read_adapter(folder, model), model)
    if without_rewrite(adapter.config) and not (only_for_peft and adapter.changes):
        raise _no_rewrite(adapter)
    return Repair(adapter.changes, adapter.write, _kept(folder))


def merge(folder: Path, model: Path, tokenizer: Path) -> Repair:
    """Raises Unrepairable."""
    outline = ModelOutline.of(model)
    adapter = read_adapter(folder, outline)
    merged = MergedModel(adapter, model, outline)
    # A template file that is left from the model would take the place of the tokenizer's own.
    files: Iterable[Path] = (file for file in _kept(model) if file.name not in TOKENIZER_FILES)
    files = [*files, *model.glob("*.py"), *(f for f in _kept(tokenizer) if f.name != "generation_config.json")]
    options = {
        engine: dict(needed)
        for engine, row in ENGINES.items()
        for (model_type, flag), needed in row.options_for_flags.items()
        if merged.config.get("model_type") == model_type and merged.config.get(flag)
    }
    return Repair([*adapter.changes, {"kind": "merge", "untied": merged.untied}], merged.write, files, options)


def possible_changes(adapter: Path, model: Path) -> list[str]:
    """The kinds of change that `fix` would make, with and without --merge."""
    kinds = []
    with contextlib.suppress(Unrepairable, ValueError):
        kinds += [change["kind"] for change in rewrite(adapter, ModelOutline.of(model)).changes]
    with contextlib.suppress(Unrepairable, ValueError):
        kinds += [merge(adapter, model, model).changes[-1]["kind"]]
    return kinds
