"""Measures the two ends of a search, and finds the symptom to follow, or says why there is none."""

from dataclasses import dataclass

from lora_parity.analysis.verdicts.ladder import is_near
from lora_parity.core.errors import JobError
from lora_parity.reports.statement import with_full_stop
from lora_parity.results.findings import Finding
from lora_parity.runner.measurer import Scope
from lora_parity.runner.plan import Run
from lora_parity.workflows.search.session import SearchSession
from lora_parity.workflows.search.symptoms import Crash, OtherAnswers, Symptom


class SameEnds(JobError):
    """There is nothing to search for."""


@dataclass(frozen=True)
class SearchEnds:
    """The two runs that a search lies between."""

    good: Run
    bad: Run
    #: It is true if their labels name a release or a commit, and false if those only say which end each is.
    have_names: bool

    def title(self, run: Run) -> str:
        """Returns the words with which a sentence about one of the ends begins."""
        title = "The good end" if run is self.good else "The bad end"
        return f"{title}, {run.label}," if self.have_names else title


@dataclass(frozen=True)
class _EndFinding:
    """What one check says of the two ends, with one adapter."""

    adapter: str | None
    check: str
    finding: Finding


def symptom_between(session: SearchSession, ends: SearchEnds, *, crash: bool, follow_one: bool) -> Symptom:
    """Measures both ends, and returns the symptom that tells them apart. Raises JobError if there is none.

    With `follow_one`, only their lowest failing check counts, and for one adapter; or only their kind of crash.
    """
    for run in (ends.good, ends.bad):
        failure = session.measure(run, session.full_scope).failure
        if failure:
            raise JobError(f"{ends.title(run)} can't run ({failure.status}): {failure}")
    if crash:
        return _crash_between(session, ends, follow_one)
    return _other_answers_between(session, ends, follow_one)


def _crash_between(session: SearchSession, ends: SearchEnds, follow_one: bool) -> Crash:
    """Returns the crash of the first adapter with which the bad end crashes and the good end runs."""
    for adapter in session.full_scope.adapters:
        scope = Scope((adapter,), session.full_scope.checks)
        kind = Crash(session, scope).kind(ends.bad, 0)
        if kind and not session.trouble(ends.good, scope):
            return Crash(session, scope, kind if follow_one else None)
    trouble = session.trouble(ends.good, session.full_scope)
    if trouble:
        raise SameEnds(f"{ends.title(ends.good)} doesn't run ({trouble}). The good end is the one that works.")
    raise SameEnds(f"{ends.title(ends.bad)} does not crash, so there is no crash to search for.")


def _other_answers_between(session: SearchSession, ends: SearchEnds, follow_one: bool) -> OtherAnswers:
    """Returns the symptom for the checks that the ends fail, or else for those that they only just pass."""
    all_checks = session.full_scope.checks
    compared = []
    for adapter in session.full_scope.adapters:
        for check, finding in session.findings((ends.good, 0), (ends.bad, 0), adapter, all_checks).items():
            compared.append(_EndFinding(adapter, check, finding))
    failing = [entry for entry in compared if entry.finding.status == "differs"]
    nearly_failing = [entry for entry in compared if entry.finding.status == "agree" and is_near(entry.finding)]
    leads = sorted(failing or nearly_failing, key=lambda entry: all_checks.index(entry.check))
    if not leads:
        _require_answers(session, ends)
        raise SameEnds(_agreement_message(session, ends, compared))
    if follow_one:
        return OtherAnswers(session, Scope((leads[0].adapter,), (leads[0].check,)), (ends.good, ends.bad))
    adapters = tuple(dict.fromkeys(lead.adapter for lead in leads))
    checks = tuple(dict.fromkeys(lead.check for lead in leads))
    return OtherAnswers(session, Scope(adapters, checks))


def _require_answers(session: SearchSession, ends: SearchEnds) -> None:
    """Raises JobError if an end left something unanswered, since the ends then can't be said to agree."""
    for run in (ends.good, ends.bad):
        trouble = session.trouble(run, session.full_scope)
        if not trouble:
            continue
        message = f"{ends.title(run)} can't be compared ({trouble.status}): {with_full_stop(trouble.reason)}"
        if run is ends.bad and trouble.is_crash:
            message += " `--on crash` finds where that begins."
        raise JobError(message)


def _agreement_message(session: SearchSession, ends: SearchEnds, compared: list[_EndFinding]) -> str:
    checks = ", ".join(f"`{check}`" for check in session.full_scope.checks)
    message = f"The ends don't differ: {ends.good.label} and {ends.bad.label} agree on {checks}."
    inconclusive = [entry for entry in compared if entry.finding.status == "inconclusive"]
    if inconclusive:
        message += f" `{inconclusive[0].check}` is inconclusive: {inconclusive[0].finding.reason}."
    shared_fault = _shared_fault(session, ends)
    if shared_fault:
        with_adapter = f" with adapter {shared_fault.adapter}" if shared_fault.adapter else ""
        message += (
            f" But both differ from the reference at `{shared_fault.check}`{with_adapter}, "
            "so neither has a fix for that."
        )
    return message


def _shared_fault(session: SearchSession, ends: SearchEnds) -> _EndFinding | None:
    """Returns the first check at which both ends differ from the spec's reference.

    Ends that agree with each other can both be wrong, as when the newer one was hoped to have a fix.
    """
    if not session.plan.spec.reference:
        return None
    checks = session.full_scope.checks
    for adapter in session.full_scope.adapters:
        of_good = session.findings((session.reference, 0), (ends.good, 0), adapter, checks)
        of_bad = session.findings((session.reference, 0), (ends.bad, 0), adapter, checks)
        for check in checks:
            if all(check in findings and findings[check].status == "differs" for findings in (of_good, of_bad)):
                return _EndFinding(adapter, check, of_bad[check])
    return None
