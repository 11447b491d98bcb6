"""Why a prompt ends differently when it is not alone."""

from __future__ import annotations

from lora_parity.diagnosis.evidence import Evidence
from lora_parity.diagnosis.scoring import broken, varying
from lora_parity.results.values import Diagnosis

ONLY = {
    "together": ("on the batch", "check the attention mask and position ids of padded prompts"),
    "crowded": ("on the batch under load", "lower the number of requests that run at once"),
    "mixed": ("on the other adapters in the batch", "give the engine a slot for every adapter, or serve one alone"),
    "cached": ("on the prefix cache", "turn prefix caching off"),
    "reloaded": ("on the weights that its name had before", "give each version of an adapter a new name and id"),
}


def of_batch(evidence: Evidence) -> Diagnosis | None:
    if found := broken(evidence, "batch"):
        return found
    side, name = evidence.comparison.right, evidence.names[1]
    way = evidence.findings["batch"].figures["failed_ways"][0]
    if way == "repeated":
        return varying(name)
    warned = any("right-padding" in warning for warning in side.records["batch"].warnings)
    if way == "together" and (warned or side.loaded.get("padding_side") == "right"):
        text = f"{name} pads on the right, so shorter prompts are continued from a pad token"
        return Diagnosis("right_padding", text, 'set the tokenizer\'s padding_side to "left" for generation')
    return Diagnosis("batch", f"an answer of {name} depends {ONLY[way][0]}", ONLY[way][1])
