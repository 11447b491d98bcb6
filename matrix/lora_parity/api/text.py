"""Words what the API returns, as the command line prints it. The wording may change from release to release."""

from lora_parity.core.text import printable
from lora_parity.reports.checking import check_text
from lora_parity.reports.quick import quick_text
from lora_parity.reports.repairs import fix_text
from lora_parity.reports.terminal import (
    build_text,
    cache_text,
    doctor_text,
    explanation_text,
    plan_text,
    repro_text,
    terminal_report,
    watch_text,
)

__all__ = [
    "build_text", "cache_text", "check_text", "doctor_text", "explanation_text", "fix_text", "plan_text", "printable",
    "quick_text", "repro_text", "terminal_report", "watch_text",
]  # fmt: skip
