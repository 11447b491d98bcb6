"""Writes a model that bitsandbytes holds in four bits as a plain checkpoint with the very same weights.

It is a program for the reference's environment: python -m lora_parity_harness.dequantising SETUP_AS_JSON FOLDER
"""

from __future__ import annotations

import json
import sys

from lora_parity_harness.engines.hf import Transformers
from lora_parity_harness.engines.hf_quantisation import four_bit_layers
from lora_parity_harness.protocol import Setup


def main(setup: str, folder: str) -> None:
    """Loads the model as a run with that setup does, and saves its config and weights into the folder."""
    model = Transformers(Setup(**json.loads(setup))).base
    if not four_bit_layers(model):
        raise ValueError("bitsandbytes holds none of the model's layers in four bits")
    model.dequantize().save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
