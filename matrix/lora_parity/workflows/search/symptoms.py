"""What a search follows, as oracles over runs: other answers, or a crash."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol

from lora_parity.analysis.searches.voting import MajorityVote, Oracle, P, Vote
from lora_parity.analysis.verdicts.ladder import between, is_near
from lora_parity.core.checks import CHECKS
from lora_parity.core.errors import JobError
from lora_parity.results.model import Finding
from lora_parity.results.searches import CRASH, Probe
from lora_parity.runner.measurer import Scope
from lora_parity.runner.plan import Run
from lora_parity.workflows.search.session import RunRepeat, SearchSession, Trouble


class SameEnds(JobError):
    """There is nothing to search for."""


@dataclass(frozen=True)
class Difference:
    """How two runs differ for one adapter, at the lowest rung."""

    adapter: str | None
    check: str
    finding: Finding
    agreeing: list[str] = field(default_factory=list)


class Symptom(Oracle[Run], Protocol):
    #: What a probe is measured on.
    scope: Scope

    def differences(self, one: Run, other: Run) -> list[Difference]:
        """By their last measurements, and on all that both were measured on."""

    def shows(self, run: Run, against: Run, difference: Difference) -> bool:
        """Whether the run is wrong in this way, where `against` counts as right."""


class OtherAnswers:
    """With `ends`, it follows the failure between those two runs, and steps around releases with another one."""

    def __init__(self, session: SearchSession, scope: Scope, ends: tuple[Run, Run] | None = None) -> None:
        self._session = session
        self._ends = ends
        self.scope = scope
        # The engine starts again for a repeat anyway, so the rungs that name the cause come cheap.
        self._wide = Scope(scope.adapters, session.whole.checks)

    def obstacle(self, point: Run, repeat: int) -> str | None:
        self._session.measure(point, self._wide if repeat else self.scope, repeat)
        if trouble := self._session.trouble(point, self.scope, repeat):
            return str(trouble)
        return self._another_failure((point, repeat))

    def _another_failure(self, taken: RunRepeat) -> str | None:
        lower = [check for check in CHECKS[self.scope.checks[0]].follows if check in self._wide.checks]
        if not self._ends or not lower or taken[0] in self._ends:
            return None
        like_good, like_bad = (not self.compare((end, 0), taken).differs for end in self._ends)
        if like_good or (like_bad and not taken[1]):
            return None
        self._session.measure(taken[0], Scope(self.scope.adapters, tuple(lower)), taken[1])
        for check, finding in between(
            self._session.comparison((self._ends[0], 0), taken, self.scope.adapters[0]), lower
        ).items():
            if finding.status == "differs":
                return f"it has another failure, at `{check}`: {finding.reason}"
        return None

    def compare(self, one: RunRepeat, other: RunRepeat) -> Vote:
        votes = [
            Vote(finding.status == "differs", is_near(finding))
            for comparison in (self._session.comparison(one, other, adapter) for adapter in self.scope.adapters)
            for finding in between(comparison, self.scope.checks).values()
        ]
        if Vote(differs=True, near=False) in votes:
            return Vote(True)
        return Vote(any(vote.differs for vote in votes), any(vote.near for vote in votes))

    def _findings(self, one: Run, other: Run, adapter: str | None) -> dict[str, Finding]:
        return between(
            self._session.comparison(self._session.last(one), self._session.last(other), adapter), self._wide.checks
        )

    def differences(self, one: Run, other: Run) -> list[Difference]:
        found = []
        for adapter in self.scope.adapters:
            findings = self._findings(one, other, adapter)
            failed = [check for check, finding in findings.items() if finding.status == "differs"]
            agreeing = [check for check, finding in findings.items() if finding.status == "agree"]
            # A search that follows one rung names that rung, whatever else changes at the same step.
            followed = [check for check in failed if self._ends and check in self.scope.checks]
            for check in (followed or failed)[:1]:
                found.append(Difference(adapter, check, findings[check], agreeing))
        return found

    def shows(self, run: Run, against: Run, difference: Difference) -> bool:
        return self._findings(against, run, difference.adapter)[difference.check].status == "differs"


class Crash:
    """With `kind`, a release that crashes in another way is stepped around."""

    def __init__(self, session: SearchSession, scope: Scope, kind: str | None = None) -> None:
        self._session = session
        self._kind = kind
        self.scope = scope

    def _crash(self, run: Run, repeat: int) -> Trouble | None:
        trouble = self._session.trouble(run, self.scope, repeat)
        return trouble if trouble and trouble.is_crash else None

    def kind(self, run: Run, repeat: int) -> str | None:
        """The exception's class, or how the process ended. The rest of a message changes with any release."""
        crash = self._crash(run, repeat)
        return crash.error if crash else None

    def obstacle(self, point: Run, repeat: int) -> str | None:
        trouble = self._session.trouble(point, self.scope, repeat)
        if trouble and not trouble.is_crash:
            return str(trouble)
        if trouble and self._kind and self.kind(point, repeat) != self._kind:
            return f"it crashes in another way: {trouble.reason}"
        return None

    def compare(self, one: RunRepeat, other: RunRepeat) -> Vote:
        return Vote(self.kind(*one) != self.kind(*other))

    def differences(self, one: Run, other: Run) -> list[Difference]:
        crash = self._crash(*self._session.last(other)) or self._crash(*self._session.last(one))
        differs = self.compare(self._session.last(one), self._session.last(other)).differs
        return (
            [Difference(self.scope.adapters[0], CRASH, Finding("differs", crash.reason))] if differs and crash else []
        )

    def shows(self, run: Run, against: Run, difference: Difference) -> bool:
        return self._crash(*self._session.last(run)) is not None


