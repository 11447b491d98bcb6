"""The causes that lie in how images are prepared. Those that a server's flag can mend are in `server_causes`."""

from lora_parity.results.cause_type import CauseType

_PROVED = "; the reference scores the same when it does so too"

#: Each cause, by its code.
IMAGE_CAUSES = {
    "image_dropped": CauseType(
        "{side} never gives its model the image",
        "check that its chat template writes a mark for an image, and that it is started to take images",
    ),
    "image_attention": CauseType(
        "in {side} an image's tokens attend only to earlier ones, where the model has them attend to each other"
        + _PROVED,
        "choose an attention backend that can do so, such as Triton's",
    ),
    "image_resized": CauseType(
        "{side} resizes images in another way: it makes {actual} where the other side makes {expected}",
        "give the server's image processor the trainer's settings",
    ),
    "image_resampled": CauseType(
        "{side} resizes images with {habit}" + _PROVED,
        "give the server's image processor the trainer's `resample` and `use_fast`, or send images resized",
        kind="image_resized",
    ),
    "image_unturned": CauseType(
        "{side} doesn't turn a photo upright by its EXIF tag, as `datasets` and transformers' load_image do",
        "turn each image with Pillow's ImageOps.exif_transpose before you send it",
        kind="image_rotation",
    ),
    "image_colours": CauseType(
        "{side} {habit}" + _PROVED,
        "send images in RGB, converted as they were for training; transformers uses Pillow's convert('RGB')",
    ),
    "image_unscaled": CauseType(
        "{side} neither scales nor normalises an image's values" + _PROVED,
        "write `image_mean` and `image_std` into the preprocessor_config.json that the server reads",
        kind="image_colours",
    ),
    "image_ignored": CauseType(
        "the answer of {side} doesn't depend on the image",
        "check that the served model has the weights of its tower and projector, and the settings of its processor",
    ),
    "image_idle": CauseType(
        "not even the reference's answer depends on the image, so a fault with images could not show",
        "check that the model has trained weights in its tower and projector",
        kind="image_ignored",
    ),
    "image_features": CauseType(
        "{side} scores text as the other side does, and differs only after an image; no known way of reading or "
        "resizing the image explains it, so it lies in the processor, the tower, or the attention to an image's tokens",
        "compare the two sides' settings for images, and bisect the engine",
    ),
    "tower_refused": CauseType(
        "the engine takes no adapter in a tower or a projector, and this one has weights in {ignored}",
        "merge the adapter and serve that",
        mended_by=("merge",),
    ),
    "tower_unmeasured": CauseType(
        "the adapter has trained weights in {ignored}, which only images pass through, and no case has an image",
        "add cases with images, or built-in ones with `cases: {{path: ..., images: drawn}}`",
        kind="tower_unseen",
    ),
    "tower_too_weak": CauseType(
        "the adapter's part in {ignored} moves these cases' logprobs by no more than rounding does",
        "add cases with images like those that it was trained on, or compare in float32",
        kind="tower_unseen",
    ),
}
