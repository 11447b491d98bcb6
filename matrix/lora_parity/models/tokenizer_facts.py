"""Reads from a tokenizer's files what decides a chat's text and its end. It loads no tokenizer."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from lora_parity.spec.locations import CHAT_TEMPLATE
from lora_parity_harness.images.prompts import shows_images
from lora_parity_harness.model_files import json_in

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
#: transformers takes these tags as marks for training. They add no text.
_GENERATION_TAG = re.compile(r"(\{%-?)\s*(end|)generation\s*(-?%\})")
#: Templates that write the date get this one on both sides.
_ANY_DATE = datetime(2025, 1, 1)


@dataclass(frozen=True)
class TokenizerFacts:
    """What a tokenizer's files say."""

    template: str | None
    #: The text of `eos_token` and its like.
    special_tokens: Mapping[str, str]
    #: The id of each token that is matched as a whole, by its text.
    added_tokens: Mapping[str, int]
    eos_id: int | None
    #: A model that also takes images may have its template only in its processor's file, which servers read too.
    processor_template: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "TokenizerFacts":
        """Reads a tokenizer's folder. Files of another shape give no facts, and loading them will say what is wrong."""
        try:
            return cls._read(folder)
        except (AttributeError, KeyError, TypeError, ValueError):
            return cls(None, {}, {}, None)

    @classmethod
    def _read(cls, folder: Path) -> "TokenizerFacts":
        config = json_in(str(folder), "tokenizer_config.json")
        named = {**json_in(str(folder), "special_tokens_map.json"), **config}
        special_tokens = {name: _content(named[name]) for name in _SPECIAL_TOKENS if named.get(name)}

        whole = json_in(str(folder), "tokenizer.json")
        added_tokens = json_in(str(folder), "added_tokens.json")
        for token in whole.get("added_tokens") or ():
            added_tokens[token["content"]] = token["id"]
        for id_, token in (config.get("added_tokens_decoder") or {}).items():
            added_tokens[_content(token)] = int(id_)

        vocabulary = (whole.get("model") or {}).get("vocab") or json_in(str(folder), "vocab.json")
        ids = {**(vocabulary if isinstance(vocabulary, dict) else {}), **added_tokens}
        eos_id = ids.get(special_tokens.get("eos_token"))
        processor_template = json_in(str(folder), "chat_template.json").get("chat_template")
        return cls(_template_in(folder, config), special_tokens, added_tokens, eos_id, processor_template)

    @property
    def has_image_template(self) -> bool:
        """Whether its own template, or its processor's, places images."""
        return places_images(self.template, self) or places_images(self.processor_template, self)

    def text_of(self, token: int) -> str:
        """Returns a token's text, or its id if it is none of the added ones."""
        return next((text for text, id_ in self.added_tokens.items() if id_ == token), f"id {token}")


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _template_in(folder: Path, config: Mapping[str, Any]) -> str | None:
    """Returns the template for a chat without tools."""
    if (folder / CHAT_TEMPLATE).is_file():
        return (folder / CHAT_TEMPLATE).read_text("utf-8", "replace")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = next((named["template"] for named in template if named.get("name") == "default"), None)
    return template if isinstance(template, str) else None


def places_images(template: str | None, tokenizer: TokenizerFacts) -> bool:
    """Returns whether a chat template writes a mark for an image."""
    return template is not None and shows_images(lambda chat: rendered(template, chat, tokenizer.special_tokens))


def rendered(template: str, chat: list[dict[str, Any]], variables: Mapping[str, Any]) -> str | None:
    """Returns the text that a template makes of a chat, as transformers does, or None if it fails."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **keywords: json.dumps(value, **{"ensure_ascii": False, **keywords})
    environment.globals.update(raise_exception=raise_exception, strftime_now=_ANY_DATE.strftime)
    source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", template)
    try:
        return environment.from_string(source).render({**variables, "messages": chat, "add_generation_prompt": True})
    except Exception:  # A template is a program, and can raise anything.
        return None
