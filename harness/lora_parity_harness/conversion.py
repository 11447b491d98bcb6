"""Converts a model or an adapter for an engine that can't read it in the format that it was trained in.

As a program, it does one conversion for the cache: python -m lora_parity_harness.conversion CONVERTER JSON
"""

from __future__ import annotations

import json
import pkgutil
import sys
import tempfile

from lora_parity_harness.protocol import Conversion, Setup


def converted(setup: Setup, folder: str) -> str:
    """Returns the folder that holds the engine's own form of the model, or of an adapter.

    The model and the spec's adapters were converted before the engine started. An altered copy of an adapter, such as
    a decoy, is converted when it is first asked for.
    """
    if folder not in setup.converted:
        assert setup.converter
        target = tempfile.mkdtemp(prefix="converted-")
        convert = pkgutil.resolve_name(setup.converter)
        convert(
            Conversion("adapter", folder, setup.model, target, setup.settings, setup.dtype, setup.trust_remote_code)
        )
        setup.converted[folder] = target
    return setup.converted[folder]


def main(converter: str, conversion: str) -> None:
    """Runs the function that `converter` names, on a `Conversion` that is given as JSON."""
    convert = pkgutil.resolve_name(converter)
    convert(Conversion(**json.loads(conversion)))


if __name__ == "__main__":
    main(*sys.argv[1:])
