"""The causes that lie in a trainer's quantised model. `results.causes` takes them into its table."""

from lora_parity.results.cause_type import CauseType

#: The code of the cause that is proved, and the kind of all of these.
TRAINED_QUANTISED = "trained_quantised"

#: Each cause, by its code.
QUANTISED_CAUSES = {
    TRAINED_QUANTISED: CauseType(
        "the adapter was trained on the model in {expected}, and is served on the original weights",
        "serve it on the weights that it was trained on, in {expected} or dequantised",
        mended_by=("dequantised",),
    ),
    "other_quantisation": CauseType(
        "the adapter was trained on the model in {expected}, and this run has it in {actual}",
        "serve it on the weights that it was trained on, in {expected} or dequantised",
        kind=TRAINED_QUANTISED,
        mended_by=("dequantised",),
    ),
    "quantised_to_serve": CauseType(
        "this run has the model in {actual}, and the reference has it unquantised",
        "if it was trained in {actual}, say so with the reference's `quantization`; else the difference is what "
        "quantising costs, unless the run also differs without it",
        kind="settings",
    ),
    "quantisation_unproved": CauseType(
        "the adapter was trained on the model in {expected}, which may be all that differs; the reference could not "
        "be run on the original weights to tell[ ({message})]",
        "run this where the unquantised model fits",
        kind=TRAINED_QUANTISED,
    ),
    "quantisation_unmeasured": CauseType(
        "the adapter was trained on the model in {expected}, and the command's own quantisation can't be run here",
        "run this on a GPU",
        kind=TRAINED_QUANTISED,
    ),
}
