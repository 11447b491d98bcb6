"""Works out a miniature's config and the shapes of its tensors: python -m lora_parity_harness.layout MODEL NEEDS FOLDER

MODEL needs no weights. NEEDS is JSON. The result is layout.json in FOLDER, and holds no weights either.
"""

from __future__ import annotations

import dataclasses
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from lora_parity_harness import shrinking
from lora_parity_harness.model_classes import whole_class
from lora_parity_harness.model_files import flattened

#: By the encoder's type: where transformers saves another name than the published checkpoints, and the engines, have.
PUBLISHED_NAMES = dict.fromkeys(
    ("siglip_vision_model", "clip_vision_model"), ("vision_tower.", "vision_tower.vision_model.")
)
#: Beside the embeddings. With more, the rules have missed a size.
MOST_PARAMETERS = 400_000_000


def build(folder: Path, device: str, trust: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    with torch.device(device):
        return whole_class(config).from_config(config, trust_remote_code=trust).eval()


def layers_for_every_kind(model: Any) -> int:
    """How many of the first layers it takes to have one of each kind."""
    text = flattened(model.config.to_dict())
    count = shrinking.size_of(text, shrinking.LAYERS)
    stacks = (
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == count and "vis" not in name
    )
    lists = [value for value in text.values() if isinstance(value, list) and len(value) == count]
    kinds = [
        repr(
            [
                [(name, tensor.shape) for name, tensor in layer.named_parameters()],
                [[flag for flag in vars(part).values() if isinstance(flag, bool)] for part in layer.modules()],
                [values[at] for values in lists],
            ]
        )
        for at, layer in enumerate(next(stacks, ()))
    ]
    return 1 + max(map(kinds.index, kinds), default=0)


def shapes_of(model: Any) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def stored_tensors(model: Any, folder: Path) -> dict[str, Any]:
    """As a checkpoint has them: each one's shape, and the value that its class fills it with, if it has one."""
    model.save_pretrained(folder, safe_serialization=True)
    old, new = PUBLISHED_NAMES.get(getattr(getattr(model.config, "vision_config", None), "model_type", ""), ("", ""))
    found = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, framework="pt") as weights:
            for key in weights.keys():  # noqa: SIM118 - it is not a dict
                shape = weights.get_slice(key).get_shape()
                values = weights.get_tensor(key).unique().tolist() if len(shape) < 2 else []
                name = key if new in key else key.replace(old, new, 1)
                found[name] = {"shape": shape, "fill": values[0] if len(values) == 1 else 0}
    return found


def layout(model: Path, needs: shrinking.Needs, folder: Path, trust: bool) -> dict[str, Any]:
    real = build(model, "meta", trust)
    stored, resolved = json.loads((model / "config.json").read_bytes()), real.config.to_dict()
    needs = dataclasses.replace(needs, layers=max(needs.layers, layers_for_every_kind(real)))
    config = shrinking.shrunk(stored, resolved, needs)
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    for code in model.glob("*.py"):
        shutil.copyfile(code, folder / code.name)
    if build(folder, "meta", trust).num_parameters(exclude_embeddings=True) > MOST_PARAMETERS:
        raise ValueError("its config has sizes that this tool doesn't know how to shrink")
    small = build(folder, "cpu", trust)
    with torch.no_grad():
        # What can't run is the rules' fault, and must not come to light as an engine's.
        small(input_ids=torch.tensor([[1, 2, 3]]))
    return {
        "config": config,
        "architecture": type(real).__name__,
        "shrunk": dict(shrinking.changes(stored, resolved, config)),
        "real": shapes_of(real),
        "small": shapes_of(small),
        "stored": stored_tensors(small, folder / "saved"),
    }


if __name__ == "__main__":
    asked, out = json.loads(sys.argv[2]), Path(sys.argv[3])
    trusted = asked.pop("trust_remote_code")
    (out / "layout.json").write_text(json.dumps(layout(Path(sys.argv[1]), shrinking.Needs(**asked), out, trusted)))
