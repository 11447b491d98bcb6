"""Chooses the checks that are made for a spec."""

from typing import Any

from lora_parity.core.checks import CHECKS, greedy_settings, in_ladder_order
from lora_parity.spec.cases import Case
from lora_parity.spec.document import Document
from lora_parity.spec.schema import SpecFile


def choose_checks(
    document: Document, file: SpecFile, generations: list[dict[str, Any]], cases: list[Case], *, with_images: bool
) -> list[str]:
    """Returns the checks that the spec lists, or else all that apply to it, in the order in which they are made.

    `generations` holds the generation settings of each entry, with the reference's first. `with_images` says whether
    the cases that are compared have images. `image` is then made in any case, since the other checks rest on it.
    """
    any_entry_samples = any(generation.get("do_sample") for generation in generations)
    for check in ("adapter", "swap"):
        if check in file.checks and not file.adapters:
            raise document.error(("checks",), f"the `{check}` check needs at least one adapter under `adapters`.")
    if "generation" in file.checks and any_entry_samples:
        cause = "the `generation` check compares ids, so it can't be made with `do_sample`. Use `sampling`."
        raise document.error(("checks",), cause)
    if "image" in file.checks and not with_images:
        cause = "the `image` check needs cases with images. `cases: {path: ..., images: drawn}` adds built-in ones."
        raise document.error(("checks",), cause)
    if file.checks:
        return in_ladder_order({*file.checks, "image"} if with_images else file.checks)

    greedy = greedy_settings(generations[0])
    any_entry_is_not_greedy = any(generation != greedy for generation in generations)
    any_case_has_answers = any(case.expected is not None or case.choices for case in cases)
    spec_has = {
        "anything": True,
        "images": with_images,
        "adapters": bool(file.adapters),
        "settings": any_entry_is_not_greedy and not any_entry_samples,
        "sampling": any_entry_samples or bool(file.samples),
        "answers": bool(file.task) or any_case_has_answers,
        "never": False,
    }
    return [name for name, check in CHECKS.items() if spec_has[check.default_with]]
