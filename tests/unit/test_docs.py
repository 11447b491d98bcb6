import json
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

from lora_parity.results.known import KNOWN_FILE

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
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
