"""Tests whether a boundary is its package's doing, or that of the packages that had to move with it.

The resolver can't separate them, so releases are swapped by hand between the locks of the boundary's two sides.
"""

from lora_parity.analysis.searches.delta_debugging import GOOD, Changes, Isolator
from lora_parity.core.text import listed, some
from lora_parity.envs.lock import Lock
from lora_parity.reports.statement import with_full_stop
from lora_parity.results.searches import Blame
from lora_parity.runner.plan import Run
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import short_label
from lora_parity.workflows.search.probes import ProbeOracle
from lora_parity.workflows.search.session import SearchSession
from lora_parity.workflows.search.symptoms import Symptom

NAMES_IN_LABEL = 3


def blame(session: SearchSession, symptom: Symptom, package: str, good: Run, bad: Run) -> Blame:
    """Returns what is to blame for the difference between two runs. `good` is the one towards the good end."""
    assert good.lock and bad.lock
    moved = _moved_with(package, good.lock, bad.lock)
    suspects = sorted(_imported_of(moved, session, good, bad))
    python_moved = good.lock.target != bad.lock.target
    if suspects:
        swaps = _SwappedRuns(session, package, suspects, good, bad)
        return _blame_by_swapping(session, symptom, swaps, python_moved=python_moved)
    if python_moved:
        return _cannot_tell(package, ["python"], "Python moved")
    return Blame("package", [], "The engine imported none of them." if moved else "")


def _moved_with(package: str, good: Lock, bad: Lock) -> set[str]:
    """Returns the other packages that differ between two locks. If torch does, it stands for its own libraries."""
    moved = set(good.moved(bad)) - {package}
    if package == "torch" or "torch" in moved:
        moved -= {*good.torch_packages, *bad.torch_packages} - {"torch"}
    return moved


def _imported_of(packages: set[str], session: SearchSession, good: Run, bad: Run) -> set[str]:
    """Returns those of the packages that either run may have imported."""
    if session.imported(good) and session.imported(bad):
        return packages & session.imported(good, bad)
    # A run that crashed can't say what it had imported.
    return packages


class _SwappedRuns:
    """The runs that have some packages from a boundary's bad side, and the rest from its good side."""

    def __init__(self, session: SearchSession, package: str, suspects: list[str], good: Run, bad: Run) -> None:
        assert good.lock and bad.lock
        self._session = session
        self._variant = good.variant
        self._good_lock = good.lock
        self._bad_lock = bad.lock
        self.package = package
        #: These are the other packages that moved, and that the engine may have imported.
        self.suspects = suspects
        self.everything = frozenset([package, *suspects])
        self.good_release = f"{package} {short_label(good.lock.value(package))}"
        self.bad_release = f"{package} {short_label(bad.lock.value(package))}"
        self._runs: dict[Changes, Run] = {GOOD: good, self.everything: bad}

    def run(self, from_bad_side: Changes) -> Run:
        """Returns the run that has these packages from the bad side."""
        if from_bad_side not in self._runs:
            self._runs[from_bad_side] = self._plan(from_bad_side)
        return self._runs[from_bad_side]

    def _plan(self, from_bad_side: Changes) -> Run:
        if self.package in from_bad_side:
            lock = self._good_lock.swapped(self._bad_lock, from_bad_side)
            label = f"{self.bad_release} with the other side's packages"
        else:
            lock = self._bad_lock.swapped(self._good_lock, self.everything - from_bad_side)
            label = f"{self.good_release} with the other side's {some(sorted(from_bad_side), NAMES_IN_LABEL)}"
        pinned = self._variant.pinning({name: lock.value(name) for name in self.everything if name in lock.pins})
        variant = Variant(pinned.loaded_entry, pinned.engine, pinned.axes | {"swapped": sorted(from_bad_side)})
        return self._session.planner.add(variant, label, lambda: lock)


def _blame_by_swapping(session: SearchSession, symptom: Symptom, swaps: _SwappedRuns, *, python_moved: bool) -> Blame:
    """Moves only the suspects, and then only the package, until one of those runs tells which is to blame."""
    package = swaps.package
    voting = ProbeOracle(session, symptom, swaps.run, GOOD).voting
    only_suspects = frozenset(swaps.suspects)
    only_package = frozenset([package])
    # Python can't be swapped, so it stays under suspicion if it moved.
    all_suspects = [*swaps.suspects, "python"] if python_moved else swaps.suspects

    def agree(one: Changes, other: Changes) -> bool:
        # The vote gives None for a run that can't be used, and that is no agreement.
        return voting.differ(one, other) is False

    if agree(GOOD, only_suspects):
        reason = f"That is not the cause: with those releases and {swaps.good_release}, nothing changes."
        return Blame("package", [], reason)
    if agree(only_suspects, swaps.everything):
        culprits = all_suspects
        if not python_moved:
            isolator = Isolator(swaps.suspects, (), lambda changes: changes, voting)
            culprits = list(isolator.shrink(only_suspects).culprits)
        reason = f"The cause is {listed(culprits)}, not {package}: the change shows with {swaps.good_release} too."
        return Blame("others", culprits, reason)
    if agree(only_package, swaps.everything):
        return Blame("package", [], f"That is not the cause: {swaps.bad_release} alone brings the change.")
    if agree(GOOD, only_package) and voting.obstacle(only_suspects) is None:
        return Blame("together", swaps.suspects, f"It takes {package} and {listed(swaps.suspects)} together.")
    obstacle = voting.obstacle(only_suspects) or voting.obstacle(only_package)
    return _cannot_tell(package, all_suspects, obstacle or "each side's part changes the answers")


def _cannot_tell(package: str, suspects: list[str], why: str) -> Blame:
    return Blame("unknown", suspects, f"Can't tell {package} from {listed(suspects)}: swapped, {with_full_stop(why)}")
