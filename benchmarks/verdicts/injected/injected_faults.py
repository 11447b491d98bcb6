"""Alters the real transformers and peft under the harness, or one block of any engine, as the variable INJECT says.

It is installed only in the benchmark's environments, where its .pth file loads it.
"""

import os

NAME, _, ARGUMENT = os.environ.get("INJECT", "").partition(" ")
BOS = 1


def emulate_half():
    """Half-precision matrix products in float32, rounded back, as a GPU computes them. It is 4 times faster here."""
    import torch

    linear = torch.nn.functional.linear

    def widened(x, weight, bias=None):
        if x.dtype == torch.float32:
            return linear(x, weight, bias)
        if not hasattr(weight, "wide"):
            weight.wide = weight.detach().float()
        return linear(x.float(), weight.wide, bias if bias is None else bias.float()).to(x.dtype)

    torch.nn.functional.linear = widened


def altered(Transformers):
    import torch

    class Altered(Transformers):
        def __init__(self, setup):
            super().__init__(setup)
            self.scores_together &= NAME != "padded"

        def _load(self):
            if NAME == "rope":
                self.options["rope_parameters"] = {"rope_type": "default", "rope_theta": float(ARGUMENT)}
            if NAME == "dtype":
                self.options["dtype"] = getattr(torch, ARGUMENT)
            model = super()._load()
            if NAME == "nan":
                mlps = [module for name, module in model.named_modules() if name.endswith(".mlp")]
                mlp = mlps[2 * len(mlps) // 3]
                mlp.register_forward_hook(lambda _, __, out: out.masked_fill(out == out.max(), torch.inf))
            if NAME == "beams":
                model.generation_config.length_penalty = float(ARGUMENT)
            return model

        def _adapted(self, folder):
            model = super()._adapted(folder)
            if NAME == "stop":
                self.base.generation_config.eos_token_id = None
            for name, layer in model.named_modules():
                parts = name.split(".")
                if NAME == "drop" and {parts[-1], ".".join(parts[-4:-2] + parts[-1:])} & set(ARGUMENT.split()):
                    layer.scaling["default"] = 0
                if hasattr(layer, "lora_A") and NAME == "scale":
                    layer.scaling["default"] *= float(ARGUMENT)
                if hasattr(layer, "lora_A") and NAME == "dropout":
                    layer.lora_dropout["default"] = torch.nn.Dropout(float(ARGUMENT)).train()
            return model

        def tokenize(self, prompt):
            if NAME == "template" and not isinstance(prompt, str):
                prompt = [{"role": "system", "content": "Be brief."}, *prompt]
            if NAME == "tokenizer" and isinstance(prompt, str):
                return [token for part in prompt.partition(" ") for token in self.encode(part)]
            ids = super().tokenize(prompt)
            start = {"bos_missing": [], "bos_doubled": [BOS, BOS], "bos_different": [0]}.get(NAME, [BOS])
            return start + ids[1:] if ids[0] == BOS else ids

        def _inputs(self, prompts):
            inputs = super()._inputs(prompts)
            if NAME == "unmasked":
                inputs["attention_mask"].fill_(1)
            return inputs

        def score(self, prompt):
            if NAME != "padded":
                return super().score(prompt)
            from lora_parity_harness.engines.hf import _scored

            ids = prompt.ids
            inputs = self._inputs([ids, [BOS] * (len(ids) + 7)])
            inputs = {name: rows[:1] for name, rows in inputs.items()}
            positions = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
            with torch.no_grad():
                return _scored(self.model(**inputs, position_ids=positions).logits[0, 7:-1], ids[1:])

        def generate_together(self, prompts, settings):
            if NAME != "stuck":
                return super().generate_together(prompts, settings)
            # Every step after the first gives the logits of the first again.
            first = []

            def stuck(_module, _inputs, logits):
                first.append(logits[:, -1:])
                return first[0]

            hook = self.base.lm_head.register_forward_hook(stuck)
            try:
                return super().generate_together(prompts, settings)
            finally:
                hook.remove()

    return Altered


def start(setup):
    from lora_parity_harness.engines import hf

    emulate_half()
    return altered(hf.Transformers)(setup)


def plant_in_block():
    """In whichever process a model is first called, it makes each channel of one module's output larger or smaller."""
    import torch

    end, strength = ARGUMENT.split()

    def alter(_module, _arguments, output):
        first, *rest = output if isinstance(output, tuple) else [output]
        signs = torch.randint(2, first.shape[-1:], generator=torch.Generator().manual_seed(0)) * 2 - 1
        first = first * (1 + float(strength) * signs).to(first.dtype)
        return (first, *rest) if isinstance(output, tuple) else first

    def discover(root, _arguments):
        if not hasattr(root, "planted"):
            for name, module in root.named_modules():
                if name.endswith(end) and not hasattr(module, "planted"):
                    module.register_forward_hook(alter)
                module.planted = True

    torch.nn.modules.module.register_module_forward_pre_hook(discover)


if NAME == "block":
    from lora_parity_harness.cpu import shims

    def apply_and_plant(*arguments, apply=shims.apply):
        apply(*arguments)
        plant_in_block()

    shims.apply = apply_and_plant
if os.environ.get("EMULATE_HALF"):
    from lora_parity_harness import engines

    engines.start = start
