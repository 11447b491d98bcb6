"""The digests of the tool's own code, which stand for that code in the cache's keys."""

import pytest

from lora_parity.core import resources

HARNESS_FILES = ["__init__", "top", "unused", "outer/__init__", "outer/sibling", "outer/inner/__init__"]


def write(root, name, text=""):
    file = root / f"{name}.py"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    root = tmp_path / "harness"
    for name in HARNESS_FILES:
        write(root, name)
    monkeypatch.setattr(resources, "HARNESS", root)
    return root


@pytest.mark.parametrize(
    ("importer", "statement", "imported"),
    [
        ("outer/module", "from . import sibling", {"outer/__init__", "outer/sibling"}),
        ("outer/module", "from .sibling import thing", {"outer/sibling"}),
        ("outer/module", "from .inner import thing", {"outer/inner/__init__"}),
        ("outer/module", "from ..top import thing", {"top"}),
        ("outer/module", "from .. import top", {"__init__", "top"}),
        ("outer/__init__", "from . import sibling", {"outer/sibling"}),
        ("outer/__init__", "from .sibling import thing", {"outer/sibling"}),
        ("outer/inner/__init__", "from ..sibling import thing", {"outer/sibling"}),
        ("outer/module", "from harness.top import thing", {"top"}),
        ("outer/module", "def late():\n    import harness.top", {"top"}),
        ("outer/module", "import json\nfrom top import thing", set()),
    ],
)
def test_every_form_of_import_is_followed(harness, importer, statement, imported):
    write(harness, importer, statement)
    module = f"harness/{importer}".removesuffix("/__init__").replace("/", ".")
    assert resources._imported_by(module) == {harness / f"{name}.py" for name in {importer, *imported}}


def test_imports_are_followed_through_other_modules_and_round_a_circle(harness):
    write(harness, "top", "from .outer.sibling import thing")
    write(harness, "outer/sibling", "from ..top import other")
    assert resources._imported_by("harness.top") == {harness / "top.py", harness / "outer/sibling.py"}


@pytest.mark.parametrize(
    ("edited", "changes"),
    [
        ("package/models/writer", True),
        ("package/models/new/module", True),
        ("package/core/shared", True),
        ("harness/top", True),
        ("package/reports/page", False),
    ],
)
def test_a_code_digest_changes_with_the_code_that_it_stands_for(harness, tmp_path, monkeypatch, edited, changes):
    for name in ("models/writer", "core/shared", "reports/page"):
        write(tmp_path / "package", name)
    monkeypatch.setattr(resources, "_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(resources, "harness_digest", resources.harness_digest.__wrapped__)
    before = resources.code_digest.__wrapped__("models")
    write(tmp_path, edited, "EDITED = True\n")
    assert (resources.code_digest.__wrapped__("models") != before) == changes
