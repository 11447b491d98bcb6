"""Saves an adapter whose tokenizer and embeddings have two more tokens: python with_added_tokens.py MODEL OUT"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

model_folder, out = sys.argv[1:]
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(model_folder)
tokenizer.add_tokens(["<plan>", "</plan>"])
model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
config = LoraConfig(
    target_modules=["q_proj", "k_proj", "v_proj"],
    modules_to_save=["embed_tokens", "lm_head"],
    init_lora_weights=False,
    task_type="CAUSAL_LM",
)
get_peft_model(model, config).save_pretrained(out, save_embedding_layers=False)
tokenizer.save_pretrained(out)
