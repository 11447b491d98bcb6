"""Works out what llama.cpp's server or Ollama must be told in order to answer as a trainer did."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.models.gguf.go_template import go_template
from lora_parity.models.stop_tokens import GENERATION_CONFIG, trainers_stop_ids
from lora_parity.models.tokenizer_facts import TokenizerFacts
from lora_parity.spec.gguf.deployment import GgufSettings, Instruction
from lora_parity.spec.gguf.modelfile import quoted
from lora_parity.spec.serving.command import Flag
from lora_parity_harness.model_files import json_in

#: Each is a thing that a server can get wrong, and that a flag or an instruction can put right.
TEMPLATE = "export_template"
STOP_TOKENS = "export_stop_token"
CONTEXT = "context_cut"
DEFAULTS = "export_defaults"
#: Ollama's context has never been smaller than this by default.
LEAST_DEFAULT_CONTEXT = 2048
#: What transformers samples with where a generation config sets nothing.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_FLAG_NAMES = {"temperature": "temp"}
#: llama.cpp has these two places for a stop token beside the file's EOS.
_STOP_KEYS = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")


@dataclass(frozen=True)
class TrainersText:
    """How a trainer made text of a chat, and how it generated."""

    tokenizer: TokenizerFacts
    #: The BOS token, if the tokenizer puts it before every text. A GGUF server then does so too.
    added_start: str
    stop_ids: frozenset[int]
    generation: Mapping[str, Any]
    template_options: Mapping[str, Any]

    @classmethod
    def read(cls, model: Path, tokenizer: Path, adapter: Path | None, options: Mapping[str, Any]) -> "TrainersText":
        facts = TokenizerFacts.read(tokenizer)
        saved = json_in(str(adapter), GENERATION_CONFIG) if adapter else {}
        added_start = facts.special_tokens.get("bos_token", "") if _adds_bos(tokenizer) else ""
        generation = saved or json_in(str(model), GENERATION_CONFIG)
        return cls(facts, added_start, trainers_stop_ids(saved, model, facts), generation, options)

    def defaults(self, *, with_sampling: bool) -> dict[str, Any]:
        """Returns how it generates where a call sets nothing, under the names that both servers have."""
        defaults = {"repeat_penalty": self.generation.get("repetition_penalty") or 1.0}
        if not with_sampling:
            return defaults
        if not self.generation.get("do_sample"):
            return {**defaults, "temperature": 0}
        for name, default in _SAMPLING_DEFAULTS.items():
            value = self.generation.get(name)
            defaults[name] = default if value is None else value
        return defaults


def _adds_bos(tokenizer: Path) -> bool:
    """Returns whether a tokenizer's files ask for BOS, as llama.cpp's converter reads them."""
    stated = json_in(str(tokenizer), "tokenizer_config.json").get("add_bos_token")
    if isinstance(stated, bool):
        return stated
    post_processor = json_in(str(tokenizer), "tokenizer.json").get("post_processor") or {}
    steps = post_processor.get("processors", [post_processor])
    return any("SpecialToken" in step["single"][0] for step in steps if step.get("single"))


def instructions_for(trainer: TrainersText, part: str, context: int, *, with_sampling: bool) -> list[Instruction]:
    """Returns the instructions of a Modelfile for one part. There are none if it can't be put into one."""
    facts = trainer.tokenizer
    if part == TEMPLATE:
        if facts.template is None:
            return [Instruction("TEMPLATE", "", quoted("{{ .Prompt }}"))]
        variables = {**facts.special_tokens, **trainer.template_options}
        template = go_template(facts.template, variables, trainer.added_start)
        return [Instruction("TEMPLATE", "", quoted(template))] if template else []
    if part == STOP_TOKENS:
        texts = [text for text, token in facts.added_tokens.items() if token in trainer.stop_ids]
        # Three quotes would end the value, and what follows them would be read as further instructions.
        return [Instruction("PARAMETER", "stop", quoted(text)) for text in texts if '"""' not in text]
    if part == CONTEXT:
        return [Instruction("PARAMETER", "num_ctx", str(max(context, LEAST_DEFAULT_CONTEXT)))]
    defaults = trainer.defaults(with_sampling=with_sampling)
    if defaults["repeat_penalty"] != 1:
        # As in transformers, the penalty is for all tokens so far.
        defaults["repeat_last_n"] = -1
    return [Instruction("PARAMETER", name, str(value)) for name, value in defaults.items()]


def flags_for(
    trainer: TrainersText, part: str, context: int, known_stops: Collection[int], *, with_sampling: bool
) -> list[Flag]:
    """Returns llama-server's flags for one part, but for the template's file. It stops at `known_stops` anyway."""
    if part == TEMPLATE:
        options = [Flag("chat-template-kwargs", (json.dumps(trainer.template_options),))]
        return [Flag("jinja"), *(options if trainer.template_options else ())]
    if part == STOP_TOKENS:
        lacking = sorted(trainer.stop_ids.difference(known_stops))
        return [Flag("override-kv", (f"{key}=int:{token}",)) for key, token in zip(_STOP_KEYS, lacking, strict=False)]
    if part == CONTEXT:
        return [Flag("ctx-size", (str(context),))]
    defaults = trainer.defaults(with_sampling=with_sampling)
    if defaults["repeat_penalty"] != 1:
        defaults["repeat_last_n"] = context
    return [Flag(_FLAG_NAMES.get(name, name.replace("_", "-")), (str(value),)) for name, value in defaults.items()]


def with_instructions(settings: GgufSettings, new: Sequence[Instruction]) -> GgufSettings:
    """Returns the settings with these instructions in the place of those of their kinds."""
    kinds = {(instruction.name, instruction.key) for instruction in new}
    kept = [instruction for instruction in settings.instructions if (instruction.name, instruction.key) not in kinds]
    return dataclasses.replace(settings, instructions=(*kept, *new))


def with_flags(settings: GgufSettings, new: Sequence[Flag]) -> GgufSettings:
    """Returns the settings with these flags in the place of those that they undo."""
    names = {flag.name for flag in new} - {"override-kv"}
    if "jinja" in names:
        names |= {"no-jinja", "chat-template"}
    kept = [flag for flag in settings.flags if flag.name not in names]
    return dataclasses.replace(settings, flags=(*kept, *new))
