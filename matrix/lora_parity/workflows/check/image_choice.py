"""Decides which images `check` measures on."""

from lora_parity.core.events import Listener
from lora_parity.models.fetch import Source
from lora_parity.models.processors import image_settings, takes_images
from lora_parity.models.tokenizer_facts import TokenizerFacts
from lora_parity.results.model import Matrix
from lora_parity.spec.case_images import have_images
from lora_parity.workflows.check.gguf_entries import gguf_engines
from lora_parity.workflows.check.options import CheckOptions


def choose_images(options: CheckOptions, model: Source, tokenizer: TokenizerFacts, listener: Listener) -> str:
    """Returns the value for `images` in the spec's `cases`. A model that takes images gets some wherever it can.

    It reads the user's cases. The spec does so again, but its errors and notes would name its own keys, and not flags.
    """
    if not takes_images(model.config()):
        # The trainer of such a model has read no column of images either.
        return "none" if options.cases and options.cases.has_unread_images(listener.note) else "file"
    if options.cases and have_images(options.cases.read(listener.note)):
        return "file"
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


def why_images_failed(matrix: Matrix) -> str | None:
    """Returns why this tool could not give some server the images, which is no verdict on that server."""
    for cell in matrix.cells:
        finding = cell.checks["image"]
        if cell.status == "skipped" or finding.figures.get("lacking"):
            return finding.reason or cell.reason
    return None
