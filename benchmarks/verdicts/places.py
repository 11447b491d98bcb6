"""Whether a fault is found where it was planted: in one block of one layer, or in a set of dropped modules."""

import random
from dataclasses import dataclass

from catalogue import BF16, EAGER, F16, F32, SGLANG, VLLM, Trial, V
from lora_parity.models.modules import TextModules
from lora_parity_harness.module_places import layer_of

COUNT = 20
#: The name of each kind of block in a layer.
BLOCKS = {"attention": "self_attn", "mlp": "mlp", "norm": "post_attention_layernorm"}
OUTSIDE = {"embedding": "embed_tokens", "head": "lm_head"}
#: The share by which each channel of a block's output is made larger or smaller.
STRENGTH = {F32: 0.05, F16: 0.3, BF16: 0.8}
#: One run in this many drops its modules in only some layers.
BY_LAYER = 10


@dataclass(frozen=True)
class Planted:
    trial: Trial
    #: The key in a check's figures, and its true value. None for a healthy run.
    figure: str | None = None
    truth: object = None

    def found(self, cell):
        figures = {name: value for check in cell["checks"].values() for name, value in check.items()}
        modules = figures.get("modules", {})
        named = {"first_divergence": figures.get("first_divergence"), "modules": None}
        if modules.get("ignored") or modules.get("wrong"):
            named["modules"] = sorted(modules["ignored"]) + [f"wrong: {name}" for name in modules["wrong"]]
        return named[self.figure] if self.figure else next(filter(None, named.values()), None)


def _trial(name, dtype, inject="", entry=None):
    return Trial(name, V, dtype, None, inject, entry or {}, ("trained",))


def _in_blocks(draw, layers):
    for at in range(COUNT):
        entry, dtype = [{}, {}, {}, VLLM, SGLANG][at % 5], [F32, F32, BF16, F16][at % 4]
        layer, block = draw.randrange(layers), draw.choice(list(BLOCKS))
        module = f".{layer}.{BLOCKS[block]}"
        if at < len(OUTSIDE):
            layer, (block, module) = None, list(OUTSIDE.items())[at]
        trial = _trial(f"{module} in {entry.get('engine', 'hf')}", dtype, f"block {module} {STRENGTH[dtype]}", entry)
        yield Planted(trial, "first_divergence", {"layer": layer, "module": block})


def _dropped(draw, names, layers):
    seen = set()
    while len(seen) < COUNT:
        dtype, dropped = [F32, BF16, F32, F16][len(seen) % 4], draw.sample(names, draw.randint(1, len(names) - 1))
        if len(seen) % BY_LAYER == 0:
            dropped = [f"layers.{at}.{dropped[0]}" for at in draw.sample(range(layers), layers // 2)]
        if (key := (dtype, *sorted(dropped))) not in seen:
            seen.add(key)
            trial = _trial(f"without {', '.join(sorted(dropped))}", dtype, f"drop {' '.join(sorted(dropped))}")
            yield Planted(trial, "modules", sorted(dropped))


def planted(model, seed):
    """`model` is a folder, with blocks that are named like Llama's."""
    modules, draw = TextModules(model).projections, random.Random(seed)
    layers = 1 + max(layer_of(module.name) for module in modules)
    names = sorted({module.name.rpartition(".")[2] for module in modules})
    entries = {"eager attention": EAGER, "vLLM": VLLM, "SGLang": SGLANG}
    healthy = [Planted(_trial(name, dtype, entry=entry)) for name, entry in entries.items() for dtype in (F32, BF16)]
    return [*_in_blocks(draw, layers), *_dropped(draw, names, layers), *healthy]


def report(faults, cells):
    titles = {"first_divergence": "Faults placed exactly", "modules": "Sets of dropped modules named exactly"}
    for figure, title in {**titles, None: "Healthy pairs with nothing named"}.items():
        own = [(fault, cell) for fault, cell in zip(faults, cells, strict=True) if fault.figure == figure]
        wrong = [(fault, cell) for fault, cell in own if fault.found(cell) != fault.truth]
        print(f"{title}: {len(own) - len(wrong)} of {len(own)}.")
        for fault, cell in wrong:
            print(f"- {fault.trial.name} ({fault.trial.dtype}): {cell['status']}, with {fault.found(cell)}")
