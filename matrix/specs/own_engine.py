"""An engine of your own, to start from: `engine: ./own_engine.py`. Only `start` and `generate` are required."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


class Mine:
    def __init__(self, setup):
        self.tokenizer = AutoTokenizer.from_pretrained(setup.tokenizer)
        dtype = "auto" if setup.dtype == "auto" else getattr(torch, setup.dtype)
        self.model = AutoModelForCausalLM.from_pretrained(setup.model, torch_dtype=dtype).to(setup.device)
        # It is started anew for each adapter, and with none for the base model.
        if setup.adapters:
            self.model = PeftModel.from_pretrained(self.model, setup.adapters[0])

    def tokenize(self, prompt):
        """The ids that your code makes of a text, or of chat messages."""
        if isinstance(prompt, str):
            return self.tokenizer(prompt)["input_ids"]
        text = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def generate(self, ids, settings):
        """The new ids. The settings have transformers' names."""
        inputs = torch.tensor([ids], device=self.model.device)
        settings = {"do_sample": False, **settings}
        return self.model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), **settings)[0, len(ids) :]

    @torch.no_grad()
    def score(self, ids):
        """The logprob of each token but the first."""
        inputs = torch.tensor([ids], device=self.model.device)
        logprobs = self.model(input_ids=inputs).logits[0, :-1].float().log_softmax(-1)
        return logprobs.gather(1, inputs[0, 1:, None])[:, 0]


start = Mine
