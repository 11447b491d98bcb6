"""How each status is shown where there is room for one character. None needs colour."""

from __future__ import annotations

MARKS = {
    "agree": "✓",
    "inconclusive": "?",
    "unsupported": "⊘",
    "differs": "✕",
    "crashed": "!",
    "timeout": "!",
    "unresolvable": "∅",
    "build_failed": "∅",
    "skipped": "·",
    "not_run": "·",
}
LEGEND = {
    "✓": "agrees",
    "✕": "differs",
    "!": "crashes or hangs",
    "⊘": "refuses",
    "?": "inconclusive",
    "∅": "can't be installed",
    "·": "not measured",
}