def symptom_between(session: SearchSession, good: Run, bad: Run, *, crash: bool, follow: bool) -> Symptom:
    """Measures both ends. With `follow`, only their lowest failing rung counts, and for one adapter."""
    for run in (good, bad):
        if failure := session.measure(run, session.whole).failure:
            raise JobError(f"{_end(run, good)} can't run ({failure.status}): {failure}")
    return _crash_between(session, good, bad, follow) if crash else _answers_between(session, good, bad, follow)


def _end(run: Run, good: Run) -> str:
    name = f"The {'good' if run is good else 'bad'} end"
    return name if name.lower() == run.label else f"{name}, {run.label},"


def _crash_between(session: SearchSession, good: Run, bad: Run, follow: bool) -> Symptom:
    for adapter in session.whole.adapters:
        crash = Crash(session, Scope((adapter,), session.whole.checks))
        if (kind := crash.kind(bad, 0)) and not session.trouble(good, crash.scope):
            return Crash(session, crash.scope, kind if follow else None)
    if trouble := session.trouble(good, session.whole):
        raise SameEnds(f"{_end(good, good)} doesn't run ({trouble}). The good end is the one that works.")
    raise SameEnds(f"{_end(bad, good)} does not crash, so there is no crash to search for.")


def _answers_between(session: SearchSession, good: Run, bad: Run, follow: bool) -> Symptom:
    failing, near, reasons = [], [], []
    for adapter in session.whole.adapters:
        comparison = session.comparison((good, 0), (bad, 0), adapter)
        for check, finding in between(comparison, session.whole.checks).items():
            failing += [(check, adapter)] if finding.status == "differs" else []
            near += [(check, adapter)] if finding.status == "agree" and is_near(finding) else []
            reasons += [f" `{check}` is inconclusive: {finding.reason}."] if finding.status == "inconclusive" else []
    if found := sorted(failing or near, key=lambda pair: session.whole.checks.index(pair[0]))[: 1 if follow else None]:
        checks, adapters = (tuple(dict.fromkeys(part)) for part in zip(*found, strict=True))
        return OtherAnswers(session, Scope(adapters, checks), (good, bad) if follow else None)
    for run in (good, bad):
        if trouble := session.trouble(run, session.whole):
            advice = " `--on crash` finds where that begins." if run is bad and trouble.is_crash else ""
            raise JobError(
                f"{_end(run, good)} can't be compared ({trouble.status}): {trouble.reason.rstrip('.')}.{advice}"
            )
    checked = ", ".join(f"`{check}`" for check in session.whole.checks)
    more = "".join(reasons[:1]) + _shared_fault(session, good, bad)
    raise SameEnds(f"The ends don't differ: {good.label} and {bad.label} agree on {checked}.{more}")


def _shared_fault(session: SearchSession, good: Run, bad: Run) -> str:
    """Ends that agree with each other can both be wrong, as when the newer one was hoped to have a fix."""
    if not session.plan.spec.reference:
        return ""
    for adapter in session.whole.adapters:
        compared = (session.comparison((session.plan.runs[0], 0), (end, 0), adapter) for end in (good, bad))
        findings = [between(comparison, session.whole.checks) for comparison in compared]
        for check in session.whole.checks:
            if all(check in found and found[check].status == "differs" for found in findings):
                which = f" with adapter {adapter}" if adapter else ""
                return f" But both differ from the reference at `{check}`{which}, so neither has a fix for that."
    return ""


class ProbeOracle(Generic[P]):
    """Answers a `MajorityVote` about a search's own points, each of which stands for a run."""

    def __init__(self, session: SearchSession, symptom: Symptom, run_of: Callable[[P], Run], good: P) -> None:
        self._session = session
        self._symptom = symptom
        self._run_of = run_of
        self._good = good
        self.voting: MajorityVote[P] = MajorityVote(self, lambda point: max(1, session.measured(run_of(point))))

    def obstacle(self, point: P, repeat: int) -> str | None:
        run = self._run_of(point)
        obstacle = self._symptom.obstacle(run, repeat)
        if not repeat and point != self._good:
            differs = (
                not obstacle and self._symptom.compare(self._session.last(self._run_of(self._good)), (run, 0)).differs
            )
            verdict = (
                f"stepped around ({obstacle})"
                if obstacle
                else f"{'differs from' if differs else 'agrees with'} the good end"
            )
            self._session.listener.note(f"{run.label}: {verdict}")
        return obstacle

    def compare(self, one: tuple[P, int], other: tuple[P, int]) -> Vote:
        return self._symptom.compare((self._run_of(one[0]), one[1]), (self._run_of(other[0]), other[1]))

    def probe(self, point: P, name: str) -> Probe:
        run, good = self._run_of(point), self._run_of(self._good)
        obstacle = self.voting.obstacle(point)
        differs = not obstacle and self.voting.differ(self._good, point)
        found = self._symptom.differences(good, run)[:1] if differs else []
        reason = obstacle or "".join(f"`{difference.check}`: {difference.finding.reason}" for difference in found)
        verdict: Any = "unusable" if obstacle else "differs" if differs else "same"
        return Probe(name, verdict, reason, self._session.measured(run), self._session.cells(run))


def command(session: SearchSession, job: str, difference: Difference, *arguments: str) -> str:
    """The command line that shows a difference again."""
    plan = session.plan
    words = ["lora-parity", job, str(plan.spec.document.path), *arguments]
    words += ["--on", CRASH] if difference.check == CRASH else ["--check", difference.check]
    if len(plan.adapters) > 1:
        words += ["--adapter", str(difference.adapter)]
    if plan.spec.file.device != "auto":
        words += ["--device", plan.device]
    return shlex.join([*words, *plan.runs[0].subject.command_options])
