"""The page, in a real browser. Every test also fails on a console error, a dialog box or a request."""

import pytest
from playwright.sync_api import expect

from lora_parity.core.text import printable
from lora_parity.reports import write_reports
from lora_parity.results.cells import ShownImage
from lora_parity.results.folder import Results
from lora_parity.results.model import Group
from support.browser import chromium
from support.images import address, picture, saved
from support.matrices import HOSTILE, RANK, cell, hostile, matrix, served, written

MATRIX = matrix(
    *(cell(f"0.{at}", off) for at, off in enumerate([0, 0.5, 0.5, 0], 1)),
    *(
        cell("0.1", adapter="b", also=[cell("0.1", adapter="b", cpu="Epyc")]),
        cell("0.2", adapter="b", status="crashed"),
    ),
    groups=[Group([cell("0.2").id, cell("0.3").id], {})],
)


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def opened(browser, tmp_path):
    context, trouble = browser.new_context(), []
    page = context.new_page()
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.split("#")[0].endswith("/index.html") or trouble.append(request.url))

    def show(found, anchor=""):
        folder = found if found == tmp_path / "out" else written(tmp_path / "site", found, f"{HOSTILE}\nthe last line")
        write_reports(folder, Results.read(folder).matrix)
        page.goto((folder / "index.html").as_uri() + anchor)
        return page

    yield show
    context.close()
    assert trouble == []


def rows(page, table="#map"):
    return [" ".join(text.split()) for text in page.locator(f"{table} tbody tr").all_inner_texts()]


def test_axes_filters_and_a_cell(opened):
    page = opened(MATRIX)
    expect(page.locator("#findings li").first).to_contain_text("vllm 0.1 → 0.2 breaks adapter for adapter a")
    assert rows(page)[1:] == ["vllm 0.1 ✓ ✓ 2/2", "vllm 0.2 ✕ 0.5 !", "vllm 0.3 ✕ 0.5", "vllm 0.4 ✓"]
    edges = [square.get_attribute("title") for square in page.locator("#map td.top a").all()]
    assert edges == ["vllm 0.2, a: differs", "vllm 0.4, a: agree"]

    page.get_by_label("Rows").select_option("check")
    page.get_by_label("Columns").select_option("vllm")
    page.get_by_text("More filters").click()
    page.locator("#filters").get_by_label("adapter").select_option("a")
    assert rows(page)[2] == "adapter ✓ ✕ ✕ ✓ ✓"
    expect(page.locator("#map td.left")).to_have_count(2)
    page.get_by_label("Status").select_option("not agree")
    page.get_by_role("searchbox").press_sequentially("vllm 0.3")
    assert rows(page) == ["tokens ✓", "base ✓", "adapter ✕"]

    page.get_by_role("link", name="adapter, 0.3: differs").click()
    page.reload()
    assert len(rows(page)) == 3
    dialog = page.get_by_role("dialog", name="vllm 0.3, a")
    for words in ("it scales the adapter", "Δ mean / max 0.5 / 2", "billing", "torch2.02.1", "the last line"):
        expect(dialog).to_contain_text(words)
    band, mean = (dialog.locator(part).bounding_box() for part in (".band", "polyline.mean"))
    assert mean["y"] < band["y"]


def test_runs_that_are_wrong_alike_match_each_other(opened):
    page = opened(MATRIX)
    marks = ["".join(filter("✓✕".__contains__, row)) for row in rows(page, "#pairs")]
    assert marks == ["✓✓✕✕✓", "✓✓✕✕✓", "✕✕✓✓✕", "✕✕✓✓✕", "✓✓✕✕✓"]
    page.get_by_label("Fold runs").check()
    assert rows(page, "#pairs")[1] == "vllm 0.2 … vllm 0.3 (2 runs) · 2 ✕ adapter ✓"


def test_the_keyboard_alone_opens_a_cell_and_comes_back(opened):
    page = opened(MATRIX)
    page.get_by_text("More filters").focus()
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog", name="2 cells")).to_contain_text("cpu (Epyc)")
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name="vllm 0.1, b")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_visible()


def test_hostile_text_stays_text_and_fits_a_phone(opened):
    found = hostile()
    page = opened(found, f"#cell={found.cells[2].id}")
    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    expect(page.locator("dialog .sides pre").first).to_have_text(printable(HOSTILE))
    expect(page.locator("script")).to_have_count(4)
    assert "\x1b" not in page.locator("body").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page = opened(matrix(cell("1.0", 0.5, reason="one.long.name." * 9)))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_search_shows_its_probes_on_a_line(opened, command, project, tmp_path):
    spec = project.spec("checks: [tokens]\nstress: none\nmatrix: [{engine: hf, env: {FAULTS: tokens if other >= 1.2}}]")
    assert command("bisect", spec, "--package=other", "--good=1.0", "--bad=1.2", "--out=out")[0] == 0
    page = opened(tmp_path / "out")
    assert [text.split() for text in page.locator("#probes li").all_inner_texts()] == [
        ["✓", "1.0", "same"],
        ["✓", "1.1", "same"],
        ["✕", "1.2", "differs"],
    ]
    page.locator("#probes a").last.click()
    expect(page.get_by_role("dialog")).to_contain_text("prompt ids differ")


def test_a_cell_that_needs_flags_is_marked_and_shows_its_command(opened):
    needy = served("0.2", "--max-lora-rank", "32", needs=[RANK], not_measured=["--tensor-parallel-size 2"])
    remedy = {"command": ["vllm", "serve", "--tokenizer", "./adapter"], "proved": True}
    page = opened(matrix(served("0.1"), needy, served("0.3", off=0.5, remedy=remedy)))
    assert rows(page)[1:] == ["vllm-server 0.1 ✓ ✓ ✓", "vllm-server 0.2 ✓* ✓* ✓*", "vllm-server 0.3 ✓ ✓ ✕"]
    expect(page.locator(".legend")).to_contain_text("✓* agrees with flags")
    assert rows(page, "#pairs")[0].count("✓*") == 1

    page.get_by_role("link", name="vllm-server 0.2, base: agree, with --max-lora-rank 32").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text('--lora-modules a="$HOME"/adapter --max-lora-rank 32')
    expect(dialog).to_contain_text("not measured: --tensor-parallel-size 2")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="vllm-server 0.3, adapter: differs").click()
    expect(dialog).to_contain_text("The remedy is proved")
    expect(dialog.locator("pre").nth(1)).to_have_text("vllm serve --tokenizer ./adapter")


def test_a_cell_shows_its_images_small_and_no_address_that_is_not_one(opened):
    thumbnail = address(saved(picture((96, 64)), "JPEG"), "image/jpeg")
    images = [ShownImage(HOSTILE, 960, 640, thumbnail), ShownImage("other", 1, 1, "https://example.org/a.jpg")]
    shown = cell("1.0", 0.5, images=images)
    page = opened(matrix(shown), f"#cell={shown.id}")
    expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 96)
    expect(page.locator("dialog figcaption")).to_have_text(f"{printable(HOSTILE)}, 960 × 640")
