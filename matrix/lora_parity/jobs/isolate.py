"""Finds which of the differences between two environments breaks agreement."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from lora_parity.cache import Cache
from lora_parity.errors import InputError
from lora_parity.events import Listener, Silent
from lora_parity.execution.choose import open_executor
from lora_parity.jobs.blame import blame
from lora_parity.jobs.commands import command
from lora_parity.jobs.identity import MAIN_PACKAGES
from lora_parity.jobs.lab import Lab, varied
from lora_parity.jobs.line import Again
from lora_parity.jobs.mixtures import Mixtures
from lora_parity.jobs.symptoms import Difference, SameEnds, Symptom, Trial, symptom_between
from lora_parity.plan import Run
from lora_parity.results import searches
from lora_parity.results.folder import EVIDENCE, check_writable, lock_path
from lora_parity.results.searches import Change, Located, Probe, Search, SearchResult
from lora_parity.search.isolate import GOOD, Cause, Changes, Isolator
from lora_parity.spec.load import Spec
from lora_parity.spec.pins import read_pins
from lora_parity.spec.versions import GIT, requirement
from lora_parity.supply import Supply

CAME_AND_WENT = "In narrowing, a fault that came and went between two equal probes can be missed."


def isolate(
    spec: Spec,
    out: Path,
    *,
    good: Path,
    bad: Path,
    narrow: bool = True,
    crash: bool = False,
    adapter: str | None = None,
    refresh: bool = False,
    listener: Listener | None = None,
) -> SearchResult:
    """`good` and `bad` list packages. With `narrow`, each culprit's releases are searched for every boundary."""
    listener = listener or Silent()
    files = read_pins(good), read_pins(bad)
    notes = [note for file in files for note in file.notes]
    for note in notes:
        listener.note(note)
    check_writable(out)
    supply = Supply(spec, Cache.default(), listener, refresh=refresh)
    variant = varied(spec, supply, listener, [*files[0].pins, *files[1].pins])
    supply.index.prefetch(name for file in files for name, pin in file.pins.items() if not pin.startswith(GIT))
    with open_executor(spec.file, supply.cache, listener, refresh=refresh) as executor:
        lab = Lab(spec, [variant.pinning(file.pins) for file in files], supply, executor, listener, adapter)
        return _search(lab, Mixtures(lab, variant, *files), out, (good, bad), notes, narrow=narrow, crash=crash)


def _search(
    lab: Lab, mixtures: Mixtures, out: Path, ends: tuple[Path, Path], notes: list[str], *, narrow: bool, crash: bool
) -> SearchResult:
    mixer = mixtures.mixer
    lab.start()
    symptom = symptom_between(lab, mixtures.good, mixtures.bad, crash=crash, follow=False)

    imported = lab.imported(mixtures.good, mixtures.bad)
    rank = {name: at for at, name in enumerate(MAIN_PACKAGES)}
    order = sorted(mixer.changes, key=lambda name: (name not in imported, rank.get(name, len(rank))))
    trial = Trial(lab, symptom, mixtures.run, GOOD)
    isolation = Isolator(order, imported, mixer.close, trial.jury).isolate()
    if not isolation.causes:
        obstacle = trial.jury.obstacle(GOOD) or trial.jury.obstacle(mixtures.everything)
        raise SameEnds(f"An end can't be used: {obstacle}." if obstacle else "The ends don't differ when repeated.")
    cleared = {name for rest in isolation.agreeing for name in rest}
    causes = [_told_apart(lab, symptom, mixtures, cause, cleared) for cause in isolation.causes]

    def again(near: tuple[str, Run], far: tuple[str, Run], difference: Difference) -> str:
        locks = [str(out / EVIDENCE / lock_path(run.lock.digest)) for _, run in (near, far) if run.lock]
        return command(lab, "isolate", difference, "--good", locks[0], "--bad", locks[1], "--no-bisect")

    notes += mixer.notes
    probes = [trial.probe(point, mixer.label(point)) for point in dict.fromkeys([GOOD, *trial.jury.repeats])]
    boundaries = _narrow(mixtures, symptom, causes, again, probes, notes) if narrow else []
    # The fewest changes to take back, of those that were seen to be enough.
    undone = [name for name in order if name not in max(isolation.agreeing, key=len, default=GOOD)]
    old = mixtures.lock(GOOD)
    search = Search(
        "isolate",
        str(ends[0]),
        str(ends[1]),
        list(symptom.scope.checks),
        list(symptom.scope.adapters),
        probes,
        [requirement(name, old.value(name)) for name in undone if name in old.pins],
        [name for name in undone if name not in old.pins],
        notes,
        causes=[_described(cause, symptom, mixtures) for cause in causes],
        changes=_changes(mixtures, order, {name for cause in causes for name in cause.culprits}, imported, cleared),
    )
    return lab.write(out, search, boundaries)


def _told_apart(lab: Lab, symptom: Symptom, mixtures: Mixtures, cause: Cause, cleared: set[str]) -> Cause:
    """A culprit stands for all that only resolve with it. Swapping them by hand may show which one it really is."""
    culprits: dict[str, Changes | None] = {}
    for culprit, rest in cause.culprits.items():
        names = [culprit]
        if rest is not None and (group := cause.point - rest - cause.culprits.keys()):
            found = blame(lab, symptom, culprit, mixtures.run(rest), mixtures.run(cause.point))
            if found.cause == "others" and group.issuperset(found.packages):
                names = found.packages
            elif found.cause == "package":
                cleared |= group
        culprits |= dict.fromkeys(names, rest)
    return Cause(cause.point, culprits)


def _narrow(
    mixtures: Mixtures, symptom: Symptom, causes: Iterable[Cause], again: Again, probes: list[Probe], notes: list[str]
) -> list[Located]:
    """Adds to `probes` and `notes`."""
    boundaries = []
    for cause in causes:
        for culprit, rest in cause.culprits.items():
            try:
                found = mixtures.line(culprit, rest, cause.point).search(symptom, again, every=True)
            except (InputError, SameEnds) as error:
                notes.append(f"{culprit} was not narrowed to releases: {error}")
                continue
            boundaries += found.boundaries
            notes += found.notes + [CAME_AND_WENT] * (CAME_AND_WENT not in notes)
            new = [probe for probe in found.probes if all(probe.cells != other.cells for other in probes)]
            probes += [dataclasses.replace(probe, name=f"{culprit} {probe.name}") for probe in new]
    return boundaries


def _described(cause: Cause, symptom: Symptom, mixtures: Mixtures) -> searches.Cause:
    differences = symptom.differences(mixtures.good, mixtures.run(cause.point))
    return searches.Cause(
        list(cause.culprits),
        sorted(cause.point - cause.culprits.keys()),
        None not in cause.culprits.values(),
        "".join(f"`{difference.check}`: {difference.reason}" for difference in differences[:1]),
    )


def _changes(
    mixtures: Mixtures, order: list[str], culprits: set[str], imported: set[str], cleared: set[str]
) -> list[Change]:
    locks = mixtures.lock(GOOD), mixtures.lock(mixtures.everything)

    def change(name: str) -> Change:
        good, bad = (lock.value(name) if name in lock.pins else None for lock in locks)
        if name not in order:
            return Change(name, good, bad, "assumed")
        if name in culprits:
            return Change(name, good, bad, "culprit")
        if name not in imported:
            return Change(name, good, bad, "not exercised")
        return Change(name, good, bad, "cleared" if name in cleared else "not told apart")

    return [change(name) for name in (*order, *sorted({*locks[0].pins, *locks[1].pins} - mixtures.mixer.listed))]
