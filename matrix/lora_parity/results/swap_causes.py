"""The causes of a wrong answer after an adapter's weights are replaced, and the words for each way of doing that."""

from lora_parity.results.cause_type import CauseType

#: What is done in each way, to follow "after" or "if".
SWAP_WAYS = {
    "in_place_same_folder": "the adapter is loaded in place from the same folder",
    "in_place_new_folder": "the adapter is loaded in place from a new folder",
    "reload_same_folder": "the adapter is unloaded and loaded again from the same folder",
    "reload_new_folder": "the adapter is unloaded and loaded again from a new folder",
    "new_id_same_folder": "the adapter is loaded under a new id from the same folder",
    "new_id_new_folder": "the adapter is loaded under a new id from a new folder",
    "from_tensors": "the adapter is unloaded and loaded again from tensors",
    "new_name": "the adapter is loaded under a new name",
    "same_id": "the adapter is loaded under its old id without load_inplace",
    "overwritten": "the folder of an adapter that was loaded in place is overwritten",
}
#: The safe ways that can be advised, from the one that changes the least for a user. Each is given as what to do.
ADVISED_WAYS = {
    "reload_new_folder": "save each version of the adapter in a new folder, and load it from there",
    "new_name": "load each version of the adapter under a new name",
}

_ADVICE = "[{safe_way}, which was tried here and answers rightly]"

#: Each cause, by its code.
SWAP_CAUSES = {
    "stale_cache": CauseType(
        "{side} goes on from prefixes that the old weights left in its cache, {way}"
        "[; the reference answers the same, to {error:.1g}, when it does so too]",
        _ADVICE,
    ),
    "stale_images": CauseType(
        "{side} goes on using what the old weights made of an image, {way}", _ADVICE, kind="stale_cache"
    ),
    "stale_adapter": CauseType("{side} still answers with the old weights {way}", _ADVICE),
    "swap_wrong": CauseType("{side} answers with neither the old weights nor the new ones {way}", _ADVICE),
    "adapter_reread": CauseType(
        "{side} reads an adapter from disk again and again once it was loaded in place, so that overwriting its "
        "folder changes the answers with no call at all",
        "never write into a folder that is being served",
    ),
    "swap_unseen": CauseType(
        "stale weights or a stale prefix would change these answers by no more than rounding does",
        "compare in float32, or with an adapter that was trained for longer",
    ),
    "cache_unused": CauseType(
        "the prefix cache holds only blocks of {limit} tokens, and the check's prompts are shorter",
        "load each version of the adapter under a new name, which no cache can confuse",
        kind="swap_unseen",
    ),
}
