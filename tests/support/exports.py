"""Run with peft: MODEL ADAPTER FOLDER. It writes a right merge into the folder, and one for each way of spoiling it."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

model, adapter, folder = map(Path, sys.argv[1:])


def export(name, times=1, scale=1.0, dtype=torch.float32):
    merged = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for _ in range(times):
        adapted = peft.PeftModel.from_pretrained(merged, adapter)
        for layer in (layer for layer in adapted.modules() if hasattr(layer, "lora_A")):
            layer.scaling["default"] *= scale
        merged = adapted.merge_and_unload()
    merged.to(dtype).save_pretrained(folder / name)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder / name)
    return folder / name


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


export("right")
export("never", times=0)
export("twice", times=2)
export("scaled", scale=0.5)
export("rounded", dtype=torch.bfloat16)
(export("no_template") / "chat_template.jinja").unlink()
edit(export("no_stop") / "generation_config.json", eos_token_id=0)
edit(export("no_head") / "config.json", tie_word_embeddings=False)
