"""Works out a repair, which is a rewritten adapter or a merged checkpoint, with the files that go with it."""

import contextlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lora_parity.core.engines import ENGINES
from lora_parity.core.features import Config, Feature
from lora_parity.core.text import listed
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.base_models import weights_in
from lora_parity.models.file_lists import companion_files
from lora_parity.models.inspection import inspect
from lora_parity.models.processors import trainers_processor_files
from lora_parity.models.repair.adapter import RepairChange, Unrepairable, read_adapter
from lora_parity.models.repair.merging import MergedModel
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.repair.rewrites import features_without_rewrite, rewritten
from lora_parity.models.side_files import look_beside
from lora_parity.models.stop_tokens import GENERATION_CONFIG, stop_ids_in, trainers_stop_ids
from lora_parity.models.tokenizer_facts import TokenizerFacts
from lora_parity.results.file_causes import INCOMPLETE_KINDS
from lora_parity.results.findings import Diagnosis
from lora_parity.spec.locations import ADAPTER_CONFIG, TOKENIZER_FILES
from lora_parity_harness.model_files import json_in


@dataclass(frozen=True)
class Repair:
    """A repair that is worked out, and can be written into any folder."""

    changes: list[RepairChange]
    #: It writes the new config and weights into the folder that it is given.
    write_weights: Callable[[Path], None]
    #: These are copied beside the weights. Of two with one name, the later counts.
    files: list[Path]
    #: For each engine that needs some, these are the options without which it would run the new files wrongly.
    options: dict[str, dict[str, str]] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        """Writes all of the repair's files into a folder that exists."""
        self.write_weights(folder)
        for file in self.files:
            shutil.copyfile(file, folder / file.name)


def rewrite(folder: Path, model: ModelOutline, *, only_for_peft: bool = False) -> Repair:
    """Returns the repair that turns the adapter in the folder into a plain one. Raises Unrepairable.

    With `only_for_peft` no other engine is to load it, so it may keep features that have no rewrite, if anything else
    about it can be repaired.
    """
    adapter = rewritten(read_adapter(folder, model), model)
    features_left = features_without_rewrite(adapter.config)
    may_keep_features = only_for_peft and adapter.changes
    if features_left and not may_keep_features:
        raise Unrepairable(_why_no_rewrite(features_left))
    return Repair(adapter.changes, adapter.write, companion_files(folder))


def _why_no_rewrite(features: list[Feature]) -> str:
    reason = f"no plain adapter means the same as one with {listed(feature.name for feature in features)}"
    if all(feature.repair for feature in features):
        return f"{reason}. With --merge, a merged checkpoint is written"
    return f"{reason}, and this tool can't merge it either"


def merge(folder: Path, model: Path, tokenizer: Path) -> Repair:
    """Returns the repair that merges the adapter in the folder into the model. Raises Unrepairable."""
    outline = ModelOutline.of(model)
    adapter = read_adapter(folder, outline)
    merged = MergedModel(adapter, model, outline)
    # A template file that is left from the model would take the place of the tokenizer's.
    model_files = [file for file in companion_files(model) if file.name not in TOKENIZER_FILES]
    code_files = list(model.glob("*.py"))
    tokenizer_files = [file for file in companion_files(tokenizer) if file.name != GENERATION_CONFIG]
    trainers_files = trainers_processor_files(folder, model)
    if generation := _trainers_generation_config(folder, model, tokenizer):
        trainers_files[GENERATION_CONFIG] = generation

    def write(target: Path) -> None:
        merged.write(target)
        for name, content in trainers_files.items():
            (target / name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")

    return Repair(
        changes=[*adapter.changes, RepairChange(kind="merge", untied=merged.untied)],
        write_weights=write,
        files=[file for file in model_files + code_files + tokenizer_files if file.name not in trainers_files],
        options=_engine_options(merged.config),
    )


def _trainers_generation_config(adapter: Path, model: Path, tokenizer: Path) -> dict[str, Any] | None:
    """Returns the generation config with which a merge generates as the trainer did, or None if the model's does."""
    saved = json_in(str(adapter), GENERATION_CONFIG)
    stop_ids = trainers_stop_ids(saved, model, TokenizerFacts.read(tokenizer))
    if not saved and stop_ids == stop_ids_in(model):
        return None
    config = saved or json_in(str(model), GENERATION_CONFIG)
    # With this key, older releases of transformers would go by config.json instead.
    config.pop("_from_model_config", None)
    return {**config, "eos_token_id": sorted(stop_ids)} if stop_ids else config


def _engine_options(model_config: Config) -> dict[str, dict[str, str]]:
    """Returns the options that each engine needs to heed the flags that are set in a model's config."""
    options = {}
    for engine, engine_type in ENGINES.items():
        for (model_type, flag), needed_options in engine_type.options_for_flags.items():
            if model_config.get("model_type") == model_type and model_config.get(flag):
                options[engine] = dict(needed_options)
    return options


def name_base_model(adapter: Path, model: Path) -> None:
    """Makes the config in an adapter's folder name this model as its base."""
    config = json_in(str(adapter), ADAPTER_CONFIG) | {"base_model_name_or_path": str(model), "revision": None}
    (adapter / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def refuse_incomplete(adapter: Path, model: Path) -> None:
    """Raises Unrepairable if the adapter's files hold less than was trained. A repair would only hide that."""
    problems = [Diagnosis.from_json(problem) for problem in inspect(adapter, model)["problems"]]
    problems += look_beside(AdapterFiles.read(adapter), weights_in(model)).problems
    for problem in problems:
        if problem.kind in INCOMPLETE_KINDS:
            raise Unrepairable(f"{problem.text}. Try this: {problem.advice}")


def possible_changes(adapter: Path, model: Path) -> list[str]:
    """Returns the kinds of change that `fix` would make to the adapter, and "merge" if --merge would work."""
    try:
        refuse_incomplete(adapter, model)
    except Unrepairable:
        return []
    kinds: list[str] = []
    with contextlib.suppress(Unrepairable, ValueError):
        repair = rewrite(adapter, ModelOutline.of(model))
        kinds.extend(change["kind"] for change in repair.changes)
    with contextlib.suppress(Unrepairable, ValueError):
        merge(adapter, model, tokenizer=model)
        kinds.append("merge")
    return kinds
