"""Follows advice as a user would: from its text alone."""

import json
import re
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

WEIGHTS = "adapter_model.safetensors"

#: Run with peft: MODEL, and then ADAPTER ADVICE OUT for each.
MERGE = """
import sys, peft, torch, transformers
for adapter, advice, out in zip(*[iter(sys.argv[2:])] * 3):
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    if "give lm_head a copy of its weights and set tie_word_embeddings to false" in advice:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
"""


def follow(advice, source, target):
    """Writes the adapter as it is after each of the steps in the advice."""
    shutil.copytree(source, target)
    tensors, config = load_file(source / WEIGHTS), json.loads((source / "adapter_config.json").read_text())
    if found := re.search("replace `(.+?)` at the start of the keys with `(.+?)`", advice):
        tensors = {re.sub(f"^{re.escape(found[1])}", found[2], key): value for key, value in tensors.items()}
    for factor, module in re.findall(r"by ([\d.]+) in (\w+)", advice):
        tensors |= {key: value * float(factor) for key, value in tensors.items() if f"{module}.lora_B" in key}
    if found := re.search(r"with zeros to rank (\d+)", advice):
        tensors = {key: _padded(value, int(found[1]), axis="lora_B" in key) for key, value in tensors.items()}
    if found := re.search('set (".*) in adapter_config.json', advice):
        config |= json.loads(f"{{{found[1]}}}")
    if found := re.search(r"give (\w+) a lora_A and a lora_B of zeros in those layers", advice):
        # The embedded model has half as many key and value heads as query heads.
        for key, value in [item for item in tensors.items() if "q_proj" in item[0]]:
            zeros = np.zeros_like(value if "lora_A" in key else value[: len(value) // 2])
            tensors.setdefault(key.replace("q_proj", found[1]), zeros)
        config |= {"target_modules": sorted({*config["target_modules"], found[1]}), "exclude_modules": None}
    if "set lora_alpha in adapter_config.json to the value that it was trained with" in advice:
        config["lora_alpha"] = 16
    if "its config must name every module that its file has" in advice:
        config["target_modules"] = sorted({key.split(".")[-3] for key in tensors})
    save_file(tensors, target / WEIGHTS, metadata={"format": "pt"})
    (target / "adapter_config.json").write_text(json.dumps(config))


def _padded(matrix, rank, axis):
    return np.pad(matrix, [(0, (rank - size) * (at == axis)) for at, size in enumerate(matrix.shape)])
