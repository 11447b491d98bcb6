"""The two symptoms that a search can follow: other answers, and a crash."""

from dataclasses import dataclass, field
from typing import Protocol

from lora_parity.analysis.searches.voting import Oracle, Vote
from lora_parity.analysis.verdicts.ladder import is_near
from lora_parity.core.checks import CHECKS
from lora_parity.results.findings import Finding
from lora_parity.results.searches import CRASH
from lora_parity.runner.measurer import Scope
from lora_parity.runner.plan import Run
from lora_parity.workflows.search.session import RunRepeat, SearchSession, Trouble


@dataclass(frozen=True)
class Difference:
    """How two runs differ for one adapter, at the lowest check that fails."""

    adapter: str | None
    check: str
    finding: Finding
    #: These are the checks on which the two runs agree.
    agreeing: list[str] = field(default_factory=list)


class Symptom(Oracle[Run], Protocol):
    """A way for runs to differ. It measures runs and compares them, as a majority vote asks it to."""

    #: These are the adapters and checks that a probe is measured on.
    scope: Scope

    def differences(self, one: Run, other: Run) -> list[Difference]:
        """Returns how the last measurements of two runs differ, on all that both were measured on."""

    def shows(self, run: Run, against: Run, difference: Difference) -> bool:
        """Returns whether the run is wrong in this way, where `against` counts as right."""


def first_reason(differences: list[Difference]) -> str:
    """Returns the check and the reason of the first difference, or an empty text if there is none."""
    if not differences:
        return ""
    return f"`{differences[0].check}`: {differences[0].finding.reason}"


class OtherAnswers:
    """The symptom that two runs answer, but not alike."""

    def __init__(self, session: SearchSession, scope: Scope, ends: tuple[Run, Run] | None = None) -> None:
        """With `ends`, it follows the failure between that good and bad run, and steps around any other failure."""
        self._session = session
        self._ends = ends
        self.scope = scope
        self._all_checks = session.full_scope.checks

    def obstacle(self, point: Run, repeat: int) -> str | None:
        """Measures the run. Returns why that measurement can't be used, if it can't."""
        # The engine starts again for a repeat anyway, so the checks that name the cause come cheap.
        scope = Scope(self.scope.adapters, self._all_checks) if repeat else self.scope
        self._session.measure(point, scope, repeat)
        trouble = self._session.trouble(point, self.scope, repeat)
        if trouble:
            return str(trouble)
        return self._another_failure(point, repeat)

    def _another_failure(self, run: Run, repeat: int) -> str | None:
        """Returns how the run fails at a lower check than the one that is followed, if it does."""
        lower_checks = tuple(check for check in CHECKS[self.scope.checks[0]].follows if check in self._all_checks)
        if not self._ends or not lower_checks or run in self._ends:
            return None
        good, bad = self._ends
        differs_from_good = self.compare((good, 0), (run, repeat)).differs
        differs_from_bad = self.compare((bad, 0), (run, repeat)).differs
        if not differs_from_good:
            return None
        if not differs_from_bad and not repeat:
            return None
        self._session.measure(run, Scope(self.scope.adapters, lower_checks), repeat)
        findings = self._session.findings((good, 0), (run, repeat), self.scope.adapters[0], lower_checks)
        for check, finding in findings.items():
            if finding.status == "differs":
                return f"it has another failure, at `{check}`: {finding.reason}"
        return None

    def compare(self, one: RunRepeat, other: RunRepeat) -> Vote:
        """Returns whether two measurements differ. One clear difference outweighs all findings near the tolerance."""
        votes = []
        for adapter in self.scope.adapters:
            for finding in self._session.findings(one, other, adapter, self.scope.checks).values():
                votes.append(Vote(differs=finding.status == "differs", near=is_near(finding)))
        clear_difference = Vote(differs=True, near=False)
        if clear_difference in votes:
            return clear_difference
        return Vote(differs=any(vote.differs for vote in votes), near=any(vote.near for vote in votes))

    def differences(self, one: Run, other: Run) -> list[Difference]:
        """Returns one difference for each adapter with which the runs differ."""
        differences = []
        for adapter in self.scope.adapters:
            findings = self._last_findings(one, other, adapter)
            failed = [check for check, finding in findings.items() if finding.status == "differs"]
            if not failed:
                continue
            agreeing = [check for check, finding in findings.items() if finding.status == "agree"]
            check = self._check_to_name(failed)
            differences.append(Difference(adapter, check, findings[check], agreeing))
        return differences

    def _check_to_name(self, failed: list[str]) -> str:
        """Returns the lowest failed check. A search that follows one check names that, whatever else fails with it."""
        if self._ends:
            for check in failed:
                if check in self.scope.checks:
                    return check
        return failed[0]

    def shows(self, run: Run, against: Run, difference: Difference) -> bool:
        findings = self._last_findings(against, run, difference.adapter)
        return findings[difference.check].status == "differs"

    def _last_findings(self, one: Run, other: Run, adapter: str | None) -> dict[str, Finding]:
        session = self._session
        return session.findings(session.last(one), session.last(other), adapter, self._all_checks)


class Crash:
    """The symptom that one run crashes or hangs, and another doesn't, or does so in another way."""

    def __init__(self, session: SearchSession, scope: Scope, followed_kind: str | None = None) -> None:
        """With `followed_kind`, a release that crashes in another way is stepped around."""
        self._session = session
        self._followed_kind = followed_kind
        self.scope = scope

    def kind(self, run: Run, repeat: int) -> str | None:
        """Returns the exception's class or how the process ended, or None if the run didn't crash.

        The rest of a message changes with any release, so crashes are not told apart by it.
        """
        crash = self._crash(run, repeat)
        return crash.error if crash else None

    def _crash(self, run: Run, repeat: int) -> Trouble | None:
        trouble = self._session.trouble(run, self.scope, repeat)
        return trouble if trouble and trouble.is_crash else None

    def obstacle(self, point: Run, repeat: int) -> str | None:
        """Measures the run. Returns why that measurement can't be used, if it can't."""
        trouble = self._session.trouble(point, self.scope, repeat)
        if not trouble:
            return None
        if not trouble.is_crash:
            return str(trouble)
        if self._followed_kind and trouble.error != self._followed_kind:
            return f"it crashes in another way: {trouble.reason}"
        return None

    def compare(self, one: RunRepeat, other: RunRepeat) -> Vote:
        return Vote(differs=self.kind(*one) != self.kind(*other))

    def differences(self, one: Run, other: Run) -> list[Difference]:
        last_of_one = self._session.last(one)
        last_of_other = self._session.last(other)
        crash = self._crash(*last_of_other) or self._crash(*last_of_one)
        differs = self.compare(last_of_one, last_of_other).differs
        if not differs or not crash:
            return []
        return [Difference(self.scope.adapters[0], CRASH, Finding("differs", crash.reason))]

    def shows(self, run: Run, against: Run, difference: Difference) -> bool:
        return self._crash(*self._session.last(run)) is not None
