import json
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

from lora_parity.results.known import KNOWN_FILE

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in headings], anchor


def test_the_readme_counts_the_published_families_that_agree():
    results = [json.loads(path.read_bytes()) for path in ROOT.glob("results/architectures/**/matrix.json")]
    plain = [cell for found in results for cell in found["cells"] if cell["adapter"] == "plain"]
    agree = Counter(cell["label"] for cell in plain if cell["status"] == "agree")
    readme = (ROOT / "README.md").read_text("utf-8")
    on_text = [found for found in results if "image" not in found["subject"]["checks"]]
    assert f"Miniatures of {len(on_text)} families" in readme
    assert re.search(rf"agrees in {agree['vllm 0.36.0']};.*\| agrees in {agree['sglang 1.0.1']};", readme)


def test_the_faults_that_ship_with_the_tool_are_those_of_the_published_tables():
    gathered = runpy.run_path(ROOT / "scripts/known_faults.py")["gathered"]()
    assert json.loads(KNOWN_FILE.read_bytes()) == gathered


def test_the_table_of_swaps_is_that_of_its_results():
    page = runpy.run_path(ROOT / "scripts/swap_table.py")["page"]()
    assert (ROOT / "results/swaps/README.md").read_text("utf-8") == page


def test_the_reference_pages_are_those_of_the_code():
    pages = runpy.run_path(ROOT / "scripts/reference_pages.py")["pages"]()
    assert {path.name: path.read_text("utf-8") for path in ROOT.glob("docs/reference/*")} == pages


def test_the_readme_shows_the_output_that_the_tutorial_is_tested_with():
    shown = re.search(r"```text\n.*?```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[0]
    assert shown in (ROOT / "docs/tutorial.md").read_text("utf-8")


def test_the_manual_names_only_nox_sessions_that_exist():
    sessions = set(re.findall(r"@nox.session\ndef (\w+)", (ROOT / "noxfile.py").read_text("utf-8")))
    named = {name for page in PAGES for name in re.findall(r"nox -s (\w+)", page.read_text("utf-8"))}
    assert named and named <= sessions
