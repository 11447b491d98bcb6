"""Picks the images that a cell keeps in small, so that a report can show them without the cases."""

from collections.abc import Mapping, Sequence

from lora_parity.results.cells import Output, ShownImage
from lora_parity.results.findings import Finding
from lora_parity.spec.cases import Case

MOST_IMAGES = 3


def shown_images(cases: Sequence[Case], findings: Mapping[str, Finding], outputs: Sequence[Output]) -> list[ShownImage]:
    """Returns the images of the cases that differ most, and then of those whose texts are quoted; or else the first."""
    with_images = {case.id: case for case in cases if case.images}
    named = []
    for finding in findings.values():
        if finding.status == "differs":
            named += [*finding.figures.get("differing", ())[:1], finding.figures.get("worst_case")]
    named += [output.case for output in outputs]
    chosen = [name for name in dict.fromkeys(named) if name in with_images] or list(with_images)[:1]
    images = [(name, image) for name in chosen for image in with_images[name].images]
    return [
        ShownImage(name, image.content.width, image.content.height, image.thumbnail)
        for name, image in images[:MOST_IMAGES]
    ]
