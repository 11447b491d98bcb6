"""Decides which images `check` measures on."""

from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener
from lora_parity.models.fetch import Source
from lora_parity.models.processors import image_settings, takes_images
from lora_parity.models.tokenizer_facts import TokenizerFacts
from lora_parity.spec.case_images import have_images
from lora_parity.workflows.check.gguf_entries import gguf_engines
from lora_parity.workflows.check.options import CheckOptions


def choose_images(options: CheckOptions, model: Source, tokenizer: TokenizerFacts, listener: Listener) -> str:
    """Returns the value for `images` in the spec's `cases`. A model that takes images gets some wherever it can."""
    if not takes_images(model.config()):
        return "none" if _has_column_of_images(options) else "file"
    if gguf_engines(options):
        obstacle = "this tool gives none to llama.cpp or Ollama"
    elif not image_settings(model.folder()):
        obstacle = "it has no image processor's files"
    elif not tokenizer.has_image_template:
        obstacle = "the trainer's chat template has no place for one"
    else:
        return "drawn"
    listener.note(f"{model.name} takes images, but {obstacle}, so no built-in image is used.")
    return "file"


def _has_column_of_images(options: CheckOptions) -> bool:
    """Returns whether the user's cases are other ones if their images are read. A text model's trainer read none."""
    if options.cases is None:
        return False
    without_column = options.cases.read(str, "none")
    try:
        return have_images(options.cases.read(str)) and not have_images(without_column)
    except InputError:
        return True
