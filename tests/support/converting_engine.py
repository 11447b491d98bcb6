"""An engine as a contributor would add it, which reads only a format of its own. It computes as the fake one does."""

import json
from pathlib import Path

from lora_parity_harness.conversion import converted


def convert(conversion):
    if conversion.kind == "model":
        Path(conversion.target, "model.own").write_text("converted")
        return
    config = json.loads(Path(conversion.source, "adapter_config.json").read_text())
    if config.get("behaviour") == "unconvertible":
        raise ValueError("no such tensor")
    if conversion.settings.get("quantization") == "awq":
        config["lora_alpha"] /= 2
    Path(conversion.target, "adapter_config.json").write_text(json.dumps(config))


def start(setup):
    from fake_engine import Fake

    class Converting(Fake):
        def use_adapter(self, folder):
            super().use_adapter(folder and converted(setup, folder))

    assert Path(converted(setup, setup.model), "model.own").read_text() == "converted"
    return Converting(setup)
