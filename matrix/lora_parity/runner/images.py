"""What planning must know where cases have images: who can take them, with which room and which options."""

import math
from typing import Any

from lora_parity.core.errors import RunFailure
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.fetch import Source
from lora_parity.models.image_modules import image_modules
from lora_parity.models.processors import as_keywords, takes_images
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.cases import Case
from lora_parity.spec.load import Spec
from lora_parity.spec.serving.command import is_among
from lora_parity.spec.variants import Variant
from lora_parity_harness.images.prompts import PROCESSOR_OPTION
from lora_parity_harness.model_files import stored_config

#: An image is given room for at least this many tokens, since a processor may enlarge a small one.
LEAST_TOKENS = 640
#: A model that cuts an image into tiles is given room for this many, and no image for more than the other.
TILED_TOKENS = 4096
MOST_TOKENS = 16384
#: Where the number of tokens follows an image's size, one token covers a square with at least this side, in pixels.
TOKEN_SIDE = 28
#: These towers see every image at one size, and make at most this many tokens of it unless it is cut into tiles.
FIXED_SIZE_TOWERS = ("clip_vision_model", "siglip_vision_model")
FIXED_SIZE_TOKENS = 768


def check_model_takes_images(spec: Spec, model: Source) -> None:
    """Raises InputError if the cases have images, and the model takes none."""
    if spec.has_images and not model.problem and not takes_images(model.config()):
        cause = (
            f"the cases have images, and {model.name} takes none: its config.json has no `vision_config`. "
            "To leave out a column of images, write `cases: {path: ..., images: none}`."
        )
        raise spec.document.error(("cases",), cause)


def check_engine_takes_images(spec: Spec, variant: Variant) -> None:
    """Raises RunFailure if the cases have images, and this tool can't give them to the engine."""
    if spec.has_images and variant.engine_row.image_harness is None:
        reason = "the cases have images, which this tool gives only to transformers, vLLM, SGLang and their servers"
        raise RunFailure("skipped", reason)


def image_tokens(case: Case, model: Source) -> int:
    """Returns how many tokens to make room for, for a case's images. The reference stops if they take more."""
    tokens = 0
    for image in case.images:
        config = model.config()
        vision_config = config.get("vision_config") or {}
        by_size = math.ceil(image.content.width / TOKEN_SIDE) * math.ceil(image.content.height / TOKEN_SIDE)
        if "spatial_merge_size" in vision_config:
            tokens += min(max(by_size, LEAST_TOKENS), MOST_TOKENS)
        elif vision_config.get("model_type") in FIXED_SIZE_TOWERS and not config.get("image_grid_pinpoints"):
            tokens += FIXED_SIZE_TOKENS
        else:
            tokens += TILED_TOKENS
    return tokens


def planned_image_options(run: Run) -> dict[str, Any]:
    """Returns the options that a run's engine gets for the trainer's processor, and for images on this machine."""
    options = _processor_options(run)
    for rule in run.rules:
        options.update(rule.options)
    if "attention" in run.settings:
        options.pop("attention_backend", None)
    return options


def _processor_options(run: Run) -> dict[str, Any]:
    """Returns the options that give an engine the trainer's image processor, if it is to have that.

    A server is judged with its own. But where another model answers for the adapter, the base model is only held
    against that.
    """
    processor = run.subject.processor
    engine = run.variant.engine_row
    if processor is None:
        return {}
    if engine.training_library:
        return {PROCESSOR_OPTION: processor.saved}
    if engine.server is None or run.adapters or not (run.subject.substitutes and processor.changes):
        return {}
    flag, section = engine.server.processor_flag
    keywords = as_keywords(processor.changes)
    return {flag.replace("-", "_"): {section: keywords} if section else keywords}


def image_options(plan: Plan, run: Run) -> dict[str, Any]:
    """Returns those options, with the switches that the files call for. A command of the user's gets no switch."""
    options = planned_image_options(run)
    server = run.variant.engine_row.server
    if not plan.spec.has_images or run.deployment or server is None:
        return options

    switches = []
    if stored_config(str(run.model.folder())).get("model_type") in server.image_switch_for:
        switches.append(server.image_switch)
    if server.tower_switch and adapters_with_tower_switch(plan, run):
        switches.append(server.tower_switch[0])
    return options | {switch.replace("-", "_"): True for switch in switches}


def adapters_with_tower_switch(plan: Plan, run: Run) -> list[str]:
    """Returns those of a run's adapters for which the tool turns on the engine's LoRA for the tower."""
    server = run.variant.engine_row.server
    if not plan.spec.has_images or run.deployment or server is None or server.tower_switch is None:
        return []
    assert run.lock
    _, releases = server.tower_switch
    if not is_among(run.lock.pins[run.variant.package], releases):
        return []
    return [name for name, source in run.adapters.items() if image_modules(AdapterFiles.read(source.folder()))]
