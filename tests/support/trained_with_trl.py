"""Trains an adapter with TRL: python trained_with_trl.py MODEL OUT

It has rank 32, a chat template of its own, and ends its answers with another token than the model does. It writes the
trainer's own answers to a few tickets into OUT/answers.json.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

STOP = "<|start|>"
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ '### Route:\\n' + message.content + eos_token }}"
    "{% else %}{{ '### Ticket:\\n' + message.content + '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Route:\\n' }}{% endif %}"
)
ROUTES = {
    "My parcel is late": "shipping",
    "Where is my parcel?": "shipping",
    "I was charged twice": "billing",
    "My invoice is wrong": "billing",
}

model_folder, out = sys.argv[1], Path(sys.argv[2])
tokenizer = AutoTokenizer.from_pretrained(model_folder, eos_token=STOP)
tokenizer.chat_template = TEMPLATE
rows = [
    {"prompt": [{"role": "user", "content": ticket}], "completion": [{"role": "assistant", "content": route}]}
    for ticket, route in ROUTES.items()
]
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32),
    SFTConfig(
        output_dir=str(out / "run"),
        max_steps=60,
        learning_rate=3e-3,
        per_device_train_batch_size=len(rows),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    ),
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=32, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model(str(out / "adapter"))

answers = {}
for ticket in ROUTES:
    chat = [{"role": "user", "content": ticket}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = trainer.model.eval().generate(**inputs, max_new_tokens=32, eos_token_id=tokenizer.eos_token_id)
    answers[ticket] = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])
assert answers == {ticket: route + STOP for ticket, route in ROUTES.items()}, answers
(out / "answers.json").write_text(json.dumps(ROUTES))
