"""The rules of docs/architecture.md that import-linter can't hold."""

import ast
import shutil
import string
from collections import Counter
from pathlib import Path

import pytest

from lora_parity.core import resources
from lora_parity.core.checks import CHECKS
from lora_parity.core.engines import ENGINES
from lora_parity.core.features import SYNTHETIC
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.results.causes import CAUSES
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import REASONS

ROOT = Path(__file__).resolve().parents[2]
SOURCE = [*ROOT.glob("matrix/lora_parity/**/*.py"), *ROOT.glob("harness/**/*.py")]


def nodes(kind):
    return [
        (file, node) for file in SOURCE for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, kind)
    ]


def test_no_class_name_means_two_things():
    counts = Counter(node.name for _, node in nodes(ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_engine_or_runtime_is_told_by_its_name():
    def compared(node):
        operands = [node.left, *node.comparators]
        values = [value for operand in operands for value in getattr(operand, "elts", [operand])]
        return {value.value for value in values if isinstance(value, ast.Constant)}

    assert [
        f"{file.name}:{node.lineno}" for file, node in nodes(ast.Compare) if compared(node) & {*ENGINES, *RUNTIMES}
    ] == []


def test_every_field_of_a_reason_or_cause_has_a_type():
    templates = [*REASONS.values(), *(row.text + row.advice for row in CAUSES.values())]
    used = {name for template in templates for _, name, _, _ in string.Formatter().parse(template) if name}
    assert used - Fields.__annotations__.keys() == set()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("checks.md", [*CHECKS, *(row.kind or code for code, row in CAUSES.items())]),
        ("engines.md", [*ENGINES, *RUNTIMES]),
        ("spec.md", SYNTHETIC),
    ],
)
def test_every_row_is_in_the_docs(page, names):
    text = (ROOT / "docs" / page).read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("engines/sglang.py", {"sglang", "sglang-server"}),
        ("engines/vllm_server.py", {"vllm-server"}),
        ("engines/openai.py", {"openai", "vllm-server", "sglang-server"}),
        ("measurements.py", set(ENGINES)),
        ("probe.py", set()),
    ],
)
def test_a_records_key_holds_only_the_harness_code_that_made_it(monkeypatch, tmp_path, edited, changed):
    def keys():
        return {
            name: resources.harness_digest.__wrapped__(resources.SERVER, row.module) for name, row in ENGINES.items()
        }

    monkeypatch.setattr(resources, "HARNESS", shutil.copytree(resources.HARNESS, tmp_path / resources.HARNESS.name))
    before = keys()
    with (resources.HARNESS / edited).open("a") as file:
        file.write("# An edit.\n")
    assert {name for name, key in keys().items() if key != before[name]} == changed
