"""The `swap` check: once an adapter's weights are replaced in a running engine, only the new ones may answer."""

import math
from collections.abc import Mapping
from typing import Any, get_args

from lora_parity.analysis.causes.evidence import RIGHT, Evidence
from lora_parity.analysis.checks.ways import changed_way
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.swaps import SwapJudge
from lora_parity.analysis.statistics import rounded
from lora_parity.results.findings import Diagnosis, Finding, Risk
from lora_parity.results.shapes import Fields, SwapKeys
from lora_parity.results.swap_causes import ADVISED_WAYS
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.protocol import SwapWay
from lora_parity_harness.requests import Swap, SwapRequest

WAYS: tuple[SwapWay, ...] = get_args(SwapWay)
#: No engine's docs advise these, but users fall into them. What they show is a latent risk, and no fault of the engine.
MISTAKES: tuple[SwapWay, ...] = ("same_id", "overwritten")
FAULTS = ("stale_cache", "stale_images", "stale_adapter", "swap_wrong")


def questions(replay: Replay) -> Asking[None]:
    """Asks for the next token after a few long prompts, before the adapter is replaced and after."""
    swap = Swap(replay.script.chats.prompts(replay.script.swapped))
    yield from replay.ask("swap", SwapRequest([swap], replay.adapter), Turn.RISKY)


def check(comparison: Comparison) -> Finding:
    """Returns whether the right side answers with the new weights alone, in each way that its engine documents."""
    judge = _judge(comparison)
    if "ways" not in judge.engine:
        return _on_trainers_library(comparison)

    swaps: dict[str, SwapKeys] = {
        way: judge.figures(judge.engine["ways"][way]) for way in WAYS if way in judge.engine["ways"]
    }
    documented = [way for way in WAYS if way in swaps and way not in MISTAKES and swaps[way]["outcome"] != "refused"]
    failed = [way for way in documented if swaps[way]["outcome"] in FAULTS]
    safe = [way for way in documented if swaps[way]["outcome"] == "safe"]
    figures: dict[str, Any] = {"ways": documented, "failed_ways": failed, "safe_ways": safe, "swaps": swaps}
    figures["tolerance"] = {"max_abs": rounded(judge.from_itself.max_abs), "source": judge.from_itself.source}
    figures["max_abs"] = rounded(max(judge.from_own_new(judge.engine["ways"][way]) for way in documented))
    if failed:
        return coded_finding("differs", "swapped", figures, **_distances(failed[0], swaps))
    if safe != documented:
        return coded_finding("inconclusive", "swap_unseen", figures)
    return Finding("agree", figures=figures)


def _judge(comparison: Comparison) -> SwapJudge:
    left, right = comparison.left, comparison.right
    return SwapJudge(
        engine=right.items("swap")[0]["swap"],
        reference=left.items("swap")[0]["swap"] if left.has("swap") else {},
        from_itself=comparison.tolerance_from_itself(),
        from_reference=comparison.tolerance(),
        adapts_images=bool(right.image_modules),
    )


def _on_trainers_library(comparison: Comparison) -> Finding:
    """Returns the finding for a side that replaces nothing. As the reference, it has given what it was asked for."""
    figures: dict[str, Any] = {"ways": [], "failed_ways": []}
    if comparison.left is comparison.right:
        return Finding("agree", figures=figures)
    reason = "it keeps nothing between requests, so no old weights can answer"
    return coded_finding("unsupported", "unmeasured", figures | {"lacking": True}, message=reason)


def _distances(way: str, swaps: Mapping[str, SwapKeys]) -> Fields:
    return {"way": way, "after": swaps[way]["from_new"], "before": swaps[way]["from_old"]}


def compare(comparison: Comparison) -> Finding:
    """Returns whether a way is safe in one of two runs, and not in the other."""
    finding, way = changed_way(check, comparison)
    if way is None:
        return finding
    return coded_finding("differs", "swapped", finding.figures, **_distances(way, finding.figures["swaps"]))


def cause(evidence: Evidence) -> Diagnosis:
    """Returns what answered in the first way that fails."""
    figures = evidence.findings["swap"].figures
    return _cause_in(evidence, figures["failed_ways"][0])


def _cause_in(evidence: Evidence, way: SwapWay) -> Diagnosis:
    figures = evidence.findings["swap"].figures
    swap: SwapKeys = figures["swaps"][way]
    fields = Fields(side=evidence.names[RIGHT], way=way)
    advised = [safe_way for safe_way in ADVISED_WAYS if safe_way in figures["safe_ways"]]
    if advised:
        fields["safe_way"] = advised[0]
    if swap["outcome"] == "stale_cache" and swap.get("from_stale", math.inf) <= evidence.comparison.tolerance().max_abs:
        fields["error"] = swap["from_stale"]
    return coded_cause(swap["outcome"], **fields)


def cause_if_inconclusive(evidence: Evidence) -> Diagnosis:
    """Returns why an unsafe way might not have shown."""
    judge = _judge(evidence.comparison)
    if judge.misses_cache:
        return coded_cause("cache_unused", limit=judge.engine["cache_block"] or 0)
    return coded_cause("swap_unseen")


def risks(evidence: Evidence) -> list[Risk]:
    """Returns a risk for each of the users' mistakes after which other weights answer than they would think."""
    swaps = evidence.findings["swap"].figures.get("swaps", {})
    listed = []
    if swaps.get("same_id", {}).get("outcome") in FAULTS:
        listed.append(_risk("same_id", swaps, _cause_in(evidence, "same_id")))
    # The old weights were written back, so they answer only if they were read again or had never left.
    is_replaced = "in_place_new_folder" in swaps and swaps["in_place_new_folder"]["outcome"] != "stale_adapter"
    if is_replaced and swaps["overwritten"]["outcome"] == "stale_adapter":
        listed.append(_risk("overwritten", swaps, coded_cause("adapter_reread", side=evidence.names[RIGHT])))
    return listed


def _risk(way: SwapWay, swaps: Mapping[str, SwapKeys], risk_cause: Diagnosis) -> Risk:
    finding = coded_finding("agree", "swapped", **_distances(way, swaps))
    return Risk(way, "swap", finding.reason, risk_cause, **finding.coding)
