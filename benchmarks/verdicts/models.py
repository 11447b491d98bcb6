"""The models that the faults are injected into."""

import json
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

import awkward
from lora_parity.core.cache import Cache
from lora_parity.core.resources import HARNESS, LAYOUT_MAKER, SPECS
from lora_parity.models.miniature import Layout, write_model

#: These faults change only how an answer ends, and no random adapter ever ends one.
NEED_AN_ENDING = "stop token|beams weigh"


@dataclass(frozen=True)
class Model:
    #: A hub id, or the config of a model to make a miniature of.
    source: str | dict
    #: A pattern for the trials that can't be made on it, or in which the injection changes nothing.
    without: str = "$^"
    #: Without a trained adapter, a stronger random one takes its place.
    trained: Path | None = None
    chats: bool = True

    def takes(self, trial):
        return not re.search(self.without, f"{trial.name} {trial.dtype}")

    def folder(self, scratch):
        if isinstance(self.source, str):
            disable_progress_bars()
            wanted = ["*.json", "*.txt", "model.safetensors"]
            return Path(snapshot_download(self.source, allow_patterns=wanted, ignore_patterns="*/*"))
        if not (scratch / "model").exists():
            _write_miniature(self.source, scratch / "model")
        return scratch / "model"


def _write_miniature(config, folder):
    with tempfile.TemporaryDirectory() as scratch:
        real = shutil.copytree(SPECS / "embedded/model", Path(scratch, "real"))
        shared = {"vocab_size": 600, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "torch_dtype": "bfloat16"}
        (real / "config.json").write_text(json.dumps(config | shared))
        env = {"UV_CACHE_DIR": str(Cache.default().root / "uv"), **os.environ, "PYTHONPATH": str(HARNESS.parent)}
        awkward.with_peft("-m", LAYOUT_MAKER, real, '{"layers": 4, "trust_remote_code": false}', scratch, env=env)
        write_model(Layout(**json.loads(Path(scratch, "layout.json").read_text())), real, folder)


def _miniature(model_type, architecture, **more):
    config = {"model_type": model_type, "architectures": [architecture], "rope_theta": 1e6, **more}
    return Model(config, f"{NEED_AN_ENDING}|transformers 4.40.1")


MODELS = {
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", trained=SPECS / "ticket-router/adapter"),
    # It has no rotary positions, no first token of its own and no chat template, and neither engine has LoRA for it.
    # With eager attention in float16, transformers 4.57.6 gives it NaN in padded rows, so that pair is not healthy.
    "distilgpt2": Model(
        "distilbert/distilgpt2", f"{NEED_AN_ENDING}|rope|BOS|template|SGLang|vLLM|4.57.6, eager float16", chats=False
    ),
    "qwen3": _miniature("qwen3", "Qwen3ForCausalLM", hidden_size=5120, num_attention_heads=64, num_key_value_heads=8),
    "phi3": _miniature("phi3", "Phi3ForCausalLM"),
}
