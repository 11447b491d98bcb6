"""Trains the embedded adapter against a running server, and writes what `lora_parity.live` says to verdicts.json.

python live_training.py URL vllm|sglang FOLDER
"""

import itertools
import json
import random
import sys
import urllib.request
from pathlib import Path

import peft
import torch
import transformers

from lora_parity.live import ParityCallback, compare

URL, ENGINE, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
SPECS = Path(__file__).resolve().parents[2] / "matrix/specs"
TOKENIZER = transformers.AutoTokenizer.from_pretrained(SPECS / "embedded/model")
TICKETS = [json.loads(line) for line in (SPECS / "ticket-router/cases.jsonl").read_text().splitlines()]
TEXTS = [ticket["prompt"] for ticket in TICKETS if "prompt" in ticket]
#: A text, a chat, and ids that are long enough for a prefix cache.
PROMPTS = [TEXTS[0], [{"role": "user", "content": "Where is my parcel?"}], TOKENIZER.encode(" ".join(TEXTS))[:140]]
SERVED_AS = "policy" if ENGINE == "vllm" else "base:policy"
HEALTHY_STEPS = 20
versions = itertools.count()
# The server keeps a core busy, and threads that wait for each other would crawl beside it.
torch.set_num_threads(1)


def post(action, **body):
    route = f"{URL if ENGINE == 'vllm' else URL.removesuffix('/v1')}/{action}_lora_adapter"
    request = urllib.request.Request(route, json.dumps(body).encode(), {"Content-Type": "application/json"})
    urllib.request.urlopen(request).close()


def sync(model, name=None, **config):
    """Gives the server the model's adapter, from a new folder unless one is named."""
    version = next(versions)
    folder = FOLDER / (name or f"version-{version}")
    model.save_pretrained(folder)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    if version:
        post("unload", lora_name="policy")
    post("load", lora_name="policy", lora_path=str(folder))


def new_model(dtype=torch.float32):
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(SPECS / "embedded/model").to(dtype)
    config = peft.LoraConfig.from_pretrained(SPECS / "embedded/adapter")
    config.lora_dropout = 0.1
    return peft.PeftModel.from_pretrained(base, SPECS / "embedded/adapter", config=config, is_trainable=True)


class Sync(transformers.TrainerCallback):
    """Syncs after each step but one."""

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step != HEALTHY_STEPS:
            sync(model)


def train(callbacks, dtype=torch.float32, learning_rate=1e-5):
    model = new_model(dtype)
    if callbacks:
        sync(model)
    rows = [TOKENIZER.encode(text)[:24] for text in TEXTS]
    arguments = transformers.TrainingArguments(
        FOLDER / "run",
        max_steps=HEALTHY_STEPS + 2,
        learning_rate=learning_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in rows]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, processing_class=TOKENIZER, callbacks=callbacks
    )
    trainer.train()
    return trainer


def summary(verdict):
    cause = verdict.cause
    return {"status": verdict.status, "kind": cause and cause.kind, "fields": cause and cause.fields, **verdict.figures}


def loop(**keywords):
    callback = ParityCallback(url=URL, served_as=SERVED_AS, prompts=PROMPTS, every=1)
    trainer = train([Sync(), callback], **keywords)
    return trainer, [summary(verdict) for verdict in callback.verdicts.values()]


def ask(model, served_as=SERVED_AS, **keywords):
    return summary(compare(model, TOKENIZER, url=URL, served_as=served_as, prompts=PROMPTS, **keywords))


def nudge(model, size):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight += size * weight.std() * torch.randn_like(weight)


def state_of(model):
    parameters = [(p.tolist(), p.requires_grad, p.grad is None or p.grad.tolist()) for p in model.parameters()]
    modes = [module.training for module in model.modules()]
    return parameters, modes, torch.get_rng_state().tolist(), random.getstate()


results = {}
trainer, results["loop"] = loop()
results["logged"] = [entry["parity/differs"] for entry in trainer.state.log_history if "parity/differs" in entry]
unwatched = train([]).model
results["trains_alike"] = all(map(torch.equal, trainer.model.parameters(), unwatched.parameters()))
results["loop_in_bfloat16"] = loop(dtype=torch.bfloat16, learning_rate=1e-3)[1]

model = new_model().train()
sync(model, "one-folder")
model.get_input_embeddings().eval()
model(input_ids=torch.tensor([PROMPTS[2]]), labels=torch.tensor([PROMPTS[2]])).loss.backward()
before = state_of(model)
results["healthy"] = ask(model)
results["base"] = ask(model, "base")
results["state_is_kept"] = state_of(model) == before

nudge(model, 0.005)
sync(model, "one-folder")
results["same_folder"] = ask(model)
sync(model)
results["new_folder"] = ask(model)
results["tempered"] = ask(model, temperature=0.7)
results["untempered"] = ask(model, temperature=0.7, after_temperature=False)
for factor in (0.5, 0.9, 2):
    sync(model, lora_alpha=factor * 16)
    results[f"scale {factor}"] = ask(model)

unknown_to_compare = new_model()
sync(unknown_to_compare)
nudge(unknown_to_compare, 0.005)
results["first_call"] = ask(unknown_to_compare)
(FOLDER / "verdicts.json").write_text(json.dumps(results))
