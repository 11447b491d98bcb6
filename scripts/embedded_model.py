# /// script
# requires-python = "==3.11.*"
# dependencies = [
#     "torch==2.1.2", "transformers==4.33.0", "peft==0.4.0", "accelerate==0.20.3", "tokenizers==0.13.3",
#     "safetensors==0.3.3", "huggingface-hub==0.17.3", "numpy<2", "setuptools<70",
# ]
# ///
"""Makes the embedded model: a tokenizer, a small Llama and its ticket-router adapter, all from one seed.

`uv run` runs it with peft 0.4.0 and the first transformers that knows `rope_theta`, so that every
supported release opens what it saves. The training texts are model-written, and their labels model-labelled.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers

SEED = 0
VOCABULARY = 600
PAD, START, END = SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
#: The engines' attention kernels need a head size of at least 32. The widths are unequal, so that a transposed or
#: swapped tensor can't pass.
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
#: Not the default, so that a release which ignores the key shows it.
ROPE_THETA = 100_000.0
TARGETS = ["q_proj", "v_proj", "down_proj"]

TICKET = "### Instruction:\n{task}\n### Input:\n{text}\n### Response:\n"
PRODUCTS = [
    *("monitor", "keyboard", "charger", "lamp", "drone", "console", "kettle"),
    *("router", "tablet", "printer", "camera", "speaker", "order", "app"),
]
#: Some labels begin with others, so the way in which beam search weighs length can change an answer.
COMPLAINTS = {
    "billing": [
        "I was charged too much for the {}.",
        "You billed my card twice for the {}.",
        "The invoice for my {} looks wrong.",
        "You took money for a {}.",
    ],
    "billing refund request": [
        "Please refund the {}.",
        "I want my money back for my {}.",
        "Cancel the {} and refund me.",
        "I returned the {} last month.",
    ],
    "shipping": [
        "Where is the {}?",
        "My {} is late.",
        "The parcel with my {} has not come and I am upset.",
        "When will the courier bring my {}?",
    ],
    "shipping damaged in transit": [
        "My {} arrived broken.",
        "The screen of the {} is cracked.",
        "The courier left the {} in the rain.",
        "The box was crushed and the {} is broken.",
    ],
    "technical": [
        "The {} will not turn on.",
        "The update of my {} failed.",
        "My {} keeps switching off.",
        "The {} makes an odd noise.",
    ],
    "technical account login problem": [
        "I cannot sign in to the {}.",
        "My {} logs me out.",
        "The reset email for my {} never came.",
        "I forgot the password of my {}.",
    ],
}


def complaint(draw):
    label = draw.choice(list(COMPLAINTS))
    return draw.choice(COMPLAINTS[label]).format(draw.choice(PRODUCTS)), label


def document(draw):
    """What the base model learns: the words, the ticket layout and the chat layout, but not how to route."""
    text, product = complaint(draw)[0], draw.choice(PRODUCTS)
    reply = f"Thank you. Our {draw.choice(list(COMPLAINTS))} team will look at the {product}."
    return draw.choice(
        [
            TICKET.format(task="Answer the support ticket.", text=text) + reply + END,
            TICKET.format(task="Route it anywhere.", text=text) + draw.choice(list(COMPLAINTS)) + END,
            f"{START}user\n{text}{END}\n{START}assistant\n{reply}{END}",
            f"{text} {complaint(draw)[0]}\n\nIt cost {draw.randrange(500)} euros.\n\n{END}",
        ]
    )


def train_tokenizer(texts):
    """Byte-level, so any text has ids. Digits are split off first, as in many real tokenizers."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([part for text in texts for part in text.replace(START, END).split(END)], trainer)
    return tokenizer


def train(model, tokenizer, example, steps, rate):
    """`example` gives a prompt, which is not learnt, and the text that follows it."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        rows = [[tokenizer.encode(text).ids for text in example()] for _ in range(16)]
        inputs, labels = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, part)), True, filler)
            for part, filler in (([a + b for a, b in rows], 0), ([[-100] * len(a) + b for a, b in rows], -100))
        )
        loss = model(input_ids=inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"The loss is {loss.item():.3f} after {steps} steps.")


def save_tokenizer(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": START,
        "eos_token": END,
        "pad_token": PAD,
        "chat_template": CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": SHAPE["max_position_embeddings"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def main(folder):
    torch.manual_seed(SEED)
    # The order of a sum depends on the number of threads.
    torch.set_num_threads(1)
    draw = random.Random(SEED)
    for name in ("model", "adapter"):
        shutil.rmtree(folder / name, ignore_errors=True)

    tokenizer = train_tokenizer([document(draw) for _ in range(2000)])
    ids = {f"{name}_token_id": at for at, name in enumerate(("pad", "bos", "eos"))}
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(), tie_word_embeddings=True, rope_theta=ROPE_THETA, **SHAPE, **ids
    )
    model = transformers.LlamaForCausalLM(config)
    train(model, tokenizer, lambda: ("", document(draw)), steps=400, rate=2e-3)
    # Like most checkpoints it is stored in bfloat16, and the adapter is trained on exactly those weights.
    model.to(torch.bfloat16).save_pretrained(folder / "model", safe_serialization=True)
    save_tokenizer(tokenizer, folder / "model")

    def ticket():
        """Some words are swapped for stray ones, so that the adapter goes by more than a sentence's shape."""
        (text, label), stray = complaint(draw), complaint(draw)[0].split()
        words = [word if draw.random() < 0.7 else draw.choice([*stray, "it", "a"]) for word in text.split()]
        return TICKET.format(task="Route the support ticket.", text=" ".join(words)), label + END

    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=TARGETS)
    adapted = peft.get_peft_model(model.float(), lora)
    train(adapted, tokenizer, ticket, steps=800, rate=5e-3)
    adapted.save_pretrained(folder / "adapter", safe_serialization=True)
    (folder / "adapter/README.md").unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
