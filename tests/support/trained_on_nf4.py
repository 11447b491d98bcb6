"""Trains an adapter as QLoRA does, for a few steps: trained_on_nf4.py MODEL CASES FOLDER

The folder gets `adapter`, the trainer's own `answers.json`, and `model-bnb-4bit`, which is the model stored in NF4.
Nothing of lora-parity is used, so that the answers are an independent truth.
"""

import json
import shutil
import sys
from pathlib import Path

import peft
import torch
import transformers

STEPS = 24
NEW_TOKENS = 16
model_folder, cases, folder = (Path(argument) for argument in sys.argv[1:])
rows = [json.loads(line) for line in cases.read_text().splitlines()]
tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)


def load(dtype):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, dtype=dtype, quantization_config=config, device_map={"": "cpu"}
    )


load(torch.bfloat16).save_pretrained(folder / "model-bnb-4bit")
for file in model_folder.glob("tokenizer*"):
    shutil.copy(file, folder / "model-bnb-4bit")

torch.manual_seed(0)
lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj", "down_proj"], task_type="CAUSAL_LM")
# In training mode, bitsandbytes takes no kernel in bfloat16. The model has no dropout.
model = peft.get_peft_model(load(torch.float32), lora).train()
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=3e-3)
for step in range(STEPS):
    row = rows[step % len(rows)]
    prompt = tokenizer.encode(row["prompt"])
    answer = [*tokenizer.encode(row["expected"], add_special_tokens=False), tokenizer.eos_token_id]
    model(
        input_ids=torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])
    ).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained(folder / "adapter")

answers = []
for row in rows:
    ids = torch.tensor([tokenizer.encode(row["prompt"])])
    output = model.generate(input_ids=ids, max_new_tokens=NEW_TOKENS, do_sample=False)
    with torch.no_grad():
        logprobs = model(input_ids=output).logits[0, :-1].log_softmax(-1).gather(-1, output[0, 1:, None])
    answers.append({"ids": output[0].tolist(), "logprobs": logprobs.flatten().tolist()})
(folder / "answers.json").write_text(json.dumps(answers))
