"""The cases and the weak adapter of one seed. The texts are model-written, and none is among the tool's own."""

import json
import random
import shutil

import numpy as np
from safetensors.numpy import save_file

from lora_parity.models.modules import TextModules

CASES = 8
TEMPLATE = "### Instruction:\nRoute the support ticket.\n### Input:\n{}\n### Response:\n"
PRODUCTS = ["kettle", "router", "tablet", "bicycle", "printer", "headset", "camera", "blender", "watch", "speaker"]
COMPLAINTS = [
    "You billed me twice for the {}.",
    "I want my money back for the {}.",
    "My {} has not come yet.",
    "The box was crushed and the {} is cracked.",
    "The {} keeps switching itself off.",
    "Why does the invoice for my {} show a different price?",
    "Cancel the {}.",
    "I can't log in to set up the {}.",
    "The {} was left at the wrong house, and it does not work.",
    "Is the {} still on its way?",
]
TEXTS = [
    "Salt lowers the freezing point of water, which is why the council spreads it on the roads before the",
    "She had rehearsed the speech all week, but when the lights came up she looked at the front row and",
    "SELECT name, count(*) FROM orders JOIN customers ON orders.customer = customers.id GROUP BY",
    "Plant the bulbs in October, pointed end up, at three times their own depth, and then water the",
    "By 1914 the railway carried more grain than the river, and the barge owners had begun to sell the",
    "If the battery light stays on after the engine has started, stop the car and check the belt on the",
    "Our trial enrolled 412 adults, of whom half were given the drug and the other half were given a",
    "Le train pour Lyon part à huit heures, mais il faut arriver à la gare avant le",
    "Knights move two squares one way and one square the other, and they are the only pieces that can",
    "After the storm the beach was covered in kelp, rope and the broken planks of a",
    "Interest is worked out daily and added to the account on the last working day of the",
    "Octopuses have three hearts, and two of them do nothing but pump blood through the",
    "for line in sys.stdin:\n    name, size = line.split()\n    total[name] +=",
    "Visitors are asked to leave umbrellas at the desk and not to use flash anywhere in the",
    "Light from the nearest star takes four years to reach us, so we see the star as it",
    "He mended clocks for forty years, and never in all that time did he own a",
    "Unless both parties agree otherwise, the seller bears the cost of delivery and the buyer bears the",
    "Rice should be rinsed until the water runs clear, then left to soak while you chop the",
]
QUESTIONS = [
    "Why is the sky blue?",
    "Give me a name for a grey cat.",
    "How many legs has a spider?",
    "What is the capital of Peru?",
    "Translate 'good morning' into German.",
    "How do I boil an egg?",
]


def write_cases(folder, seed, chats):
    draw = random.Random(seed)
    tickets = [TEMPLATE.format(text.format(draw.choice(PRODUCTS))) for text in draw.sample(COMPLAINTS, CASES)]
    asked = [{"messages": [{"role": "user", "content": text}]} for text in draw.sample(QUESTIONS, 2 * chats)]
    templated = [{"prompt": text} for text in tickets]
    varied = [{"prompt": text} for text in draw.sample(TEXTS, CASES - len(asked))] + asked
    for name, cases in {"templated": templated, "beams": templated, "varied": varied}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))


def write_random_adapter(model, folder, seed, spread=0.02):
    """Rank 8, alpha 16, every projection. On SmolLM2, the default spread of B gives twice bfloat16's noise."""
    draw, tensors = np.random.RandomState(seed), {}
    for module in sorted(TextModules(model).projections, key=lambda module: f"{module.name}.weight"):
        (outputs, inputs), name = module.sizes, f"base_model.model.{module.name}"
        tensors[f"{name}.lora_A.weight"] = np.float32(draw.uniform(-1, 1, (8, inputs)) / inputs**0.5)
        tensors[f"{name}.lora_B.weight"] = np.float32(draw.normal(0, spread, (outputs, 8)))
    targets = sorted({key.split(".")[-3] for key in tensors})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 16, "bias": "none"}
    config |= {"fan_in_fan_out": True} if module.inputs_first else {}
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": targets}))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def write_penalised_model(model, folder):
    """The same model, with a repetition penalty among its generation defaults."""
    if not folder.exists():
        shutil.copytree(model, folder)
        defaults = folder / "generation_config.json"
        defaults.write_text(json.dumps(json.loads(defaults.read_text()) | {"repetition_penalty": 1.3}))
