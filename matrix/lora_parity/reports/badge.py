"""An SVG badge with the share of cells that agree."""

from __future__ import annotations

from html import escape

from lora_parity.reports.facts import heading
from lora_parity.results.values import Matrix
from lora_parity.words import printable

LABEL = "LoRA parity"
#: Pixels. The text is fitted to the width that these give, whichever font there is.
CHARACTER, MARGIN = 6.4, 7


def badge(matrix: Matrix) -> str:
    cells = [cell for cell in matrix.cells if not cell.reference]
    agreeing = sum(cell.status == "agree" and not cell.conflicts for cell in cells)
    words = f"{agreeing} of {len(cells)} agree" if cells else "nothing compared"
    wrong = any(cell.status in ("differs", "crashed", "timeout") for cell in matrix.cells)
    colour = "#b42318" if wrong else "#1a7f37" if cells and agreeing == len(cells) else "#8a6100"
    left, right = (round(CHARACTER * len(text)) + 2 * MARGIN for text in (LABEL, words))
    return f"""<svg xmlns="http://www.w3.org/2000/svg" width="{left + right}" height="20" role="img">
  <title>{LABEL}: {words}. {escape(printable(heading(matrix)))}</title>
  <rect width="{left + right}" height="20" rx="3" fill="{colour}"/>
  <path d="M3 0H{left}V20H3a3 3 0 0 1-3-3V3a3 3 0 0 1 3-3z" fill="#444"/>
  <g fill="#fff" font-family="Verdana,DejaVu Sans,sans-serif" font-size="11">
    <text x="{MARGIN}" y="14" textLength="{left - 2 * MARGIN}">{LABEL}</text>
    <text x="{left + MARGIN}" y="14" textLength="{right - 2 * MARGIN}">{words}</text>
  </g>
</svg>
"""
