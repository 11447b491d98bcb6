"""Works out which weights answered after an adapter was replaced."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lora_parity.analysis.scores.logprobs import DEFAULTS, Distance, Tolerance
from lora_parity.analysis.scores.top_tokens import top_distance
from lora_parity.analysis.statistics import rounded
from lora_parity.results.shapes import SwapKeys
from lora_parity_harness.images.prompts import has_images
from lora_parity_harness.protocol import SwapAnswers, TopTokens, WayAnswers

#: The last four are faults, and each is the code of its cause.
SwapOutcome = Literal["safe", "refused", "unsure", "stale_cache", "stale_images", "stale_adapter", "swap_wrong"]
#: An engine that computes the same thing twice stays within this in any dtype, unless it varies between runs.
SAME = DEFAULTS["float32"]
#: Within the tolerance, answers count as stale only if they are this many times nearer to the stale reference's.
TIMES_NEARER = 4


@dataclass(frozen=True)
class SwapJudge:
    """Holds an engine's answers after a swap against its own with the new weights and the old, and the reference's.

    Its own decide whether a way is safe, so that a fault in applying the adapter is not blamed on the swap.
    """

    engine: SwapAnswers
    #: It is empty if the reference has no answers.
    reference: SwapAnswers
    #: How far the engine may lie from itself, and from the reference.
    from_itself: Tolerance
    from_reference: Tolerance
    #: Whether the adapter has weights that only images pass through.
    adapts_images: bool

    @property
    def misses_cache(self) -> bool:
        """Whether the prefix cache is on, and too coarse to hold any of the prompts."""
        longest_prefix = max(len(ids) for ids in self.engine["prompts"]) - 1
        return (self.engine["cache_block"] or 0) > longest_prefix

    def figures(self, way: WayAnswers) -> SwapKeys:
        """Returns a way's outcome, and how far its answers are from each of the reference's."""
        figures = SwapKeys(outcome=self._outcome(way))
        if "answers" not in way:
            return figures
        known = self.reference or self.engine
        figures["from_new"] = rounded(top_distance(way["answers"], known["new"]).max_abs)
        figures["from_old"] = rounded(top_distance(way["answers"], known["old"]).max_abs)
        if from_stale := self._from_stale(way):
            figures["from_stale"] = rounded(from_stale.max_abs)
        return figures

    def from_own_new(self, way: WayAnswers) -> float:
        """Returns the largest difference between a way's answers and those of the new weights under a fresh name."""
        return top_distance(way["answers"], self.engine["new"]).max_abs

    def _is_like_stale_reference(self, way: WayAnswers) -> bool:
        """Returns whether the way answers as the reference does on the old weights' prefix."""
        from_stale = self._from_stale(way)
        return from_stale is not None and not from_stale.exceeds(self.from_reference)

    def _from_stale(self, way: WayAnswers) -> Distance | None:
        stale = self.reference.get("stale")
        return top_distance(way["answers"][: len(stale)], stale) if stale else None

    def _outcome(self, way: WayAnswers) -> SwapOutcome:
        if "refused" in way:
            return "refused"
        if self._is_new(way["answers"]):
            return self._within_rounding(way)
        if self._is_new(way["without_prefixes"]):
            return "stale_cache"
        if self._only_images_are_stale(way):
            return "stale_images"
        if not top_distance(way["without_prefixes"], self.engine["old"]).exceeds(self.from_itself):
            return "stale_adapter"
        # An older server can't be asked to pass its cache by.
        return "stale_cache" if self._is_like_stale_reference(way) else "swap_wrong"

    def _within_rounding(self, way: WayAnswers) -> SwapOutcome:
        """Returns the outcome of answers that are near the new weights'. After a small update, stale ones are too.

        An engine that repeats itself exactly still gives those away, however wide its dtype's tolerance is.
        """
        answers, new = way["answers"], self.engine["new"]
        if not _is_same(answers, new):
            if _is_same(way["without_prefixes"], self.engine["old"]):
                return "stale_adapter"
            from_stale = self._from_stale(way)
            if from_stale and _is_same(way["without_prefixes"], new):
                from_new = top_distance(answers, self.reference["new"])
                if TIMES_NEARER * from_stale.mean_abs < from_new.mean_abs:
                    return "stale_cache"
        return "safe" if self._would_show(answers) else "unsure"

    def _is_new(self, answers: Sequence[TopTokens]) -> bool:
        """Returns whether these are the new weights' answers to as many of the prompts, up to rounding."""
        return not top_distance(answers, self.engine["new"][: len(answers)]).exceeds(self.from_itself)

    def _would_show(self, answers: Sequence[TopTokens]) -> bool:
        """Returns whether answers that pass for the new weights' could not have come from the old, or their prefix."""
        if self.misses_cache:
            return False
        is_exact = _is_same(answers, self.engine["new"])
        tolerance = SAME if is_exact else self.from_itself
        if not top_distance(self.engine["old"], self.engine["new"]).exceeds(tolerance):
            return False
        if is_exact or self.engine["cache_block"] == 0:
            return True
        stale = self.reference.get("stale")
        return bool(stale and top_distance(stale, self.reference["new"][: len(stale)]).exceeds(tolerance))

    def _only_images_are_stale(self, way: WayAnswers) -> bool:
        if "without_images" in way:
            return self._is_new(way["without_images"])
        # A server's cache of images can't be emptied, so the prompts without images must show it.
        text_prompts = sum(not has_images(ids) for ids in self.engine["prompts"])
        has_both = 0 < text_prompts < len(self.engine["prompts"])
        return self.adapts_images and has_both and self._is_new(way["without_prefixes"][:text_prompts])


def _is_same(answers: Sequence[TopTokens], expected: Sequence[TopTokens]) -> bool:
    return not top_distance(answers, expected).exceeds(SAME)
