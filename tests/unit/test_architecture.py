"""The rules of docs/architecture.md that import-linter can't hold."""

import ast
import re
import shutil
import string
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import pytest

from lora_parity.analysis.checks import LADDER
from lora_parity.core import resources
from lora_parity.core.checks import CHECKS
from lora_parity.core.engines import ENGINES
from lora_parity.core.features import SYNTHETIC
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.envs.runtimes.table import RUNTIME_CLASSES
from lora_parity.results.causes import CAUSES
from lora_parity.results.gguf_causes import GGUF_CAUSES
from lora_parity.results.image_causes import IMAGE_CAUSES
from lora_parity.results.server_causes import SERVER_CAUSES
from lora_parity.results.shapes import Fields
from lora_parity.results.swap_causes import SWAP_CAUSES, SWAP_WAYS
from lora_parity.results.wording import REASONS

ROOT = Path(__file__).resolve().parents[2]
SOURCE = [*ROOT.glob("matrix/lora_parity/**/*.py"), *ROOT.glob("harness/**/*.py")]
#: These causes are explained on pages of their own.
ELSEWHERE = SERVER_CAUSES | GGUF_CAUSES | IMAGE_CAUSES | SWAP_CAUSES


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


#: Where users name them, and where results store them.
USERS_WORDS = ("cli/*", "spec/*", "results/shapes.py")
KNOWING = {
    "miniature": (
        *("runner/subjects/*", "models/miniature.py", "models/small_adapter.py", "layout.py", "shrinking.py"),
        # These make one in a repair, or fall back to one, or pack one.
        *("workflows/fix/miniature.py", "workflows/check/subject_choice.py", "workflows/miniature_files.py"),
        # The keyword of the API's `check`; a shim that only a miniature gets; and the sentences.
        *("workflows/check/__init__.py", "cpu/shims/interpreted.py", "reports/subjects.py", "reports/repro/subject.py"),
    ),
    r"merged (checkpoint|export)|MergedExport|\.merged\b|\"merged\"": (
        *("runner/subjects/*", "models/exports.py", "models/repair/*", "workflows/fix/*", "workflows/fix_advice.py"),
        # A command may serve one, and a remedy may be one.
        *("workflows/predictions.py", "workflows/check/remedies.py"),
        # `check --export` takes one.
        *("workflows/check/options.py", "workflows/check/gguf_entries.py"),
        *("analysis/causes/merged.py", "results/causes.py", "reports/subjects.py"),
        # transformers has a setting of that name, by which it merges the adapter in memory.
        *("engines/hf.py", "engines/spec_settings.py"),
    ),
    "triton|interpreted|interpretable": (
        *("runner/kernels/*", "core/engines.py", "envs/quirks.py", "engines/*", "cpu/*", "protocol.py", "serve.py"),
        *("analysis/verdicts/kernels.py", "results/wording.py", "results/causes.py", "reports/kernels.py"),
        # Triton's attention is the one that can run Gemma's images.
        *("images/vllm_on_cpu.py", "results/image_causes.py"),
        # These speak of the package triton, which torch needs on a GPU.
        *("envs/runtimes/docker.py", "envs/runtimes/venv.py", "envs/index.py"),
    ),
}


@pytest.mark.parametrize("words", KNOWING)
def test_only_those_who_make_or_describe_a_kind_of_subject_or_of_kernels_name_it(words):
    naming = []
    for file in SOURCE:
        module = file.relative_to(ROOT).as_posix().split("/", 2)[2]
        # Importing a neutrally named function from such a module is no knowledge of it.
        code = re.sub(r"^from \S+ import", "", file.read_text("utf-8"), flags=re.MULTILINE)
        allowed = any(fnmatch(module, pattern) for pattern in (*USERS_WORDS, *KNOWING[words]))
        if re.search(words, code, re.IGNORECASE) and not allowed:
            naming.append(module)
    assert naming == []


def test_every_row_of_facts_has_its_code():
    assert (list(LADDER), list(RUNTIME_CLASSES)) == (list(CHECKS), list(RUNTIMES))


def test_every_field_of_a_reason_or_cause_has_a_type():
    templates = [*REASONS.values(), *(row.text + row.advice for row in CAUSES.values())]
    used = {name for template in templates for _, name, _, _ in string.Formatter().parse(template) if name}
    assert used - Fields.__annotations__.keys() == set()


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("checks.md", [*CHECKS, *(row.kind or code for code, row in CAUSES.items() if code not in ELSEWHERE)]),
        ("swaps.md", [*SWAP_WAYS, *(row.kind or code for code, row in SWAP_CAUSES.items())]),
        ("gguf.md", GGUF_CAUSES),
        ("images.md", [row.kind or code for code, row in IMAGE_CAUSES.items()]),
        ("check.md", [row.kind or code for code, row in SERVER_CAUSES.items()]),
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
        ("engines/client.py", {"openai", "vllm-server", "sglang-server"}),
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
