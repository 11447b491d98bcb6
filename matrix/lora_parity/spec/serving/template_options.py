"""Adds the trainer's options for the chat template to cases, and takes them out for a server that isn't sent them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from lora_parity.spec.cases import Case

_KEY = "chat_template_kwargs"


def options_of(case: Case) -> dict[str, Any]:
    """Returns the options that a case gives the chat template."""
    return dict(case.prompt.get(_KEY, {})) if isinstance(case.prompt, dict) else {}


def distinct_options(cases: Sequence[Case]) -> list[dict[str, Any]]:
    """Returns each set of options that some chat among the cases has."""
    distinct = []
    for case in cases:
        if not isinstance(case.prompt, str) and options_of(case) not in distinct:
            distinct.append(options_of(case))
    return distinct


def with_template_options(cases: Sequence[Case], options: Mapping[str, Any]) -> list[Case]:
    """Returns the cases with these options in each chat. A case's own options win."""
    if not options:
        return list(cases)
    return [_with_only(case, {**options, **options_of(case)}) for case in cases]


def without_template_options(cases: Sequence[Case]) -> list[Case]:
    """Returns the cases as a client sends them that knows nothing of the trainer's options."""
    return [_with_only(case, {}) if options_of(case) else case for case in cases]


def _with_only(case: Case, options: Mapping[str, Any]) -> Case:
    if isinstance(case.prompt, str):
        return case
    chat: dict[str, Any] = dict(case.prompt) if isinstance(case.prompt, dict) else {"messages": case.prompt}
    chat[_KEY] = dict(options)
    if not options:
        del chat[_KEY]
    return dataclasses.replace(case, prompt=chat)
