"""An explanation, for a terminal."""

from __future__ import annotations

from typing import Any

from lora_parity.core.text import printable, some
from lora_parity.reports.tables import grid, name_of

MOST_PACKAGES = 12
MOST_WARNINGS = 10
SOURCES = {"spread": "from the reference's spread", "default": "uncalibrated", "spec": "from the spec"}


def explanation_text(found: dict[str, Any]) -> str:
    cell = found["cell"]
    adapter = f" with adapter {cell['adapter']}" if cell["adapter"] else ""
    against = "" if cell["reference"] else f", against {found['reference']['label']}"
    head = [f"{name_of(cell['label'], cell['reference'])}{adapter}{against}", f"{cell['status']}: {cell['reason']}"]
    log = [f"The end of its log is in {cell['evidence']['log']}"] if "log" in cell["evidence"] else []
    risks = [line for risk in cell.get("risks", ()) for line in _risk(risk)]
    parts = [
        _lines([*head, *_cause(cell.get("cause"))]),
        _section("The ladder (intervals are 99%, over cases)", _ladder(cell["checks"])),
        *(_case(worst) for worst in found["worst_cases"]),
        _section("Latent risks", risks),
        _table("setting", found["settings"]),
        _table("package", [row for row in found["lock"] if row["reference"] and row["cell"]]),
    ]
    for side, other, name in (("reference", "cell", "the reference"), ("cell", "reference", "this run")):
        if only := [row["name"] for row in found["lock"] if not row[other]]:
            parts.append(printable(f"Packages only in {name}: {some(only, MOST_PACKAGES)}."))
        warnings = found["warnings"][side]
        more = [f"and {len(warnings) - MOST_WARNINGS} more"] if warnings[MOST_WARNINGS:] else []
        parts.append(_section(f"Warnings that only {name} gave", [*warnings[:MOST_WARNINGS], *more]))
    return "\n\n".join(filter(None, [*parts, _lines(log)]))


def _lines(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))


def _section(title: str, lines: list[str]) -> str:
    return _lines([f"{title}:", *(f"  {line}" for line in lines)]) if lines else ""


def _cause(cause: dict[str, str] | None) -> list[str]:
    if not cause:
        return []
    return [f"Diagnosis: {cause['text']}", *([f"Try this: {cause['advice']}"] if cause["advice"] else [])]


def _risk(risk: dict[str, Any]) -> list[str]:
    if risk["case"] is None:
        return [f"{risk['reason']}; {risk['cause']['advice']}"]
    return [f"{risk['check']}, on {risk['case']}: {risk['reason']}", *(f"  {line}" for line in _cause(risk["cause"]))]


def _ladder(checks: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for name, finding in checks.items():
        cause = finding.get("cause", {}).get("text")
        details = [*filter(None, [finding.get("reason"), cause and f"→ {cause}"]), *_figures(finding)] or [""]
        starts = [f"{name:<11}{finding['status']:<14}", *[" " * 25] * len(details)]
        lines += [(start + detail).rstrip() for start, detail in zip(starts, details, strict=False)]
    return lines


def _figures(finding: dict[str, Any]) -> list[str]:
    def estimate(name: str, form: str) -> str:
        interval = " to ".join(format(end, form) for end in finding.get(f"{name}_interval", ()))
        return format(finding[name], form) + (f" ({interval})" if interval else "")

    lines = []
    if finding.get("tokens") and "tolerance" in finding:
        limit = finding["tolerance"]
        lines.append(
            f"Δ mean {estimate('mean_abs', '.2g')}, max {finding['max_abs']:.2g}, over {finding['tokens']} tokens; "
            f"tolerance {limit['mean_abs']:.2g} / {limit['max_abs']:.2g}, {SOURCES.get(limit['source'], 'measured')}"
        )
    if "top1" in finding:
        lines.append(f"same top token {estimate('top1', '.1%')}, KL {estimate('kl', '.2g')}")
    if "slope" in finding:
        healthy = " to ".join(f"{end:.2f}" for end in finding["slope_band"])
        lines.append(f"slope {estimate('slope', '.2f')}, healthy from {healthy}; effect {finding['effect']:.2g}")
    if "ways" in finding:
        lines.append(", ".join(way.upper() if way in finding["failed_ways"] else way for way in finding["ways"]))
    if "draws" in finding:
        lines.append(f"{finding['draws']} draws at each of {finding['places']} places, p = {finding['p_value']:.2g}")
    if "match_rate" in finding:
        lines.append(f"{finding['match_rate']:.1%} of {finding['cases']} answers match ({finding['match']})")
    if "accuracy" in finding:
        accuracies = f"{finding['accuracy']:.1%} against {finding['reference_accuracy']:.1%}"
        lines.append(
            f"accuracy {accuracies}, change {estimate('accuracy_change', '+.1%')}, p = {finding['p_value']:.2g}"
        )
    return lines


def _case(worst: dict[str, Any]) -> str:
    sides = worst["sides"]
    width = max(len(side["name"]) for side in sides)
    texts = [
        f"{side['name']:<{width}}  {side['before']}[[{'(ends)' if side['token'] is None else side['token']}]]"
        f"{side['after']}" + ("" if side["logprob"] is None else f"   ({side['logprob']:.3f})")
        for side in sides
    ]
    text = _section(f"`{worst['check']}`, {worst['case']}, at position {worst['position']}", texts)
    tops = [[f"{logprob:7.3f} {token!r}" for token, logprob in side["top"]] for side in sides]
    if not any(tops):
        return text
    rows = [[top[at] if at < len(top) else "" for top in tops] for at in range(max(map(len, tops)))]
    table = grid([f"top tokens, {side['name']}" for side in sides], rows, "plain")
    return "\n".join([text, *(f"    {line}" for line in table.splitlines())])


def _table(what: str, rows: list[dict[str, Any]]) -> str:
    cells = [[row["name"], *("-" if row[s] is None else str(row[s]) for s in ("reference", "cell"))] for row in rows]
    return grid([what, "reference", "this run"], cells) if rows else ""
