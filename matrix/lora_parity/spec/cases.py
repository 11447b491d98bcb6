"""The cases: those made of a file's rows, those that come with the tool, and their right answers."""

import dataclasses
import functools
import json
import math
import random
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lora_parity.core.errors import InputError, unknown
from lora_parity.core.text import some
from lora_parity.spec.prompts import PROMPTS, CasePrompt, Row, answer_text, nonempty_text, prompt_of
from lora_parity.spec.rows import Cells, column, loads, read_rows
from lora_parity.spec.schema import CasesSection, TaskSection
from lora_parity_harness.model_files import longrope_length

#: Where training data has its target.
TARGETS = ("output", "completion", "response", "label")
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class Case:
    id: str
    #: Text, chat messages, or `messages` with `tools`.
    prompt: CasePrompt
    expected: Any = None
    choices: list[str] | None = None


def read_cases(
    path: Path, given: CasesSection | None = None, *, targets: bool = False, note: Callable[[str], object] = str
) -> list[Case]:
    """With `targets`, what a row was to train the model on counts as its expected answer."""
    given = given or CasesSection(path=str(path))
    named = {part: column(name) for part, name in given.columns if name}
    placed = [column(found[1]) for found in PLACEHOLDER.finditer(given.template or "") if found[1]]
    if given.template and not placed:
        raise InputError(f"{path}:1: the spec's `template` names no column. Write one in braces, like {{text}}.")
    known = placed or [named[part] for part in ("prompt", "messages") if part in named] or PROMPTS
    cases: dict[str, Case] = {}
    unused: dict[str, None] = {}
    for where, row in read_rows(path, given.format, known, note):
        try:
            values = Row(_by_part(row, named, known))
            case = _case(values, given.template, f"case-{len(cases) + 1}", targets=targets)
            unused |= {name: None for name in values.unused() if name not in named.values()}
            if case.id in cases:
                raise ValueError(f"the id `{case.id}` is used twice.")
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        cases[case.id] = case
    if not cases:
        raise InputError(f"{path}:1: this file holds no case.")
    if unused:
        advice = "The spec's `template` can put a column into the prompt."
        note(f"{path}: no use is made of {some([f'`{name}`' for name in unused], 8)}. {advice}")
    return list(cases.values())


def _by_part(row: Any, named: dict[str, str], known: Sequence[str]) -> dict[str, Any]:
    """Text alone is the first known column."""
    if isinstance(row, str):
        row = {known[0]: row}
    if not isinstance(row, dict):
        raise ValueError('a case is one object, like {"prompt": "..."}.')
    values = {column(key): value for key, value in row.items()}
    if len(values) < len(row):
        raise ValueError("two of its keys differ only in letter case or spaces.")
    for name in named.values():
        if name not in values:
            raise ValueError(unknown("column", name, values))
    if named.keys() & {"prompt", "messages"}:
        values |= dict.fromkeys(("prompt", "messages"))
    values |= {part: row[key] for key in row for part, name in named.items() if column(key) == name}
    if isinstance(row, Cells):
        for part in values.keys() & {"messages", "conversations", "choices", "history"}:
            try:
                values[part] = loads(values[part]) if values[part] else None
            except json.JSONDecodeError as error:
                raise ValueError(f"`{part}` must be written as a JSON list: {error.msg}.") from error
        for part in values.keys() & {"id", "expected", "answer"}:
            values[part] = values[part].strip() or None
        if values.get("messages") and not values.get("prompt"):
            values["prompt"] = None
    return values


def _case(row: Row, template: str | None, default_id: str, *, targets: bool) -> Case:
    prompt, target = (_filled_in(template, row), None) if template else prompt_of(row)
    given = [value for name in TARGETS if (value := row.take(name)) not in (None, "")]
    target = answer_text(given[0]) if target is None and given else target
    expected = row.take("expected")
    if expected is None:
        # GSM8K's and MMLU's name.
        expected = row.take("answer") if "answer" in row and "question" in row else target if targets else None
    name = default_id if row.take("id") is None else str(row["id"])
    case = Case(name, prompt, answer_text(expected), _choices(row.take("choices")))
    try:
        json.dumps(vars(case), ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("this case holds half of a surrogate pair, which no tokenizer accepts.") from error
    return case


def _filled_in(template: str, row: Row) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0][0]
        if (name := column(found[1])) not in row:
            raise ValueError(f"`template`: {unknown('column', name, row)} A brace itself is written twice.")
        if isinstance(row[name], dict | list):
            raise ValueError(f"`template` takes text and numbers, and `{name}` is neither.")
        return "" if row.take(name) is None else str(row[name])

    return nonempty_text("template", PLACEHOLDER.sub(value, template))


