"""The `image` check: each image must become as many tokens, at the same size, and the answer must depend on it."""

import math
from dataclasses import dataclass
from typing import Any, cast

from lora_parity.analysis.causes import altered_images
from lora_parity.analysis.causes.evidence import LEFT, RIGHT, Evidence
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.statistics import rounded
from lora_parity.core.checks import OTHER_IMAGES
from lora_parity.results.findings import NO_EFFECT, Diagnosis, Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause, coded_finding, images_text
from lora_parity_harness.images.prompts import ImageItem, ReadImage
from lora_parity_harness.requests import GenerateRequest, Prompt

ONE_TOKEN = {"max_new_tokens": 1}
#: A side ignores the image if another one moves its answer this many times less than it moves the other side's.
TIMES_LESS = 20
#: Where two answers share none of their likeliest tokens, they count as this far apart.
LARGEST_EFFECT = 10.0


@dataclass(frozen=True)
class _ReadCase:
    """What the two sides have made of one case's images."""

    case: str
    left: list[ReadImage]
    right: list[ReadImage]

    @property
    def is_alike(self) -> bool:
        """Whether each image has as many tokens on both sides, and the same size where both tell it."""
        if [image["tokens"] for image in self.left] != [image["tokens"] for image in self.right]:
            return False
        return all(left == right for left, right in self.known_sizes)

    @property
    def known_sizes(self) -> list[tuple[list[int], list[int]]]:
        pairs = zip(self.left, self.right, strict=False)
        return [(left["size"], right["size"]) for left, right in pairs if left["size"] and right["size"]]


def questions(replay: Replay) -> Asking[None]:
    """Asks for one token after each case that has images, and after the first of them with other images."""
    tokens = yield from replay.ask_for_ids()
    prompts = []
    for case, item in zip(replay.spec.cases, tokens.items, strict=False):
        if case.images:
            # These are the run's own ids, so that this check doesn't depend on `tokens`.
            prompts.append(case.as_prompt(item["ids"]))
    if not prompts:
        return
    yield from replay.ask("images", GenerateRequest(prompts, None, ONE_TOKEN), Turn.BASE_MODEL)
    first = prompts[0]
    with_others = Prompt(first.ids, tuple(map(altered_images.unlike, first.media)), first.chat)
    yield from replay.ask(OTHER_IMAGES, GenerateRequest([with_others], None, ONE_TOKEN), Turn.BASE_MODEL)


def check(comparison: Comparison) -> Finding:
    """Returns the finding against the reference. To agree, the reference's own answer must depend on the image."""
    finding = compare(comparison)
    effect = finding.figures.get("reference_effect")
    if finding.status == "agree" and effect is not None and effect < NO_EFFECT:
        return coded_finding("inconclusive", "image_idle", finding.figures)
    return finding


def compare(comparison: Comparison) -> Finding:
    """Returns whether the two sides make the same of each image, and whether only one of them looks at it."""
    cases = _read_cases(comparison)
    differing = [case for case in cases if not case.is_alike]
    figures: dict[str, Any] = {
        "cases": len(cases),
        "differing": [case.case for case in differing],
        "sizes_compared": sum(len(case.known_sizes) for case in cases),
    }
    if differing:
        first = differing[0]
        words = Fields(
            count=len(differing), total=len(cases), actual=images_text(first.right), expected=images_text(first.left)
        )
        return coded_finding("differs", "image_tokens", figures, **words)

    left_effect = _image_effect(comparison.left)
    right_effect = _image_effect(comparison.right)
    if left_effect is None or right_effect is None:
        return Finding("agree", figures=figures)
    figures["effect"] = rounded(right_effect)
    figures["reference_effect"] = rounded(left_effect)
    weaker, stronger = sorted([left_effect, right_effect])
    if stronger > max(comparison.tolerance("base_scores").max_abs, TIMES_LESS * weaker):
        return coded_finding("differs", "image_effect", figures, effect=right_effect, reference_effect=left_effect)
    return Finding("agree", figures=figures)


def _read_cases(comparison: Comparison) -> list[_ReadCase]:
    """Returns the cases with images. They come first among a spec's cases."""
    left, right = (cast(list[ImageItem], side.items("images")) for side in (comparison.left, comparison.right))
    triples = zip(comparison.cases, left, right, strict=False)
    return [_ReadCase(case, left_item["images"], right_item["images"]) for case, left_item, right_item in triples]


def _image_effect(side: Side) -> float | None:
    """Returns how far other images move the logprob of one of the likeliest next tokens, if the side tells those."""
    if not side.has(OTHER_IMAGES):
        return None
    tops = [side.items(name)[0].get("top") for name in ("images", OTHER_IMAGES)]
    if not (tops[0] and tops[1]):
        return None
    before, after = dict(tops[0][0]), dict(tops[1][0])
    gap = max((abs(before[token] - after[token]) for token in before.keys() & after.keys()), default=math.inf)
    return min(gap, LARGEST_EFFECT)


def cause(evidence: Evidence) -> Diagnosis:
    """Returns whether one side drops an image, turns or resizes it otherwise, or doesn't look at it."""
    finding = evidence.findings["image"]
    if finding.code == "image_effect":
        blind = RIGHT if finding.figures["effect"] < finding.figures["reference_effect"] else LEFT
        return coded_cause("image_ignored", side=evidence.names[blind])

    cases = _read_cases(evidence.comparison)
    index, case = next((index, case) for index, case in enumerate(cases) if not case.is_alike)
    if not (case.left and case.right):
        return coded_cause("image_dropped", side=evidence.names[LEFT if case.right else RIGHT])
    side = evidence.names[RIGHT]
    left = evidence.comparison.left
    media = left.chats.prompt(left.items("prompt_ids")[index]["ids"]).media
    lies_on_its_side = any(left_size == right_size[::-1] != right_size for left_size, right_size in case.known_sizes)
    if lies_on_its_side and any(map(altered_images.is_turned, media)):
        return coded_cause("image_unturned", side=side)
    return coded_cause("image_resized", side=side, actual=images_text(case.right), expected=images_text(case.left))


def cause_if_inconclusive(_evidence: Evidence) -> Diagnosis:
    return coded_cause("image_idle")
