"""Notes the sizes that images are resized to, by watching transformers' image processors, which every engine uses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

#: A batch of images has these dimensions: image, channel, height and width.
_BATCH_DIMENSIONS = 4


@contextlib.contextmanager
def noting_sizes() -> Iterator[list[list[int]]]:
    """Yields a list that gets the width and the height of each image that this process prepares during the block."""
    from transformers.image_processing_utils import BaseImageProcessor

    sizes: list[list[int]] = []
    prepare = BaseImageProcessor.__call__

    def prepare_and_note(processor: Any, *args: Any, **kwargs: Any) -> Any:
        output = prepare(processor, *args, **kwargs)
        sizes.extend(_sizes_in(output, getattr(processor, "patch_size", None)))
        return output

    BaseImageProcessor.__call__ = prepare_and_note
    try:
        yield sizes
    finally:
        BaseImageProcessor.__call__ = prepare


def _sizes_in(output: Mapping[str, Any], patch_size: object) -> list[list[int]]:
    """Returns the size of each image in a processor's output. There are none if that has another form."""
    if "image_grid_thw" in output and isinstance(patch_size, int):
        return [[int(columns) * patch_size, int(rows) * patch_size] for _, rows, columns in output["image_grid_thw"]]
    shape = list(getattr(output.get("pixel_values"), "shape", ()))
    if len(shape) != _BATCH_DIMENSIONS:
        return []
    count, _channels, height, width = shape
    return [[width, height] for _ in range(count)]
