"""Finds the release or commit of one package at which the answers change."""

import contextlib
import dataclasses
import re

from packaging.utils import canonicalize_name

from lora_parity.core.cache import Cache
from lora_parity.core.checks import needs_weights
from lora_parity.core.engines import engine_type, serving_packages
from lora_parity.core.errors import InputError, JobError
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.envs.history import History, commits_between, releases_between, repository_url
from lora_parity.envs.wheels import PackageSources
from lora_parity.results.folder import check_writable
from lora_parity.results.searches import Search, SearchResult
from lora_parity.runner import open_executor
from lora_parity.runner.plan import Run
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import brief, check_address
from lora_parity.workflows.search.history import HistoryFindings, HistorySearch
from lora_parity.workflows.search.session import SearchSession, varied
from lora_parity.workflows.search.symptoms import Crash, Difference, OtherAnswers, Symptom, command, symptom_between

CAME_AND_WENT = "A fault that came and went between two equal probes can be missed; `--exhaustive` tries every release."


def bisect(
    spec: Spec,
    out: PathArgument,
    *,
    package: str,
    good: str,
    bad: str,
    every: bool = False,
    exhaustive: bool = False,
    crash: bool = False,
    adapter: str | None = None,
    repo: str | None = None,
    wheel_url: str | None = None,
    refresh: bool = False,
    listener: Listener | None = None,
) -> SearchResult:
    """Finds the release of a package, or with `repo` the commit, at which the answers change.

    `every` looks for every boundary, and `exhaustive` does so by trying every release.
    """
    out, listener = user_path(out), listener or LogListener()
    every = every or exhaustive
    package = _checked(package, repo, wheel_url)
    check_writable(out)
    package_sources = PackageSources(
        spec, Cache.default(), listener, refresh=refresh, wheel_urls={package: wheel_url} if wheel_url else None
    )
    variant = varied(spec, package_sources, listener, [package])
    _check_used(spec, variant, package)
    if repo:
        history = commits_between(package_sources.wheels.repository(repository_url(repo)), package, good, bad)
    else:
        history = releases_between(package_sources.index, package, good, bad)
    ends = [variant.pinning({package: history.value(history.points[at])}) for at in (0, -1)]

    with open_executor(spec.file, package_sources.cache, listener, refresh=refresh) as executor:

        def set_up(spec: Spec) -> tuple[SearchSession, HistorySearch, Symptom]:
            session = SearchSession(spec, ends, package_sources, executor, listener, adapter)
            return session, *_measure_ends(session, history, ends[0], crash=crash, every=every, exhaustive=exhaustive)

        ready, notes = None, []
        if not (every or crash) and _tokens_come_cheap(spec, variant, package):
            with contextlib.suppress(JobError):
                ready = set_up(dataclasses.replace(spec, checks=["tokens"]))
                notes.append(
                    "The ends differ at `tokens`, the lowest rung, so no other check was run. `--all` runs them."
                )
        session, line, symptom = ready or set_up(spec)

        def again(near: tuple[str, Run], far: tuple[str, Run], difference: Difference) -> str:
            source = [*(["--repo", repo] if repo else []), *(["--wheel-url", wheel_url] if wheel_url else [])]
            return command(
                session, "bisect", difference, "--package", package, "--good", near[0], "--bad", far[0], *source
            )

        found = line.search(symptom, again, every=every, exhaustive=exhaustive)
        notes += found.notes
        if not every:
            notes += _left_over(session, symptom, found, line.run(history.points[0]), line.run(history.points[-1]))
        elif len(found.probes) < len(history.points):
            notes.append(CAME_AND_WENT)
        search = Search(
            "bisect",
            history.points[0],
            history.points[-1],
            list(symptom.scope.checks),
            list(symptom.scope.adapters),
            found.probes,
            found.pin,
            [],
            notes,
            package=package,
            candidates=len(history.points),
        )
        return session.write(out, search, found.boundaries)


def _checked(package: str, repo: str | None, wheel_url: str | None) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", package):
        raise InputError(f"--package: `{package}` is not a package's name.")
    if wheel_url:
        if not repo:
            raise InputError("--wheel-url gives each commit's wheel, so it needs --repo for the history.")
        if "{commit}" not in wheel_url or not wheel_url.startswith("http"):
            raise InputError("--wheel-url must be an http or https address with `{commit}` in it.")
        try:
            check_address(wheel_url)
        except ValueError as error:
            raise InputError(f"--wheel-url: {error}") from error
    return canonicalize_name(package)


def _check_used(spec: Spec, variant: Variant, package: str) -> None:
    """Installing an engine that the entry doesn't run would take gigabytes and show nothing."""
    if package in serving_packages() and package != variant.package:
        cause = f"a search varies this entry, which runs {variant.engine}, not {package}. Put an entry for it first."
        raise spec.document.error(variant.side.place, cause)


def _tokens_come_cheap(spec: Spec, variant: Variant, package: str) -> bool:
    """Whether the lowest rung can be tried without torch, before the rest is installed."""
    sides = [variant.side, *filter(None, [spec.reference])]
    light = all(engine_type(engine).training_library for side in sides for engine in side.entry.engine)
    return (
        light and "tokens" in spec.checks and needs_weights(spec.checks) and package in ("transformers", "tokenizers")
    )


def _measure_ends(
    session: SearchSession, history: History, variant: Variant, *, crash: bool, every: bool, exhaustive: bool
) -> tuple[HistorySearch, Symptom]:
    planner = session.planner
    good = planner.add(variant, f"{history.package} {brief(history.value(history.points[0]))}")
    session.start()
    if (failure := session.measure(good, session.whole).failure) or good.lock is None:
        raise JobError(f"The good end, {good.label}, can't run: {failure}")
    request = planner.request(variant)
    line = HistorySearch(session, history, planner.resolver.holding(request, good.lock, request), good)
    bad = line.run(history.points[-1])
    if exhaustive:
        # What came and went doesn't show at the ends, so they can't narrow the checks.
        scope = session.measurable(good)
        return line, Crash(session, scope) if crash else OtherAnswers(session, scope)
    return line, symptom_between(session, good, bad, crash=crash, follow=not every)


def _left_over(session: SearchSession, symptom: Symptom, found: HistoryFindings, good: Run, bad: Run) -> list[str]:
    """What the boundary that was followed doesn't explain."""
    if not found.past or isinstance(symptom, Crash):
        return []
    notes = [
        f"{found.past.label} still differs from the bad end at `{difference.check}`, so another boundary lies between "
        "them. `--all` finds every one."
        for difference in symptom.differences(found.past, bad)
    ]
    rest = tuple(adapter for adapter in session.whole.adapters if adapter not in symptom.scope.adapters)
    for adapter in rest:
        if session.differ(good, bad, adapter):
            notes.append(f"The ends differ for adapter {adapter} too. `--adapter` or `--all` searches for that.")
    return notes