def _choices(given: Any) -> list[str] | None:
    if given is None:
        return None
    if not (isinstance(given, list) and given[1:] and all(type(c) in (str, int, float) and c != "" for c in given)):
        raise ValueError("`choices` must be a list of at least two texts, none of them empty.")
    return [str(choice) for choice in given]


def sample(cases: list[Case], most: int) -> list[Case]:
    """At most `most` cases, the same ones each time, in the file's order."""
    generator = random.Random(0)
    # random() is the one method whose sequence Python promises to keep.
    drawn = sorted(range(len(cases)), key=lambda _: generator.random())[:most]
    return [cases[index] for index in sorted(drawn)]


#: Room for the long text. No common tokenizer makes more tokens than this of its words.
LONG_TEXT_TOKENS = 2000
#: A case goes this many tokens past a model's own limit, if that is at most the second.
PAST_LIMIT, LONGEST_LIMIT = 128, 8192


@dataclass(frozen=True)
class Stress:
    cases: list[Case]
    #: The ids of the long cases, each with its length in tokens.
    long: dict[str, int]


@functools.cache
def _builtin() -> dict[str, Any]:
    content: dict[str, Any] = yaml.safe_load(Path(__file__).with_name("builtin.yaml").read_text("utf-8"))
    return content


def varied_texts() -> list[str]:
    return list(_builtin()["varied"])


def long_text(tokens: int = 0) -> str:
    """It has as many words as the longest case has tokens, and its second half repeats what came far earlier."""
    count = max(tokens, *_builtin()["long"].values())
    return " ".join("\n".join((2 + count // 500) * varied_texts()).split(" ")[:count])


def past_the_models_limits(stress: Stress, config: dict[str, Any]) -> Stress:
    """With a long case past its sliding window, and one past the length at which LongRoPE changes its factors."""
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    limits = {"past-the-window": window, "past-the-original-length": longrope_length(config)}
    longest = max(stress.long.values(), default=math.inf)
    more = {
        name: limit + PAST_LIMIT
        for name, limit in limits.items()
        if isinstance(limit, int) and longest < limit + PAST_LIMIT and limit <= LONGEST_LIMIT
    }
    return Stress(stress.cases, stress.long | more)


def stress_cases(which: str) -> Stress:
    """`which` is all, short or none."""
    cases = [Case(name, prompt) for name, prompt in _builtin()["stress"].items() if which != "none"]
    return Stress(cases, _builtin()["long"] if which == "all" else {})


#: In GSM8K, it sets the result apart from the working.
RESULT_MARK = "####"


@dataclass(frozen=True)
class Task:
    match: str
    pattern: str | None
    #: All of the file's cases. `expected` is a list of the right answers as text, or None.
    cases: list[Case]


def make_task(given: TaskSection, cases: list[Case]) -> Task:
    """Raises ValueError for a case that doesn't fit the way of matching."""
    match = given.match or _implied(given, cases)
    settled = []
    for case in cases:
        answers = case.expected if isinstance(case.expected, list) else [case.expected]
        answers = [answer for answer in answers if answer is not None]
        if any(isinstance(answer, dict | list) for answer in answers):
            raise ValueError(f"`expected` of {case.id} must be text, a number or a list of those.")
        choices = case.choices or given.choices
        if match == "choice" and not choices[1:]:
            raise ValueError(f"{case.id} has no `choices`. Give each case two or more, or all under `task`.")
        texts = [_chosen(case, choices, answer) if match == "choice" else str(answer) for answer in answers]
        if match == "last_number" and not all(any(map(str.isdigit, text)) for text in texts):
            raise ValueError(f"`expected` of {case.id} holds no number, which `match: last_number` needs.")
        settled.append(dataclasses.replace(case, expected=texts or None, choices=choices or None))
    return Task(match, given.pattern, settled)


def _implied(given: TaskSection, cases: list[Case]) -> str:
    if given.pattern:
        return "regex"
    if given.choices or any(case.choices for case in cases):
        return "choice"
    results = (str(case.expected).partition(RESULT_MARK)[2] for case in cases)
    return "last_number" if all(any(map(str.isdigit, result)) for result in results) else "normalised"


def _chosen(case: Case, choices: list[str], answer: object) -> str:
    """A whole number counts from 0, as in MMLU. Text is a choice itself, or else its letter or number."""
    if type(answer) is int and 0 <= answer < len(choices):
        return choices[answer]
    lettered = dict(zip(string.ascii_uppercase, choices, strict=False))
    counted = {str(at): choice for at, choice in enumerate(choices)}
    found = (counted | lettered | {choice.strip(): choice for choice in choices}).get(str(answer).strip())
    if found is None:
        raise ValueError(
            f"`expected` of {case.id}, {answer!r}, is none of its choices, their letters or their indexes."
        )
    return found
