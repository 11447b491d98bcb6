"""Finds out why the base model's logprobs differ after an image.

The reference is given the image as another loader or processor would have prepared it. A guess counts only if the
reference then scores like the cell.
"""

from collections.abc import Iterator
from typing import Any

from lora_parity.analysis.causes import altered_images
from lora_parity.analysis.causes.evidence import RIGHT, Evidence, other_source
from lora_parity.analysis.records.questions import Asking, Question, ReferenceRun
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity_harness.images.prompts import CAUSAL_IMAGES, PROCESSOR_CHANGES, ImageChat, is_image
from lora_parity_harness.protocol import Item
from lora_parity_harness.requests import ScoreRequest

SCORES = "base_scores"
#: A trial must also explain all but this share of the difference, since in half precision the tolerance is wide.
UNEXPLAINED = 0.34
#: Fewer tokens than this before an image, or in cases without one, don't show that text is scored rightly.
LEAST_TEXT_TOKENS = 16
#: The ways in which an image's colours can be read, by what a cause calls them.
COLOUR_HABITS: dict[str, altered_images.Alteration] = {
    "lays a transparent image on white": altered_images.on_background("white"),
    "lays a transparent image on black": altered_images.on_background("black"),
    "reads an image in shades of grey": altered_images.in_grey,
    "reads an image as BGR": altered_images.in_bgr,
}
#: The ways in which an image can be resized, each with the keywords that make an image processor do so.
RESIZING_HABITS: dict[str, dict[str, Any]] = {
    "the nearest pixel": {"resample": 0},
    "a bilinear filter": {"resample": 2},
    "a bicubic filter": {"resample": 3},
    "Pillow": {"use_fast": False},
    "torchvision": {"use_fast": True},
}


def differs_only_after_images(evidence: Evidence) -> bool:
    """Returns whether some case has an image, and the logprobs agree on all the text that follows none."""
    if not evidence.comparison.left.chats:
        return False
    return not _distance_before_images(evidence).exceeds(evidence.comparison.tolerance(SCORES))


def _distance_before_images(evidence: Evidence) -> Distance:
    left, right = ([_before_images(item) for item in side.items(SCORES)] for side in evidence.sides)
    return Distance.between(left, right)


def _before_images(item: Item) -> Item:
    length = next((index for index, token in enumerate(item["ids"]) if is_image(token)), len(item["ids"]))
    scored = max(length - 1, 0)
    unscored = [index for index in item.get("unscored", ()) if index < scored]
    return {"ids": item["ids"][:length], "logprobs": item["logprobs"][:scored], "unscored": unscored}


def proved_cause(evidence: Evidence) -> Asking[Diagnosis | None]:
    """Returns how the cell prepares the image of its worst case, or else only that images are where it differs."""
    if not differs_only_after_images(evidence):
        return None
    comparison = evidence.comparison
    side = evidence.names[RIGHT]
    anchor = comparison.calibration.anchor
    distances = [(Distance.between([left], [right]), left, right) for _, left, right in comparison.paired(SCORES)]
    distance, expected, actual = max(distances, key=lambda entry: entry[0].mean_abs)
    prompt = comparison.left.chats.prompt(expected["ids"])
    if anchor and anchor.engine.training_library and prompt.chat:
        for chat, cause in _guesses(ImageChat(prompt.chat, prompt.media), side):
            request = ScoreRequest([chat.prompt(prompt.ids)])
            trial = yield Question("scores with an altered image", request, run=ReferenceRun(anchor.dtype))
            if not trial.ok:
                continue
            left_over = Distance.between(trial.items, [actual])
            is_noise = not left_over.exceeds(comparison.tolerance(SCORES))
            if is_noise and left_over.mean_abs <= UNEXPLAINED * distance.mean_abs:
                return cause
    if _distance_before_images(evidence).tokens < LEAST_TEXT_TOKENS:
        return other_source(evidence, "model")
    return coded_cause("image_features", side=side)


def _guesses(chat: ImageChat, side: str) -> Iterator[tuple[ImageChat, Diagnosis]]:
    """Yields the chat as each known habit would prepare it, with the cause that a match would prove."""
    if turned_back := _altered(chat, altered_images.unturned):
        yield turned_back, coded_cause("image_unturned", side=side)
    for habit, alteration in COLOUR_HABITS.items():
        if recoloured := _altered(chat, alteration):
            yield recoloured, coded_cause("image_colours", side=side, habit=habit)
    keys = chat.chat if isinstance(chat.chat, dict) else {"messages": chat.chat}
    unscaled = {PROCESSOR_CHANGES: {"do_rescale": False, "do_normalize": False}}
    yield ImageChat(keys | unscaled, chat.media), coded_cause("image_unscaled", side=side)
    yield ImageChat(keys | {CAUSAL_IMAGES: True}, chat.media), coded_cause("image_attention", side=side)
    for habit, changes in RESIZING_HABITS.items():
        resized = ImageChat({**keys, PROCESSOR_CHANGES: changes}, chat.media)
        yield resized, coded_cause("image_resampled", side=side, habit=habit)


def _altered(chat: ImageChat, alteration: altered_images.Alteration) -> ImageChat | None:
    """Returns the chat with its images altered, or None if that changes none of them."""
    media = tuple(alteration(image) or image for image in chat.media)
    return None if media == chat.media else ImageChat(chat.chat, media)
