"""The cases that come with the tool."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lora_parity.spec.cases import Case

#: Room for the long text. No common tokenizer makes more tokens than this of its words.
LONG_TEXT_TOKENS = 2000


@dataclass(frozen=True)
class Stress:
    cases: list[Case]
    #: The ids of the long cases, each with its length in tokens.
    long: dict[str, int]


@functools.cache
def _builtin() -> dict[str, Any]:
    content: dict[str, Any] = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text("utf-8"))
    return content


def varied_texts() -> list[str]:
    return list(_builtin()["varied"])


def long_text() -> str:
    """It has as many words as the longest case has tokens, and its second half repeats what came far earlier."""
    words = "\n".join(2 * varied_texts()).split(" ")
    return " ".join(words[: max(_builtin()["long"].values())])


def stress_cases(which: str) -> Stress:
    """`which` is all, short or none."""
    cases = [Case(name, prompt) for name, prompt in _builtin()["stress"].items() if which != "none"]
    return Stress(cases, _builtin()["long"] if which == "all" else {})
